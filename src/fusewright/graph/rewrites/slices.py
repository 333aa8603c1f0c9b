"""Rows that nothing uses are not computed.

A classifier keeps one token of its last layer, so that layer's attention and products need one row.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright.core.extent import same
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.rewrites.engine import Rewriter
from fusewright.graph.rewrites.layout import axis_groups
from fusewright.graph.rewrites.windows import offsets
from fusewright.graph.tensor import Tensor


class _Rows(NamedTuple):
    axis: int
    start: int
    stop: int


def drop_unused_rows(rewriter: Rewriter) -> None:
    if not rewriter.contains(p.Reindex):
        return
    # What all of a tensor's users need of it, or None for everything.
    wanted: dict[Tensor, _Rows | None] = dict.fromkeys(rewriter.results)
    passed: dict[Tensor, list[_Rows | None]] = {}
    for tensor in reversed(rewriter.order):
        rows, own = wanted[tensor], _rows_of_slice(tensor)
        needs = None if rows is None or own is not None else _needs(tensor, rows)
        if needs is not None:
            passed[tensor] = needs
        for source, need in zip(tensor.inputs, needs or [own] * len(tensor.inputs), strict=True):
            wanted[source] = need if wanted.get(source, need) == need else None
    # A slice between a kernel and its epilogue would only part them.
    narrowed: set[Tensor] = set()
    for tensor in rewriter.order:
        saves = not isinstance(tensor.op, p.LIGHT) or not narrowed.isdisjoint(tensor.inputs)
        if tensor in passed and saves:
            narrowed.add(tensor)

    def rule(tensor: Tensor) -> Tensor | None:
        old = rewriter.visiting
        if old not in narrowed:
            return None if narrowed.isdisjoint(old.inputs) else tensor.inputs[0]
        inputs = [
            x if need is None or source in narrowed else ops.slice_axis(x, *need)
            for x, source, need in zip(tensor.inputs, old.inputs, passed[old], strict=True)
        ]
        rows, shape = wanted[old], list(tensor.shape)
        assert rows is not None
        shape[rows.axis] = rows.stop - rows.start
        return ops.build(tensor.op, inputs, shape, tensor.dtype)

    if narrowed:
        rewriter.apply(rule)


def _rows_of_slice(tensor: Tensor) -> _Rows | None:
    starts = offsets(tensor)
    if starts is None or not isinstance(tensor.op, p.Reindex) or tensor.op.fill is not None:
        return None
    sizes = zip(starts, tensor.shape, tensor.inputs[0].shape, strict=True)
    cut = [axis for axis, (start, n, whole) in enumerate(sizes) if start or not same(n, whole)]
    if len(cut) != 1 or not isinstance(count := tensor.shape[cut[0]], int):
        return None
    return _Rows(cut[0], starts[cut[0]], starts[cut[0]] + count)


def _needs(tensor: Tensor, rows: _Rows) -> list[_Rows | None] | None:
    """What these rows take of each input, if they can be computed alone."""

    def broadcast(x: Tensor) -> _Rows | None:
        axis = rows.axis - tensor.ndim + x.ndim
        return None if axis < 0 or x.shape[axis] == 1 else rows._replace(axis=axis)

    is_row = rows.axis < tensor.ndim - 1
    match tensor.op:
        case p.Map():
            return list(map(broadcast, tensor.inputs))
        case p.Transpose(order):
            return [rows._replace(axis=order[rows.axis])]
        case p.Reshape():
            for taken, made in axis_groups(tensor.inputs[0].shape, tensor.shape):
                if made == [rows.axis] and len(taken) == 1:
                    return [rows._replace(axis=taken[0])]
        case p.Softmax() | p.Normalize() if is_row:
            return [rows]
        case p.MatMul() if is_row and tensor.inputs[1].ndim == 2:
            return [rows, None]
        case p.Attention() if rows.axis == tensor.ndim - 2:
            return [rows, None, None, *map(broadcast, tensor.inputs[3:])]
    return None
