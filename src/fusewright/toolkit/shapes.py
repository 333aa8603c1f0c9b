"""The arrays that users pass, and how they describe a kernel's results."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.arrays import Array, device_of, to_device, to_host
from fusewright.core.dtypes import F32, F64, I32, DType, HostArray
from fusewright.core.errors import InputError, KernelError
from fusewright.graph.network import check_size
from fusewright.kernels.custom import Kind


def as_array(given: Any) -> HostArray | Array:
    """Python floats become float32 and Python ints int32, as in a traced function."""
    if place := device_of(given):
        return to_device(given, place)
    array = to_host(given)
    if hasattr(given, "dtype") or array.dtype.kind not in "if":
        return array
    narrow = array.astype(F32 if array.dtype.kind == "f" else I32)
    return narrow if array.dtype.kind == "f" or np.array_equal(narrow, array) else array


def as_operand(given: Any) -> HostArray | Array:
    """For a kernel or a shader, which compute in single precision."""
    array = as_array(given)
    if array.dtype.kind == "c" or (array.dtype == F64 and isinstance(array, Array)):
        raise InputError(f"a kernel cannot take an array of {array.dtype}")
    return array.astype(F32) if isinstance(array, np.ndarray) and array.dtype == F64 else array


def result_kind(described: Any, dtype: DType) -> Kind:
    """From a shape, a pair of a shape and a dtype, or anything that has both."""
    try:
        if hasattr(described, "shape"):
            described, dtype = described.shape, described.dtype
        elif isinstance(described, tuple) and described and isinstance(described[0], Sequence):
            described, dtype = described
        shape = tuple(
            map(operator.index, described if isinstance(described, Sequence) else [described])
        )
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise KernelError(f"an output is a shape or (shape, dtype), not {described!r}") from None
    if min(shape, default=0) < 0 or dtype.kind not in "biuf" or dtype == F64:
        raise KernelError(f"an output cannot be {dtype}{list(shape)}")
    check_size("output", shape)
    return shape, dtype


def three(what: str, given: Any, least: int) -> tuple[int, int, int]:
    """One to three counts, padded with ones."""
    try:
        counts = [*map(operator.index, given if isinstance(given, Sequence) else [given])]
    except TypeError:
        counts = []
    if not 1 <= len(counts) <= 3 or min(counts) < least or max(counts) >= 1 << 31:
        raise KernelError(
            f"the {what} must be one to three whole numbers from {least}, not {given!r}"
        )
    x, y, z = (*counts, 1, 1)[:3]
    return x, y, z
