"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from fusewright.core.dtypes import BOOL, F32, I32, register_dtype
from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, product, same
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import identity
from fusewright.graph.ops.making import build, normalize_axes, normalize_axis
from fusewright.graph.ops.maps import astype, full
from fusewright.graph.ops.movement import moveaxis, squeeze, take_along_axis
from fusewright.graph.tensor import Tensor

Axes: TypeAlias = int | Sequence[int] | None


def _reduce(kind: Any, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Sums and products of narrow types come out in the register dtype."""
    axes = normalize_axes(axis, x.ndim)
    x = astype(x, I32) if x.dtype == BOOL else x
    dtype = I32 if "arg" in kind else x.dtype if kind in ("max", "min") else register_dtype(x.dtype)
    shape = [1 if a in axes else extent for a, extent in enumerate(x.shape)]
    real = tuple(a for a in axes if not same(x.shape[a], 1))
    if same(product(x.shape[a] for a in axes), 0):
        if "arg" in kind:
            raise ModelError(f"{kind} needs at least one element")
        result = full(shape, identity(kind, dtype), dtype)
    elif real:
        result = build(p.Reduce(kind, real), [x], shape, dtype)
    else:
        result = full(shape, 0, I32) if "arg" in kind else astype(x, dtype)
    return result if keepdims else squeeze(result, axes)


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("sum", x, axis, keepdims)


def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("prod", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", x, axis, keepdims) if x.dtype != BOOL else any(x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", x, axis, keepdims) if x.dtype != BOOL else all(x, axis, keepdims)


def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", astype(x, BOOL), axis, keepdims) > 0


def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", astype(x, BOOL), axis, keepdims) > 0


def argmax(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    return _reduce("argmax", x, axis, keepdims)


def argmin(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    return _reduce("argmin", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = x if x.dtype.kind == "f" else astype(x, F32)
    count = product(x.shape[a] for a in normalize_axes(axis, x.ndim))
    result = astype(sum(x, axis, keepdims=True) / count, x.dtype)
    return result if keepdims else squeeze(result, normalize_axes(axis, x.ndim))


def cumsum(x: Tensor, axis: int = -1) -> Tensor:
    return build(p.Scan("sum", normalize_axis(axis, x.ndim)), [x], x.shape, x.dtype)


def cumprod(x: Tensor, axis: int = -1) -> Tensor:
    return build(p.Scan("prod", normalize_axis(axis, x.ndim)), [x], x.shape, x.dtype)


def top_k(x: Tensor, count: Extent, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Values and int32 indices, best first. Ties keep the lower index first."""
    rows = moveaxis(x, axis, -1)
    if not 0 <= count <= rows.shape[-1]:
        raise ModelError(f"cannot take {count} of {rows.shape[-1]} elements")
    indices = build(p.Sort(largest), [rows], [*rows.shape[:-1], count], I32)
    values = take_along_axis(rows, indices, -1, checked=False)
    return moveaxis(values, -1, axis), moveaxis(indices, -1, axis)
