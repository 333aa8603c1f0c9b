"""The kernel of a group with no anchor, as nested loops, so that a row's indices are found once."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import lcm

from fusewright.core.extent import Shape, hint, product
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site
from fusewright.kernels.serial.boxes import Box, Channels, tile_counts
from fusewright.lang.indexing import unflatten
from fusewright.lang.values import const

_SHARE = 8192  # Cheap elements of one workgroup.
_SHORT_ROWS = (2, 3, 4, 6)


def elementwise_schedules(
    first: Tensor, context: Context, is_dense: bool, gathers: bool, cost: int, moved: int
) -> Iterator[Schedule]:
    """`is_dense`: every operand has the result's layout. `gathers`: some are moved about."""
    rates, shape = context.target.rates, first.shape or (1,)
    # Vectors run along the last axes, merged. Operands that are broadcast repeat with `period`.
    axis, period = len(shape) - 1, 1
    while axis and isinstance(row := product(shape[axis:]), int):
        if not is_dense and row > 1:
            if gathers or period > 1 or row not in _SHORT_ROWS:
                break
            period = row
        axis -= 1
    space = (*shape[:axis], product(shape[axis:]) // period)
    wanted, pieces = max(_SHARE // (1 + cost // 16) // period, 64), []
    for extent in reversed(space):
        pieces.append(max(hint(extent) // wanted, 1))
        wanted = max(wanted // max(hint(extent), 1), 1)
    microseconds = rates.dispatch_us + max(
        moved / rates.bytes_per_us, 4 * (cost + 2) * hint(first.size) / rates.flops_per_us
    )
    yield Schedule(
        f"rows of {hint(space[-1]) * period}",
        microseconds,
        partial(_visit, first, space, pieces[::-1], period),
    )


def _visit(first: Tensor, space: Shape, pieces: list[int], period: int, site: Site) -> None:
    k, counts = site.kernel("elementwise", 1), tile_counts(space, pieces)
    box = Box.of_tile(space, pieces, unflatten(k.workgroups(product(counts)), counts))
    width, row = k.target.vector_bytes // 4, space[-1] * period
    length = lcm(width, period) // period
    is_short = isinstance(row, int) and row < length * period
    for run in box.runs(k, hint(space[-1]) if is_short else length, may_wrap=False):
        channels = Channels.of(run.length * period, width)
        for vector in range(int(channels.vectors)):
            along, mask = channels.lanes(const(vector))
            merged = unflatten(run.first * period + along, first.shape[len(run.outer) :])
            site.finish_element(first, (*run.outer, *merged), None, mask)
