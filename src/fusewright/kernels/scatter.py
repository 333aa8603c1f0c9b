"""Scatter, turned into a gather: each result finds its own updates and applies them in order.

That needs no atomics, and gives the same bits every time. With few updates a thread looks through
them all; with many, the row numbers are sorted first.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import log2

from fusewright.core.dtypes import I32
from fusewright.core.extent import ceil_div, hint, known_factor
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site, schedules
from fusewright.kernels.sort import Merging, count_while, each_element, sort_rows, step_microseconds
from fusewright.kernels.sweep import vector_width
from fusewright.lang import maths
from fusewright.lang.affine import INDEX_MAX
from fusewright.lang.reductions import COMBINE, Combine
from fusewright.lang.values import Value, assume, iota, select, splat
from fusewright.lang.writer import Variable

_MODES: dict[str, Combine] = {
    "set": lambda _, new: new,
    "add": COMBINE["sum"],
    "mul": COMBINE["prod"],
    "max": COMBINE["max"],
    "min": COMBINE["min"],
}


class _Cell:
    """A kernel in which each thread holds a few adjacent elements of one row."""

    def __init__(self, site: Site, context: Context, anchor: Tensor, base: Tensor) -> None:
        assert isinstance(anchor.op, p.Scatter)
        rows, columns = anchor.shape
        self._width = vector_width(context.target, columns, context.storage(anchor.inputs[0]))
        shape = [rows, ceil_div(columns, self._width)]
        self.k, (self.row, cell), self._mask = each_element(site, context.target, "scatter", shape)
        self._site, self._updates = site, site.source(anchor.inputs[2])
        self._combine = _MODES[anchor.op.mode]
        self._column = cell * self._width + iota(self._width)
        if known_factor(columns) % self._width:
            self._mask &= self._column < columns
        start = site.source(base).load([self.row, self._column], self._mask)
        self._held: Variable = self.k.variable(splat(start, self._width))

    def apply(self, update: Value, when: Value) -> None:
        new = self._updates.load([assume(update, 0, INDEX_MAX), self._column], self._mask & when)
        self._held.value = select(when, self._combine(self._held.value, new), self._held.value)

    def store(self, result: Tensor) -> None:
        self._site.sink(result).store([self.row, self._column], self._held.value, self._mask)


def _by_looking(anchor: Tensor, context: Context, site: Site) -> None:
    base, numbers, _ = anchor.inputs
    cell = _Cell(site, context, anchor, base)
    with cell.k.loop(numbers.shape[0]) as update:
        cell.apply(update, site.source(numbers).load([update]) == cell.row)
    cell.store(anchor)


def _by_sorting(anchor: Tensor, context: Context, merging: Merging, site: Site) -> None:
    base, numbers, _ = anchor.inputs
    assert isinstance(anchor.op, p.Scatter)
    [count] = numbers.shape
    order, rows = (site.temporary([count], I32) for _ in range(2))
    sort_rows(site, context.target, numbers, merging, False, order, rows)
    # Where loops are capped, a row that many updates name takes several kernels.
    is_last_only = anchor.op.mode == "set"
    most = 0 if is_last_only else context.target.max_loop_iterations * 7 // 8
    done, is_final = 0, False
    while not is_final:
        is_final = not most or bool(count <= done + most)
        cell = _Cell(site, context, anchor, base)
        first, end = _updates_of(cell, site, rows)
        if is_last_only:
            cell.apply(site.source(order).load([maths.maximum(end - 1, 0)]), first < end)
        else:
            left = end - first - done
            with cell.k.loop(maths.minimum(left, most) if most else left, unroll=1) as i:
                cell.apply(site.source(order).load([first + done + i]), i >= 0)
        base = anchor if is_final else site.temporary(anchor.shape, anchor.dtype)
        cell.store(base)
        done += most


def _updates_of(cell: _Cell, site: Site, rows: Tensor) -> tuple[Value, Value]:
    """The range of the sorted row numbers that name the cell's row."""
    source, [count] = site.source(rows), rows.shape
    return (
        count_while(cell.k, count, lambda i: source.load([i]) < cell.row),
        count_while(cell.k, count, lambda i: source.load([i]) <= cell.row),
    )


@schedules(p.Scatter)
def scatter(anchor: Tensor, context: Context) -> Iterator[Schedule]:
    target, [count] = context.target, anchor.inputs[1].shape
    updates = hint(count)
    cells = hint(anchor.size) // vector_width(target, anchor.shape[1], anchor.dtype)
    if updates <= 1024 and count <= 4096:
        looking = step_microseconds(target, cells, updates / 4)
        yield Schedule("scatter by looking", looking, partial(_by_looking, anchor, context))
    if updates > 4:
        merging = min(
            Merging.options(target, count),
            key=lambda m: m.microseconds(target, 1, updates, updates),
        )
        time = merging.microseconds(target, 1, updates, updates)
        time += step_microseconds(target, cells, 2 * log2(updates))
        yield Schedule("scatter by sorting", time, partial(_by_sorting, anchor, context, merging))
