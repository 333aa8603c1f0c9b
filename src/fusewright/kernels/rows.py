"""Softmax and normalisation: reduce a row, then rewrite it. A short row is read only once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from fusewright.core.dtypes import DType, register_dtype
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import identity
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site, Source, schedules
from fusewright.kernels.reduce import reduce_values
from fusewright.kernels.sweep import Place, Walker, cheapest, sweeps
from fusewright.lang import maths
from fusewright.lang.values import Value, cast, const, select

Function: TypeAlias = Callable[[Value], Value]


class Row:
    def __init__(self, walker: Walker, source: Source, dtype: DType) -> None:
        self._walker, self._source, self._dtype = walker, source, dtype
        self._loaded: dict[tuple[int, ...], tuple[Place, Value]] = {}

    def load(self, place: Place) -> Value:
        if not self._walker.sweep.is_held:
            return self._source.load(*place)
        key = tuple(map(id, place[0]))
        if key not in self._loaded:
            self._loaded[key] = place, self._source.load(*place)
        return self._loaded[key][1]

    def reduce(self, kind: str, function: Function) -> Value:
        start = const(identity(kind, self._dtype), self._dtype)
        return reduce_values(
            self._walker, kind, lambda at: select(at[1], function(self.load(at)), start), start
        )

    def mean(self, function: Function) -> Value:
        return self.reduce("sum", function) / cast(self._source.shape[-1], self._dtype)


def softmax(op: p.Softmax, row: Row) -> Function:
    largest = row.reduce("max", lambda x: x)
    total = row.reduce("sum", lambda x: maths.exp(x - largest))
    if op.log:
        return lambda x: x - largest - maths.log(total)
    return lambda x: maths.exp(x - largest) * (1 / total)


def normalize(op: p.Normalize, row: Row) -> Function:
    # Two passes: the mean of squares less the squared mean cancels badly.
    mean = row.mean(lambda x: x) if op.center else 0
    scale = maths.rsqrt(row.mean(lambda x: (x - mean) * (x - mean)) + op.epsilon)
    return lambda x: (x - mean) * scale


@schedules(p.Softmax, p.Normalize)
def rows(anchor: Tensor, context: Context) -> list[Schedule]:
    op, [x] = anchor.op, anchor.inputs
    dtype, storage = register_dtype(x.dtype), context.storage(x)
    name = type(op).__name__.lower()

    def build(begin: Callable[[Site], Walker], site: Site) -> None:
        walker = begin(site)
        row, sink = Row(walker, site.source(x), dtype), site.sink(anchor)
        assert isinstance(op, p.Softmax | p.Normalize)
        rewrite = softmax(op, row) if isinstance(op, p.Softmax) else normalize(op, row)
        for batch in walker.batches():
            with walker.k.batched_stores():
                for coords, mask in batch:
                    sink.store(coords, rewrite(row.load((coords, mask))), mask & walker.owns_line)

    return cheapest(
        Schedule(
            f"{name} {sweep.name}",
            sweep.microseconds(storage.itemsize, 3, 12 if isinstance(op, p.Softmax) else 6),
            partial(build, partial(Walker, name=name, sweep=sweep)),
        )
        for sweep in sweeps(context.target, x.shape, (x.ndim - 1,), storage, 2 * dtype.itemsize)
        if sweep.fits_loops(3)
    )
