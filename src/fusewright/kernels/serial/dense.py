"""The dense stage: each input element is broadcast and multiplies a few vectors of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod

import numpy as np

from fusewright.core.dtypes import F16, F32, I8, I16, I32, U8, DType, HostArray, register_dtype
from fusewright.core.extent import Symbolic, ceil_div, hint, product
from fusewright.core.target import Target
from fusewright.graph import primitives as p
from fusewright.kernels.interface import Site
from fusewright.kernels.layers import Layer
from fusewright.kernels.serial.boxes import Run
from fusewright.kernels.serial.stages import Stage, Tile
from fusewright.kernels.tiling import batches
from fusewright.lang.arrays import Array
from fusewright.lang.indexing import unflatten
from fusewright.lang.ir import Statement
from fusewright.lang.values import TRUE, Value, apply, cast, const, iota, splat

_UNROLLED_PRODUCTS = 96
_MOST_RUNS_TO_PREFETCH = 64
PANEL_BYTES = 384 << 10


@dataclass(frozen=True)
class Arithmetic:
    """One instruction takes `depth` inputs, held as `operand` with `shift` added."""

    op: str
    depth: int
    operand: DType
    weights: DType
    shift: int = 0


def arithmetic(layer: Layer, target: Target) -> Arithmetic:
    assert layer.weights is not None
    x, weights, total = layer.x.dtype, layer.weights.dtype, register_dtype(layer.result.dtype)
    if total == I32 and layer.has_packed_weights and {x, weights} <= {I8, U8, I16}:
        if target.architecture.endswith("vnni") and x != I16 and weights == I8:
            return Arithmetic("dot4u", 4, U8, I8, 128 * (x == I8))
        if target.architecture.startswith("avx"):
            return Arithmetic("dot2", 2, I16, I16)
        if target.architecture.startswith("neon") and x == weights == I8:
            return Arithmetic("dot4", 4, I8, I8)
    # Halves save bandwidth only where each weight is used a few times.
    widens = weights == F16 and hint(product(layer.outer)) > 8
    return Arithmetic("fma", 1, total, F32 if widens else weights)


def filters_of(layer: Layer, data: HostArray) -> HostArray:
    """[group, output, tap, depth]"""
    by_output = data.T if isinstance(layer.result.op, p.MatMul) else data
    return by_output.reshape(layer.groups, -1, layer.taps, int(layer.depth))


@dataclass(frozen=True)
class Panel:
    """The weights of one tile of channels."""

    starts: list[Value]  # What each vector's sums start from.
    load: Callable[[Value, Value], list[Value]]  # Each vector's weights for a tap and a step.
    successor: tuple[Array, Value, int] | None = None  # The next panel's array, index and size.


Weights = Callable[[Sequence[Value]], Panel]


def dense(
    stage: Stage, site: Site, filters: Callable[[HostArray], HostArray] | None = None
) -> None:
    """`filters` stands in for `filters_of`."""
    how = arithmetic(stage.layer, stage.target)
    if filters is not None:
        weights = _packed(stage, site, replace(how, weights=stage.dtype), filters)
    elif stage.layer.has_packed_weights:
        weights = _packed(stage, site, how, partial(filters_of, stage.layer))
    else:
        weights = _run_time(stage, site)
    if stage.step.channels_outside:
        for vectors in stage.tiles():
            panel = weights(vectors)
            prefetch = _prefetcher(stage, panel)
            for run in stage.runs():
                stage.finish(run, vectors, _sums(stage, how, run, panel, prefetch))
    else:
        for run in stage.runs():
            for vectors in stage.tiles():
                stage.finish(run, vectors, _sums(stage, how, run, weights(vectors), None))


def _prefetcher(stage: Stage, panel: Panel) -> Callable[[float], None] | None:
    """Fetches the next panel bit by bit while this one is in use, or its first run would stall.

    The argument is the part of one run's work that is about to be done.
    """
    runs = prod(size.most for size in stage.box.sizes) // stage.step.run
    if panel.successor is None or not 2 <= runs <= _MOST_RUNS_TO_PREFETCH:
        return None
    array, start, size = panel.successor
    ahead, line = stage.k.variable(start), 64 // array.dtype.itemsize

    def prefetch(part: float) -> None:
        count = ceil(size * part / runs)
        for offset in range(0, count, line):
            operands = (ahead.value + offset,)
            stage.k.emit(Statement("prefetch", (), operands, data=(array.memory, array.dtype)))
        ahead.value += count

    return prefetch


def _sums(
    stage: Stage, how: Arithmetic, run: Run, panel: Panel, prefetch: Callable[[float], None] | None
) -> list[list[Value]]:
    k, layer, width = stage.k, stage.layer, stage.strip.channels.width
    sums = [[k.variable(splat(start, width)) for start in panel.starts] for _ in range(run.length)]
    steps, base = ceil_div(layer.depth, how.depth), stage.strip.group * layer.depth
    products = run.length * len(panel.starts)
    if isinstance(steps, Symbolic):
        unroll = 1
    elif steps * products <= _UNROLLED_PRODUCTS:
        unroll = steps
    else:
        unroll = min(max(_UNROLLED_PRODUCTS // 2 // products, 1), 4)

    def element(position: list[Value], mask: Value, step: Value) -> Value:
        if how.depth > 1:
            assert isinstance(stage.input, Tile)
            return stage.input.word(position, base + step * how.depth, mask, int(layer.fill))
        return cast(stage.input.load(position, base + step, mask, layer.fill), stage.dtype)

    for tap, places in _taps(stage, run, skips=layer.fill == 0 and not how.shift):
        for batch in batches(k, steps, unroll):
            if prefetch is not None:
                prefetch(len(batch) / hint(steps) / layer.taps)
            for step in batch:
                right = panel.load(tap, step)
                for (position, mask), row in zip(places, sums, strict=True):
                    left = element(position, mask, step)
                    for total, weight in zip(row, right, strict=True):
                        total.value = apply(how.op, left, weight, total.value)
    return [[total.value for total in row] for row in sums]


def _taps(
    stage: Stage, run: Run, skips: bool
) -> Iterator[tuple[Value, list[tuple[list[Value], Value]]]]:
    """Each tap, with the input position and mask that it has for each of the run's positions."""
    window = stage.layer.window
    if window is None:
        yield const(0), [(run.at(offset), TRUE) for offset in range(run.length)]
        return
    axis, stride = len(window.size) - 1, window.stride[-1]
    for outer, first_tap, mask in stage.window_rows(run, skips):
        with stage.k.loop(window.size[-1], unroll=1) as tap:
            start = run.first * stride + tap * window.dilation[-1] - window.before[-1]
            places = []
            for offset in range(run.length):
                at, remaining = start + offset * stride, run.length - 1 - offset
                edge = stage.edge_mask(axis, at, offset * stride, remaining * stride)
                places.append(([*outer, at], mask & edge))
            yield first_tap + tap, places


def _packed(
    stage: Stage, site: Site, how: Arithmetic, arrange: Callable[[HostArray], HostArray]
) -> Weights:
    """Weights in the order of their use: [group, tile, tap, step, vector, lane, depth]."""
    layer, channels, across = stage.layer, stage.strip.channels, stage.step.across
    assert layer.weights is not None
    depth, width, total = int(layer.depth), channels.width, int(channels.vectors)
    steps, numbers = -(-depth // how.depth), channels.numbers()
    taps = layer.taps

    def by_lane(data: HostArray) -> HostArray:
        filters = arrange(data)
        extra = [(0, 0), (0, int(channels.is_masked)), (0, 0), (0, steps * how.depth - depth)]
        filters = np.pad(filters, extra) if np.any(extra) else filters
        return filters if numbers == [*range(filters.shape[1])] else filters[:, numbers]

    def pack(data: HostArray) -> HostArray:
        lanes = by_lane(data).reshape(-1, total * width, taps * steps, how.depth)
        packed = np.empty((len(lanes), lanes[0].size), how.weights)
        for first in range(0, total * width, across * width):
            tile = lanes[:, first : first + across * width].swapaxes(1, 2)
            place = packed[:, first * lanes[0, 0].size :][:, : tile[0].size]
            place.reshape(tile.shape)[...] = tile
        return packed.view(I32) if how.depth > 1 else packed

    def excess(data: HostArray) -> HostArray:
        return np.asarray(by_lane(data).sum((2, 3), I32) * np.int32(-how.shift))

    array = site.packed(layer.weights, pack)
    sums = site.packed(layer.weights, excess) if how.shift else None

    def weights(vectors: Sequence[Value]) -> Panel:
        first = stage.strip.group * total + vectors[0]

        def load(tap: Value, step: Value) -> list[Value]:
            start = first * (taps * steps) + (tap * steps + step) * len(vectors)
            loaded = (array[(start + j) * width + iota(width)] for j in range(len(vectors)))
            return [cast(vector, stage.dtype) for vector in loaded]

        starts = [const(0, stage.dtype)] * len(vectors)
        if sums is not None:
            starts = [sums[(first + j) * width + iota(width)] for j in range(len(vectors))]
        size = taps * steps * width
        return Panel(
            starts, load, (array, (first + len(vectors)) * size + array.offset, across * size)
        )

    return weights


def _run_time(stage: Stage, site: Site) -> Weights:
    """Weights that another kernel computed. Those of a tile are gathered once if many rows wait."""
    k, layer, channels = stage.k, stage.layer, stage.strip.channels
    assert layer.weights is not None
    source, width = site.source(layer.weights), channels.width
    batch = stage.box.starts[:-1] if layer.is_batched else ()
    size = layer.taps * layer.depth * stage.step.across * width
    gathers = (
        stage.step.channels_outside
        and stage.box.sizes[-1].most > stage.step.run
        and isinstance(size, int)
        and size * stage.dtype.itemsize <= PANEL_BYTES
    )
    held = k.shared("panel", stage.dtype, int(size)) if gathers else None

    def weights(vectors: Sequence[Value]) -> Panel:
        def direct(tap: Value, step: Value) -> list[Value]:
            loaded = []
            for channel, mask in map(channels.lanes, vectors):
                coords = (*batch, step, channel)
                if isinstance(layer.result.op, p.Conv):
                    coords = (stage.strip.base + channel, *unflatten(tap, source.shape[1:-1]), step)
                loaded.append(cast(source.load(coords, mask, 0), stage.dtype))
            return loaded

        def places(tap: Value, step: Value) -> list[Value]:
            start = (tap * layer.depth + step) * len(vectors)
            return [(start + j) * width + iota(width) for j in range(len(vectors))]

        zeros = [const(0, stage.dtype)] * len(vectors)
        if held is None:
            return Panel(zeros, direct)
        with k.loop(layer.taps, unroll=1) as tap, k.loop(layer.depth, unroll=1) as step:
            for place, value in zip(places(tap, step), direct(tap, step), strict=True):
                held[place] = value
        return Panel(zeros, lambda tap, step: [held[place] for place in places(tap, step)])

    return weights
