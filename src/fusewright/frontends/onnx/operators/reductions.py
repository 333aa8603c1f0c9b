"""Reductions, scans, top-k and the softmax family."""

import math
from collections.abc import Callable
from functools import partial

from fusewright.core.dtypes import F32, register_dtype
from fusewright.core.extent import product
from fusewright.frontends.onnx.operators.movement import flatten, positions
from fusewright.frontends.onnx.registry import Flag, Ints, Node, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.shapes import extent, integers
from fusewright.graph.tensor import Tensor


def widened(x: Tensor) -> Tensor:
    """Half-precision intermediates would overflow in squares and sums."""
    return ops.astype(x, register_dtype(x.dtype))


def _mean(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    if x.dtype.kind == "f":
        return ops.mean(x, axes, keep)
    total = ops.sum(x, axes, keep)
    return ops.sign(total) * (abs(total) // product(x.shape[axis] for axis in axes))


def _log_sum_exp(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    x = widened(x) if x.dtype.kind == "f" else ops.astype(x, F32)
    peak = ops.max(x, axes, keepdims=True)
    peak = ops.where(abs(peak) < math.inf, peak, 0)
    result = ops.log(ops.sum(ops.exp(x - peak), axes, keepdims=True)) + peak
    return result if keep else ops.squeeze(result, axes)


_REDUCTIONS: dict[str, Callable[[Tensor, Ints, bool], Tensor]] = {
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.sqrt(ops.sum(ops.square(widened(x)), *how)),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(x, *how)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": ops.max,
    "ReduceMean": _mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, *how: ops.sum(ops.square(widened(x)), *how),
}


@lowers(*_REDUCTIONS)
def reduce(
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: Flag = 1,
    noop_with_empty_axes: Flag = 0,
    node: Node,
) -> Tensor:
    chosen = [] if axes is None else integers(axes)
    every = not chosen and not noop_with_empty_axes
    return _REDUCTIONS[node.kind](
        x, ops.normalize_axes(None if every else chosen, x.ndim), bool(keepdims)
    )


@lowers("ArgMax", "ArgMin")
def arg_extremum(
    x: Tensor, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0, node: Node
) -> Tensor:
    find = partial(ops.argmax if node.kind == "ArgMax" else ops.argmin, keepdims=bool(keepdims))
    if select_last_index:
        return x.shape[axis] - 1 - find(ops.flip(x, axis), axis)
    return find(x, axis)


@lowers("TopK")
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Tensors:
    return ops.top_k(x, extent(k), axis, bool(largest))


@lowers("CumSum", "CumProd")
def cumulative(
    x: Tensor, axis: Tensor, *, exclusive: Flag = 0, reverse: Flag = 0, node: Node
) -> Tensor:
    along = ops.normalize_axis(int(extent(axis)), x.ndim)
    scan, neutral = (ops.cumsum, 0) if node.kind == "CumSum" else (ops.cumprod, 1)
    x = ops.flip(x, along) if reverse else x
    if exclusive:
        x = ops.pad(x, [(1, -1) if a == along else (0, 0) for a in range(x.ndim)], value=neutral)
    return ops.flip(scan(x, along), along) if reverse else scan(x, along)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return ops.argmax(x, axis, keepdims=True) == positions(x.shape, axis)


@lowers("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    family: dict[str, Callable[[Tensor, int], Tensor]] = {
        "Softmax": ops.softmax,
        "LogSoftmax": ops.log_softmax,
        "Hardmax": _hardmax,
    }
    axis = ops.normalize_axis((-1 if node.opset >= 13 else 1) if axis is None else axis, x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return family[node.kind](x, axis)
    return family[node.kind](flatten(x, axis=axis), -1).reshape(x.shape)
