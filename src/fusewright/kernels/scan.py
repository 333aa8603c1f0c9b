"""Running sums and products. Each member of a team scans its own stretch of the line."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fusewright.core.dtypes import register_dtype
from fusewright.core.extent import ceil_div, hint
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import identity
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site, schedules
from fusewright.kernels.sweep import Place, Sweep, Walker, cheapest, sweeps
from fusewright.lang import maths
from fusewright.lang.reductions import COMBINE, team_prefix
from fusewright.lang.values import const, splat

_BATCH = 4


def _build(anchor: Tensor, op: p.Scan, sweep: Sweep, site: Site) -> None:
    walker = Walker(site, f"running_{op.kind}", sweep)
    k, source, sink = walker.k, site.source(anchor.inputs[0]), site.sink(anchor)
    combine, dtype = COMBINE[op.kind], register_dtype(anchor.dtype)
    start = const(identity(op.kind, dtype), dtype)
    size = min(_BATCH, max(hint(sweep.steps), 1))
    rounds = ceil_div(sweep.steps, size)

    def batches() -> Iterator[list[Place]]:
        with k.loop(rounds, unroll=1) as i:
            yield [walker.at((walker.member * rounds + i) * size + j) for j in range(size)]

    running = k.variable(splat(start, sweep.width))
    if sweep.team > 1:
        for batch in batches():
            values = [source.load(*place, start) for place in batch]
            running.value = combine(running.value, maths.fold(combine, values))
        running.value = team_prefix(k, running.value, combine, start, sweep.team, sweep.stride)
    for batch in batches():
        values = [source.load(*place, start) for place in batch]
        for (coords, mask), value in zip(batch, values, strict=True):
            running.value = combine(running.value, value)
            sink.store(coords, running.value, mask & walker.owns_line)


@schedules(p.Scan)
def scan(anchor: Tensor, context: Context) -> list[Schedule]:
    op, [x] = anchor.op, anchor.inputs
    assert isinstance(op, p.Scan)
    storage, state_bytes = context.storage(x), register_dtype(x.dtype).itemsize
    options = (
        replace(sweep, width=1) if sweep.along_lanes else sweep
        for sweep in sweeps(context.target, x.shape, (op.axis,), storage, state_bytes)
    )
    return cheapest(
        Schedule(
            f"scan {sweep.name}",
            sweep.microseconds(storage.itemsize, 2 if sweep.team > 1 else 1, 4),
            partial(_build, anchor, op, sweep),
        )
        for sweep in options
        if sweep.fits_loops(2)
    )
