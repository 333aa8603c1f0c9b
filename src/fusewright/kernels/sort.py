"""Sorting and top-k, as a merge sort in which every element finds its own place.

An element's place in a short run is the number of elements that precede it. Its place among
several sorted runs is the sum of binary searches. No thread waits for another, and each run keeps
only as many elements as the result needs. Rows are padded with keys that sort last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import log2

from fusewright.core.dtypes import I32
from fusewright.core.extent import Extent, Symbolic, ceil_div, hint, larger, product, smaller
from fusewright.core.target import Target
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import identity
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site, schedules
from fusewright.kernels.sweep import power_above, vector_width
from fusewright.lang import maths
from fusewright.lang.indexing import unflatten
from fusewright.lang.reductions import COMBINE, ordering_key
from fusewright.lang.values import TRUE, Operand, Value, assume, cast, const, iota, select, splat
from fusewright.lang.writer import Writer


@dataclass(frozen=True)
class Merging:
    run: int  # The length of the runs that are sorted by counting.
    fan_in: int

    @staticmethod
    def options(target: Target, length: Extent) -> Iterator[Merging]:
        sizes = [(64, 2), (64, 4)] if target.is_serial else [(64, 16), (256, 8), (1024, 16)]
        most = 1024 if isinstance(length, Symbolic) else power_above(length)
        yield from dict.fromkeys(Merging(min(run, most), fan_in) for run, fan_in in sizes)

    def microseconds(self, target: Target, rows: int, length: int, count: int) -> float:
        runs, kept = max(-(-length // self.run), 1), min(self.run, count)
        total = step_microseconds(target, rows * runs * self.run, self.run / 16)
        while runs > 1:
            searches = self.fan_in if target.is_serial else 1 + self.fan_in / 8
            total += step_microseconds(target, rows * runs * kept, searches * log2(kept + 1))
            runs, kept = -(-runs // self.fan_in), min(kept * self.fan_in, count)
        return total


def step_microseconds(target: Target, threads: int, loads: float) -> float:
    """A kernel in which each thread makes a chain of dependent loads from the cache."""
    rates = target.rates
    if target.is_serial:
        return rates.dispatch_us + threads * (0.01 + 0.003 * loads) / rates.units
    return rates.dispatch_us + (0.3 + 0.08 * loads) * max(threads / (256 * rates.units), 1)


def each_element(
    site: Site, target: Target, name: str, shape: Sequence[Extent]
) -> tuple[Writer, tuple[Value, ...], Value]:
    """Begin a kernel with a thread per element. Spare threads repeat the last, and are masked."""
    count, size = product(shape), min(target.max_threads, 64)
    k = site.kernel(name, size)
    index = k.workgroups(ceil_div(count, size)) * size + k.thread_id()
    if size == 1:
        return k, unflatten(index, shape), TRUE
    return k, unflatten(maths.minimum(index, maths.maximum(count - 1, 0)), shape), index < count


def count_while(k: Writer, length: Extent, holds: Callable[[Value], Value]) -> Value:
    """How many leading positions of a sorted sequence satisfy `holds`, by binary search."""
    bits = (max(hint(length), 255) if isinstance(length, Symbolic) else length).bit_length()
    bits = bits if length < 1 << bits else 31
    found = const(0)
    for bit in reversed(range(bits)):
        wider = found + (1 << bit)
        probe = maths.minimum(wider, maths.maximum(length, 1)) - 1
        found = select((wider <= length) & holds(probe), wider, found)
        found = assume(k.variable(found).value, 0, (1 << bits) - (1 << bit))
    return found


def sort_rows(
    site: Site,
    target: Target,
    x: Tensor,
    merging: Merging,
    descending: bool,
    indices: Tensor,
    keys: Tensor | None = None,
) -> None:
    """Store the positions of each row's first elements in `indices`, and their keys in `keys`."""
    *batch, length = x.shape
    count = indices.shape[-1]
    runs, kept = ceil_div(length, merging.run), smaller(count, merging.run)
    k, (*row, run, own), valid = each_element(site, target, "rank", [*batch, runs, merging.run])
    source = site.source(x)
    width = min(vector_width(target, length, x.dtype), merging.run)

    def key_at(position: Value) -> Value:
        key = ordering_key(source.load([*row, position], position < length), descending)
        return select(position < length, key, _last(key))

    index = run * merging.run + own
    key = key_at(index)
    earlier = k.variable(splat(0, width))
    with k.loop(merging.run // width, unroll=4) as i:
        other = i * width + iota(width)
        rival = key_at(run * merging.run + other)
        earlier.value += cast((rival < key) | ((rival == key) & (other < own)), I32)
    place = maths.fold_lanes(COMBINE["sum"], earlier.value)

    while runs > 1:
        stored = [site.temporary([*batch, runs, kept], value.dtype) for value in (key, index)]
        for tensor, value in zip(stored, (key, index), strict=True):
            site.sink(tensor).store([*row, run, _index(place)], value, valid & (place < kept))
        fan_in = merging.fan_in if isinstance(runs, Symbolic) else min(merging.fan_in, runs)
        merged = ceil_div(runs, fan_in)
        shape = [*batch, merged, fan_in, larger(kept, 1)]
        k, (*row, run, member, own), valid = each_element(site, target, "merge", shape)
        key, index, place = _merge(k, site, stored, row, run * fan_in, fan_in, member, own)
        runs, kept = merged, smaller(count, kept * fan_in)

    for result, value in ((indices, index), (keys, key)):
        if result is not None:
            site.sink(result).store([*row, _index(place)], value, valid & (place < count))


def _merge(
    k: Writer,
    site: Site,
    stored: Sequence[Tensor],
    row: Sequence[Value],
    first: Value,
    fan_in: int,
    member: Value,
    own: Value,
) -> tuple[Value, Value, Value]:
    """The key and index of one element, and its place among `fan_in` runs from `first`."""
    keys, indices = map(site.source, stored)
    runs, kept = keys.shape[-2:]
    last = identity("min", stored[0].dtype)

    def key_at(run: Value, position: Operand) -> Value:
        return keys.load([*row, run, position], run < runs, const(last, stored[0].dtype))

    key = key_at(first + member, own)
    index = indices.load([*row, first + member, own], first + member < runs)
    place = k.variable(own)
    with k.loop(fan_in - 1, unroll=fan_in - 1 if k.size > 1 else 1) as i:
        other = i + cast(i >= member, I32)

        def precedes(position: Value) -> Value:
            rival = key_at(first + other, position)
            return (rival < key) | ((rival == key) & (other < member))

        place.value += count_while(k, kept, precedes)
    return key, index, place.value


def _last(key: Value) -> Value:
    return const(identity("min", key.dtype), key.dtype)


def _index(place: Value) -> Value:
    return assume(place, 0, (1 << 31) - 1)


@schedules(p.Sort)
def sort(anchor: Tensor, context: Context) -> Iterator[Schedule]:
    op, [x] = anchor.op, anchor.inputs
    assert isinstance(op, p.Sort)
    sizes = hint(product(x.shape[:-1])), hint(x.shape[-1]), hint(anchor.shape[-1])
    for merging in Merging.options(context.target, x.shape[-1]):
        yield Schedule(
            f"sort {merging.run}x{merging.fan_in}",
            merging.microseconds(context.target, *sizes),
            partial(
                sort_rows,
                target=context.target,
                x=x,
                merging=merging,
                descending=op.descending,
                indices=anchor,
            ),
        )
