"""The channelwise stage: depthwise convolution and pooling.

Along a run, each input is loaded once and goes to every position whose window holds it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from fusewright.core.dtypes import I8, I16, I32, U8, HostArray
from fusewright.core.target import Target
from fusewright.kernels.interface import Site
from fusewright.kernels.layers import Layer
from fusewright.kernels.serial.boxes import Run
from fusewright.kernels.serial.stages import Stage
from fusewright.lang import maths
from fusewright.lang.indexing import unflatten
from fusewright.lang.values import TRUE, Value, apply, cast, const, iota, splat
from fusewright.lang.writer import Variable

UNROLLED_TAPS = 11


def centring(layer: Layer) -> int:
    """What to add to the input so that its padding is zero, and can be skipped."""
    return -int(layer.fill) if layer.has_packed_weights and layer.result.dtype == I32 else 0


def _multiplies_halves(layer: Layer, target: Target) -> bool:
    """x86 multiplies 16-bit halves much faster than whole words."""
    return (
        target.architecture.startswith("avx")
        and layer.weights is not None
        and layer.has_packed_weights
        and layer.result.dtype == I32
        and layer.x.dtype in (I8, U8)
        and layer.weights.dtype in (I8, U8, I16)
    )


def channelwise(stage: Stage, site: Site) -> None:
    start, weight = _weights(stage, site)
    for run in stage.runs():
        for vectors in stage.tiles():
            width = stage.strip.channels.width
            sums = [
                [stage.k.variable(splat(start(vector), width)) for vector in vectors]
                for _ in range(run.length)
            ]
            _accumulate(stage, run, vectors, weight, sums)
            stage.finish(run, vectors, [[total.value for total in row] for row in sums])


Weight = Callable[[Value, Value], Value]  # Of a vector and a tap.


def _accumulate(
    stage: Stage,
    run: Run,
    vectors: Sequence[Value],
    weight: Weight | None,
    sums: list[list[Variable]],
) -> None:
    layer, window = stage.layer, stage.layer.window
    op = "dot2" if _multiplies_halves(layer, stage.k.target) else "fma"

    def add(position: list[Value], mask: Value, uses: Sequence[tuple[int, Value]]) -> None:
        """`uses` are (position in the run, tap)."""
        for j, vector in enumerate(vectors):
            channel, exists = stage.strip.channels.lanes(vector)
            source = channel // (layer.channels // layer.x.shape[-1]) if weight else channel
            x = cast(stage.input.load(position, source, mask & exists, layer.fill), stage.dtype)
            for offset, tap in uses:
                total = sums[offset][j]
                if weight is not None:
                    total.value = apply(op, x, weight(vector, tap), total.value)
                else:
                    total.value = (
                        maths.maximum(total.value, x) if layer.kind == "max" else total.value + x
                    )

    if window is None:
        for offset in range(run.length):
            add(run.at(offset), TRUE, [(offset, const(0))])
        return
    axis, stride, dilation = len(window.size) - 1, window.stride[-1], window.dilation[-1]
    start, last = run.first * stride - window.before[-1], (run.length - 1) * stride
    skips = weight is None or layer.fill + stage.input.shift == 0
    for outer, first_tap, mask in stage.window_rows(run, skips):
        if window.size[-1] > UNROLLED_TAPS:
            with stage.k.loop(window.size[-1], unroll=1) as tap:
                for offset in range(run.length):
                    at = start + offset * stride + tap * dilation
                    edge = stage.edge_mask(axis, at, offset * stride, last - offset * stride)
                    add([*outer, at], mask & edge, [(offset, first_tap + tap)])
            continue
        uses: dict[int, list[tuple[int, Value]]] = defaultdict(list)
        for offset in range(run.length):
            for number in range(window.size[-1]):
                uses[offset * stride + number * dilation].append((offset, first_tap + number))
        for reach in sorted(uses):
            edge = stage.edge_mask(axis, start + reach, reach, max(uses) - reach)
            add([*outer, start + reach], mask & edge, uses[reach])


def _weights(stage: Stage, site: Site) -> tuple[Callable[[Value], Value], Weight | None]:
    """What a vector's sums start from, and its weights."""
    layer, channels, dtype = stage.layer, stage.strip.channels, stage.dtype
    neutral = const(layer.fill if layer.kind == "max" else 0, dtype)
    if layer.weights is None:
        return lambda vector: neutral, None
    if not layer.has_packed_weights:
        source = site.source(layer.weights)

        def computed(vector: Value, tap: Value) -> Value:
            channel, exists = channels.lanes(vector)
            return cast(source.load((channel, *unflatten(tap, source.shape[1:])), exists, 0), dtype)

        return lambda vector: neutral, computed
    numbers, width, taps, shift = channels.numbers(), channels.width, layer.taps, stage.input.shift
    halves = _multiplies_halves(layer, stage.k.target)

    def by_lane(data: HostArray) -> HostArray:
        return np.pad(data.reshape(-1, taps), [(0, 1), (0, 0)])[numbers].astype(dtype)

    def pack(data: HostArray) -> HostArray:
        ordered = np.ascontiguousarray(by_lane(data).reshape(-1, width, taps).swapaxes(1, 2))
        return ordered & 0xFFFF if halves else ordered

    def excess(data: HostArray) -> HostArray:
        return np.asarray(by_lane(data).sum(1, dtype) * -shift)

    array = site.packed(layer.weights, pack)
    starts = site.packed(layer.weights, excess) if shift else None
    return (
        lambda vector: neutral if starts is None else starts[vector * width + iota(width)],
        lambda vector, tap: array[(vector * taps + tap) * width + iota(width)],
    )
