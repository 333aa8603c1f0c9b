"""Turns a constant's bytes into an array: plain types without a copy, packed and sparse ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fusewright.core.dtypes import BOOL, F32, F64, I8, I64, U8, U16, U32, DType, HostArray
from fusewright.core.errors import ModelError

_PLAIN = "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL"
# Types that NumPy lacks, and their bits. The compiler packs small integers again.
WIDENED = {"INT4": 4, "UINT4": 4, "INT2": 2, "BFLOAT16": 16}
DTYPES: dict[str, DType] = {name: np.dtype(name.lower()) for name in _PLAIN.split()} | {
    "INT4": I8, "INT2": I8, "UINT4": U8, "BFLOAT16": F32, "COMPLEX64": F32, "COMPLEX128": F64,
}  # fmt: skip


def decode(
    name: str, raw: HostArray, kind: str, shape: tuple[int, ...], sparsity: Mapping[str, Any]
) -> HostArray:
    if kind.startswith("COMPLEX"):
        shape = (*shape, 2)
    if not sparsity:
        return _values(name, raw, kind, math.prod(shape)).reshape(shape)
    positions = _sparse_positions(name, shape, sparsity)
    dense = np.zeros(math.prod(shape), DTYPES[kind])
    dense[positions] = _values(name, raw, kind, len(positions))
    return dense.reshape(shape)


def _values(name: str, raw: HostArray, kind: str, count: int) -> HostArray:
    dtype = DTYPES[kind]
    bits = WIDENED.get(kind, 8 * dtype.itemsize)
    size = -(-count * bits // 8)
    if len(raw) < size:
        raise ModelError(f"tensor {name!r} needs {size} bytes, but its buffer holds {len(raw)}")
    raw = raw[:size].view(U8)
    if bits < 8:  # The first element lies in the lowest bits.
        aligned = raw[:, None] << np.arange(8 - bits, -1, -bits, dtype=U8)
        return np.ravel(aligned.view(dtype) >> (8 - bits))[:count]
    if kind == "BFLOAT16":
        return np.asarray(raw.view(U16).astype(U32) << 16).view(F32)
    return raw != 0 if dtype == BOOL else raw.view(dtype)


def _sparse_positions(name: str, shape: tuple[int, ...], sparsity: Mapping[str, Any]) -> HostArray:
    """Where each stored value lies in the flat dense array.

    Each level of the format walks one axis, of blocks or within a block, densely or as CSR.
    """
    order, blocked = sparsity["traversal_order"].tolist(), sparsity["block_map"].tolist()
    levels = sparsity["dim_metadata"]
    corrupt = ModelError(f"the sparse tensor {name!r} has inconsistent indices")
    rank = len(shape) + len(blocked)
    if len(levels) != rank or sorted(order) != list(range(rank)):
        raise corrupt
    extents = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for inner, axis in enumerate(blocked, len(shape)):
        block = levels[order.index(inner)].get("dense_size", 0)
        if not 0 <= axis < len(shape) or block < 1 or extents[axis] % block:
            raise corrupt
        extents.append(block)
        strides.append(strides[axis])
        extents[axis] //= block
        strides[axis] *= block
    positions = np.zeros(1, I64)
    for axis, level in zip(order, levels, strict=True):
        if "dense_size" in level:
            if level["dense_size"] != extents[axis]:
                raise corrupt
            positions = (positions[:, None] + np.arange(extents[axis]) * strides[axis]).ravel()
            continue
        segments, indices = level["array_segments"], level["array_indices"].astype(I64)
        counts = np.diff(segments.astype(I64))
        if (
            len(counts) != len(positions)
            or segments[0] != 0
            or segments[-1] > len(indices)
            or np.any((counts < 0) | (counts > extents[axis]))
            or np.any((indices < 0) | (indices >= extents[axis]))
        ):
            raise corrupt
        positions = np.repeat(positions, counts) + indices[: segments[-1]] * strides[axis]
    return positions
