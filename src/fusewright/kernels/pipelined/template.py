"""The kernel: locate a tile, run the pipeline, and hand the sums to the sink."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from fusewright.core.dtypes import F16
from fusewright.core.extent import ceil_div, product
from fusewright.core.target import Target
from fusewright.kernels.interface import Site
from fusewright.kernels.pipelined.operands import Origin, left_feed, right_feed
from fusewright.kernels.pipelined.problem import Problem
from fusewright.kernels.pipelined.sums import Sums
from fusewright.kernels.pipelined.tilings import PARTIAL_PADDING, Tiling
from fusewright.lang import maths
from fusewright.lang.indexing import unflatten
from fusewright.lang.ir import Statement
from fusewright.lang.pipeline import Ring, pipeline
from fusewright.lang.values import TRUE, Value, iota
from fusewright.lang.writer import Writer

_PREFETCH_BYTES = 192
_STORES_IN_FLIGHT = 8


def build(problem: Problem, tiling: Tiling, target: Target, site: Site) -> None:
    is_brief = tiling.workgroups(problem) <= 2 * target.rates.units
    has_registers = tiling.sums <= (64 if is_brief else 32) and target.dependent_launch
    k = site.kernel("pipelined", tiling.threads, _PREFETCH_BYTES if has_registers else 0)
    # Workgroups that run together share their rows, which are the larger operand as a rule.
    tiles = ceil_div(problem.rows, tiling.rows), ceil_div(problem.columns, tiling.columns)
    grid = (*problem.batch_shape, problem.layer.groups, *tiles, tiling.split)
    *batch, group, down, across, part = unflatten(k.workgroups(product(grid)), grid)
    steps = ceil_div(problem.depth, tiling.depth * tiling.split)
    origin = Origin(
        tuple(batch),
        group,
        down * tiling.rows,
        across * tiling.columns,
        part * steps * tiling.depth,
    )
    sums = Sums(k, tiling, exact_weights=problem.weights.dtype == F16)
    feeds = (
        left_feed(site, problem, origin, tiling.rows),
        right_feed(site, problem, origin, tiling.columns, sums.column_of),
    )
    ring = Ring(tiling.atom.operand, tiling.depth, tiling.stages, tiling.lag, early=is_brief)
    pipeline(k, ring, feeds, steps, sums)

    if tiling.split > 1:
        results = _summed_over_cluster(k, tiling, sums, part)
    else:
        results = ((*result, TRUE) for same_columns in sums.results() for result in same_columns)
    sink = site.sink(problem.layer.result)
    while some := list(islice(results, _STORES_IN_FLIGHT)):
        with k.batched_stores():
            for row, columns, values, mask in some:
                row, columns = origin.row + row, origin.column + columns
                position = (*origin.batch, *unflatten(row, problem.row_shape))
                exists = mask & (row < problem.rows) & (columns < problem.columns)
                sink.store((*position, group * problem.columns + columns), values, exists)


def _summed_over_cluster(
    k: Writer, tiling: Tiling, sums: Sums, part: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Each workgroup gets a share of the rows from all the others, and adds them in order."""
    size, dtype = tiling.split, tiling.atom.accumulator
    share, pitch = tiling.rows // size, tiling.columns + PARTIAL_PADDING
    partials = k.shared("partials", dtype, tiling.rows * pitch)
    k.emit(Statement("cluster_barrier", data=size), k.before_wait)  # All of them have started.
    for same_columns in sums.results():
        for row, columns, values in same_columns:
            index = (part * share + row % share) * pitch + columns[0]
            for lane in range(0, values.width, 4):
                operands = (index + lane, row // share, values[lane : lane + 4])
                k.emit(Statement("cluster_store", (), operands, partials.memory, size))
    k.emit(Statement("cluster_barrier", data=size))
    width = 8 if share * tiling.columns >= 8 * k.size else 4
    for first in range(0, share * tiling.columns, width * k.size):
        element = first + k.thread_id() * width + iota(width)
        row, columns = element // tiling.columns, element % tiling.columns
        parts = [
            partials.load((i * share + row) * pitch + columns, row < share) for i in range(size)
        ]
        yield part * share + row, columns, maths.fold(lambda a, b: a + b, parts), row < share
