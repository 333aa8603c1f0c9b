"""Reductions over any axes. A long one with few results takes two kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from fusewright.core.dtypes import I32, register_dtype
from fusewright.core.extent import ceil_div, hint
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import identity
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site, schedules
from fusewright.kernels.sweep import Place, Sweep, Walker, cheapest, power_above, sweeps
from fusewright.lang.affine import INDEX_MAX
from fusewright.lang.reductions import COMBINE, CombineStates, State, fold_states, ordering_key
from fusewright.lang.values import Value, const, select, splat

# Rounding errors grow with the length of a running sum.
_MOST_ROUNDS = 2048


def reduce_line(
    walker: Walker, read: Callable[[Place], State], combine: CombineStates, start: State
) -> State:
    """Reduce what `read` gives for each cell. It must give `start` where the mask is false."""
    width = walker.sweep.width

    def gather(batch: Sequence[Place]) -> State:
        return fold_states(combine, [[splat(x, width) for x in read(place)] for place in batch])

    if walker.sweep.is_held:
        [batch] = walker.batches()
        return walker.finish(gather(batch), combine)
    totals = [walker.k.variable(splat(x, width)) for x in start]
    for batch in walker.batches():
        merged = combine([total.value for total in totals], gather(batch))
        for total, value in zip(totals, merged, strict=True):
            total.value = value
    return walker.finish([total.value for total in totals], combine)


def reduce_values(walker: Walker, kind: str, read: Callable[[Place], Value], start: Value) -> Value:
    return reduce_line(walker, lambda place: [read(place)], _combiner(kind), [start])[0]


def _combiner(kind: str) -> CombineStates:
    return _first_smallest if "arg" in kind else lambda a, b: [COMBINE[kind](a[0], b[0])]


def _first_smallest(a: State, b: State) -> State:
    second = (b[0] < a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
    return [select(second, y, x) for x, y in zip(a, b, strict=True)]


def _start(op: p.Reduce, x: Tensor) -> State:
    """An arg reduction finds the smallest ordering key, and carries its index along."""
    dtype = register_dtype(x.dtype)
    if "arg" not in op.kind:
        return [const(identity(op.kind, x.dtype), dtype)]
    key = ordering_key(const(0, dtype)).dtype
    return [const(identity("min", key), key), const(INDEX_MAX, I32)]


def _build(anchor: Tensor, op: p.Reduce, stages: Sequence[Sweep], site: Site) -> None:
    [x] = anchor.inputs
    start, combine = _start(op, x), _combiner(op.kind)
    walker = Walker(site, op.kind, stages[0])
    source = site.source(x)

    def read(place: Place) -> State:
        coords, mask = place
        if "arg" not in op.kind:
            return [source.load(coords, mask, start[0])]
        key = ordering_key(source.load(coords, mask), op.kind == "argmax", nan_first=True)
        return [select(mask, key, start[0]), select(mask, coords[op.axes[0]], start[1])]

    state = reduce_line(walker, read, combine, start)
    if len(stages) > 1:
        partials = [site.temporary(stages[1].shape, value.dtype) for value in start]
        coords, mask = walker.result()
        for tensor, value in zip(partials, state, strict=True):
            site.sink(tensor).store(coords, value, mask)
        walker = Walker(site, op.kind, stages[1])
        sources = [(site.source(t), fill) for t, fill in zip(partials, start, strict=True)]
        state = reduce_line(
            walker, lambda place: [s.load(*place, fill) for s, fill in sources], combine, start
        )
    coords, mask = walker.result()
    site.sink(anchor).store(coords, state[-1], mask)


@schedules(p.Reduce)
def reduce(anchor: Tensor, context: Context) -> list[Schedule]:
    op, [x] = anchor.op, anchor.inputs
    assert isinstance(op, p.Reduce)
    start, storage = _start(op, x), context.storage(x)
    state_bytes = sum(value.dtype.itemsize for value in start)
    work = 1 if len(start) == 1 else 8

    def plans() -> Iterator[list[Sweep]]:
        for sweep in sweeps(context.target, x.shape, op.axes, storage, state_bytes):
            if hint(sweep.rounds) <= _MOST_ROUNDS // 4 and sweep.rounds <= _MOST_ROUNDS:
                yield [sweep]
            if hint(sweep.steps) > 32:
                first = _split(sweep)
                shape = list(anchor.shape)
                shape[op.axes[0]] = first.parts
                options = sweeps(
                    context.target, tuple(shape), op.axes[:1], start[0].dtype, state_bytes
                )
                second = min(options, key=lambda option: option.microseconds(state_bytes))
                if second.fits_loops(1):
                    yield [first, second]

    return cheapest(
        Schedule(
            "reduce " + " then ".join(stage.name for stage in stages),
            sum(stage.microseconds(storage.itemsize, work=work) for stage in stages),
            partial(_build, anchor, op, stages),
        )
        for stages in plans()
    )


def _split(sweep: Sweep) -> Sweep:
    """Cut lines into enough parts to fill the device."""
    groups = max(hint(ceil_div(sweep.lines, sweep.teams)), 1)
    parts = max(4 * sweep.target.rates.units // groups, 2)
    steps = min(max(power_above(hint(sweep.steps) // parts), 8), _MOST_ROUNDS)
    return replace(sweep, span=steps * sweep.team)
