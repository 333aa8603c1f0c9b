"""Reductions, scans, sorting and sums over segments."""

from __future__ import annotations

from typing import Any

from fusewright.core.dtypes import BOOL, I64
from fusewright.core.errors import ModelError
from fusewright.core.extent import product
from fusewright.frontends.tflite.registry import Ints, lowers
from fusewright.frontends.tflite.structure import Node
from fusewright.graph import ops
from fusewright.graph.evaluate import identity
from fusewright.graph.tensor import Tensor


def reduced_axes(x: Tensor, axes: Ints) -> tuple[int, ...]:
    return ops.normalize_axes(axes, x.ndim) if x.ndim else ()


@lowers("SUM", "REDUCE_PROD")
def accumulate(x: Tensor, axes: Ints, *, keep_dims: bool, node: Node) -> Tensor:
    return (ops.sum if node.kind == "SUM" else ops.prod)(x, reduced_axes(x, axes), keep_dims)


@lowers("REDUCE_MAX", "REDUCE_ANY", "REDUCE_MIN", "REDUCE_ALL", moves=True)
def extremum(x: Tensor, axes: Ints, *, keep_dims: bool, node: Node) -> Tensor:
    largest = node.kind in ("REDUCE_MAX", "REDUCE_ANY")
    return (ops.max if largest else ops.min)(x, reduced_axes(x, axes), keep_dims)


@lowers("MEAN")
def mean(x: Tensor, axes: Ints, *, keep_dims: bool) -> Tensor:
    chosen = reduced_axes(x, axes)
    if x.dtype.kind == "f":
        return ops.mean(x, chosen, keep_dims)
    total = ops.sum(ops.astype(x, I64), chosen, keep_dims)
    return ops.sign(total) * (abs(total) // product(x.shape[axis] for axis in chosen))


@lowers("ARG_MAX", "ARG_MIN", moves=True)
def position_of_extremum(x: Tensor, axis: int, *, node: Node) -> Tensor:
    return (ops.argmax if node.kind == "ARG_MAX" else ops.argmin)(x, axis)


@lowers("TOPK_V2", moves=True)
def top_k(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return ops.top_k(x, count)


@lowers("CUMSUM")
def cumulative_sum(x: Tensor, axis: int, *, exclusive: bool, reverse: bool) -> Tensor:
    axis = ops.normalize_axis(axis, x.ndim)
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        x = ops.pad(x, [(1, -1) if other == axis else (0, 0) for other in range(x.ndim)])
    sums = ops.cumsum(x, axis)
    return ops.flip(sums, axis) if reverse else sums


@lowers("SEGMENT_SUM")
def segment_sum(x: Tensor, segments: Tensor) -> Tensor:
    count = int(segments.known().max(initial=-1)) + 1
    return ops.scatter_nd(
        ops.full([count, *x.shape[1:]], 0, x.dtype), segments[:, None], x, "add", wrap=False
    )


_SEGMENT_MODES: dict[str, Any] = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}


@lowers(*(f"UNSORTED_SEGMENT_{name}" for name in _SEGMENT_MODES))
def unsorted_segments(x: Tensor, segments: Tensor, count: int, *, node: Node) -> Tensor:
    name = node.kind.rpartition("_")[2]
    start = identity(name.lower(), x.dtype)
    if x.dtype.kind == "f":  # An empty segment gets the extreme finite number.
        start = min(max(start, -3.4028234663852886e38), 3.4028234663852886e38)
    # Negative segments are dropped: they go to a spare first row.
    rows = ops.maximum(segments, -1) + 1
    base = ops.full([count + 1, *x.shape[segments.ndim :]], start, x.dtype)
    return ops.scatter_nd(base, rows[..., None], x, _SEGMENT_MODES[name], wrap=False)[1:]


@lowers("REDUCE_WINDOW", takes_bool=True)
def reduce_window(
    x: Tensor, start: Tensor, window: Ints, strides: Ints, dilations: Ints, *, reduce_function: int
) -> Tensor:
    if not 1 <= reduce_function <= 6 or min(window + strides + dilations, default=1) < 1:
        raise ModelError("the window or its function is invalid")
    reduce, combine = [
        (ops.sum, ops.add), (ops.prod, ops.multiply), (ops.min, ops.minimum),
        (ops.max, ops.maximum), (ops.all, ops.bitwise_and), (ops.any, ops.bitwise_or),
    ][reduce_function - 1]  # fmt: skip
    if (reduce_function > 4) != (x.dtype == BOOL) or start.dtype != x.dtype:
        raise ModelError(f"the function does not suit {x.dtype}")
    axes = list(zip(x.shape, window, strides, dilations, strict=True))
    counts = [max((n - (size - 1) * gap - 1) // step + 1, 0) for n, size, step, gap in axes]
    taps = ops.reindex(
        x,
        [*counts, *window],
        lambda at: [at[a] * strides[a] + at[x.ndim + a] * dilations[a] for a in range(x.ndim)],
    )
    return combine(reduce(taps, range(x.ndim, 2 * x.ndim)), ops.reshape(start, []))
