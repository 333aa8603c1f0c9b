"""Bytes to protocol buffers, and their tensors to arrays."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, numpy_helper

from fusewright.core import dtypes
from fusewright.core.dtypes import DType, HostArray
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.graph.network import check_size

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype
    for dtype in (dtypes.BOOL, *dtypes.INTEGER_RANGES, dtypes.F16, dtypes.F32, dtypes.F64)
}


def parse(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder that may hold its external data."""
    folder = None
    if isinstance(source, str | os.PathLike):
        folder = Path(source).absolute().parent
        try:
            source = Path(source).read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read the model: {error}") from error
    try:
        model = onnx.load_model_from_string(bytes(source))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError("the file is truncated, corrupt or not an ONNX model") from error
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError("the file is truncated or not an ONNX model: it lacks a graph or an opset")
    return model, folder


def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


def to_dtype(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {type_name(code)}")
    return DTYPES[code]


def check_shape(shape: list[int], name: str) -> None:
    if min(shape, default=0) < 0:
        raise ModelError(f"{name!r} has the negative shape {shape}")
    check_size(name, tuple(shape))


def to_array(tensor: TensorProto | onnx.SparseTensorProto, folder: Path | None) -> HostArray:
    """Types that NumPy lacks, such as int4 and bfloat16, are widened exactly."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _densify(tensor, folder)
    check_shape(list(tensor.dims), tensor.name)
    kind = type_name(tensor.data_type)
    if "int" not in kind and "float" not in kind:
        to_dtype(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:
        _check_location(tensor, folder)
    try:
        array = numpy_helper.to_array(tensor, str(folder))
    except (ValueError, TypeError, OSError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the data of tensor {tensor.name!r} cannot be read: {error}") from error
    if tensor.data_type in DTYPES:
        return array.view(np.uint8) != 0 if array.dtype == dtypes.BOOL else array
    return array.astype(dtypes.F32 if "float" in kind else dtypes.U8 if "u" in kind else dtypes.I8)


def _check_location(tensor: TensorProto, folder: Path | None) -> None:
    if folder is None:
        raise ModelError(f"tensor {tensor.name!r} is external data: load the model from its path")
    for location in (entry.value for entry in tensor.external_data if entry.key == "location"):
        plain = isinstance(location, str) and "\0" not in location
        if not plain or not Path(os.path.realpath(folder / location)).is_relative_to(
            folder.resolve()
        ):
            raise ModelError(
                f"external data {location!r} lies outside the model's folder; "
                "put the file itself, not a link, beside the model"
            )


def _densify(tensor: onnx.SparseTensorProto, folder: Path | None) -> HostArray:
    name, shape = tensor.values.name, list(tensor.dims)
    check_shape(shape, name)
    values, indices = to_array(tensor.values, folder), to_array(tensor.indices, folder)
    dense = np.zeros(shape, values.dtype)
    try:
        dense[np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)] = values
    except (IndexError, ValueError, TypeError) as error:
        raise ModelError(f"sparse tensor {name!r} is inconsistent: {error}") from error
    return dense
