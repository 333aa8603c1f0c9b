"""The channelwise stage: depthwise convolution, pooling and plain copies.

A thread keeps its channels, and so its weights, while it moves over the region. It computes `run`
neighbouring positions at once, whose overlapping windows share their loads.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from fusewright.core.dtypes import register_dtype
from fusewright.kernels.interface import Site
from fusewright.kernels.layers import Layer
from fusewright.kernels.tiling import Partials, Stage, batches, spread
from fusewright.lang import maths
from fusewright.lang.indexing import unflatten
from fusewright.lang.values import Value, cast, const, iota, splat
from fusewright.lang.writer import Writer


@dataclass(frozen=True)
class WindowPlan:
    width: int  # Channels of one thread.
    run: int  # It divides the region's last axis.
    workers: tuple[int, int, int]  # Along taps, rows and channels.
    batch: int  # Taps in one pass of the loop.
    unrolled: bool  # Whether a thread's positions are unrolled too.

    def __str__(self) -> str:
        workers = "x".join(map(str, self.workers))
        return (
            f"{self.run}x{self.width} by {workers} batch {self.batch}{' unrolled' * self.unrolled}"
        )


def window(k: Writer, site: Site, stage: Stage, layer: Layer, plan: WindowPlan) -> None:
    region, dtype = stage.region, register_dtype(layer.result.dtype)
    split, down, across = plan.workers
    part, first_row, first_column = unflatten(k.thread_id(), (split + 1, down, across))
    combine = maths.maximum if layer.kind == "max" else operator.add
    partials = Partials(k, stage, split, plan.width, dtype) if split > 1 else None
    vectors, passes = -(-region.channels // plan.width), -(-layer.taps // split)
    for vector in spread(k, first_column, across, vectors, plan.unrolled):
        columns = maths.minimum(vector, vectors - 1) * plan.width + iota(plan.width)
        weight = _weights(site, layer, region.channel + columns, region.channels + plan.width)
        if weight is not None and split == 1 and plan.batch >= passes:
            for tap in range(layer.taps):
                weight(const(tap))  # Loaded here, they stay in registers over the rows.
        for run in spread(k, first_row, down, region.rows // plan.run, plan.unrolled):
            rows = [run * plan.run + offset for offset in range(plan.run)]
            totals = _totals(k, stage, layer, plan, weight, rows, columns, part)
            valid = (part < split) & (vector < vectors)
            with k.batched_stores():
                for row, total in zip(rows, totals, strict=True):
                    if partials is None:
                        stage.emit(row, columns, total, valid)
                    else:
                        partials.store(part, row, columns, total, valid)
    if partials is not None:
        partials.finish(combine)


def _totals(
    k: Writer,
    stage: Stage,
    layer: Layer,
    plan: WindowPlan,
    weight: Callable[[Value], Value] | None,
    rows: list[Value],
    columns: Value,
    part: Value,
) -> list[Value]:
    region, dtype, split = stage.region, register_dtype(layer.result.dtype), plan.workers[0]
    channel = region.channel + columns
    valid = (channel < region.channel_end) & (columns < region.channels)
    source = channel // (layer.channels // layer.x.shape[-1])
    last = region.rows // plan.run - 1
    *outer, x = region.position(maths.minimum(rows[0] // plan.run, last) * plan.run)
    positions = [[*outer, x + offset] for offset in range(plan.run)]
    if layer.kind == "copy":
        return [stage.fetch(position, (), source, valid) for position in positions]
    start = const(layer.fill if layer.kind == "max" else 0, dtype)
    totals = [k.variable(splat(start, plan.width)) for _ in rows]
    for numbers in batches(k, -(-layer.taps // split), plan.batch):
        for tap in (number * split + part for number in numbers):
            at = unflatten(tap, layer.window.size) if layer.window else ()
            for position, total in zip(positions, totals, strict=True):
                x = cast(stage.fetch(position, at, source, valid & (tap < layer.taps)), dtype)
                if weight is not None:
                    total.value = maths.fma(x, cast(weight(tap), dtype), total.value)
                elif layer.kind == "max":
                    total.value = maths.maximum(total.value, x)
                else:
                    total.value += x
    return [total.value for total in totals]


def _weights(
    site: Site, layer: Layer, channel: Value, overhang: int
) -> Callable[[Value], Value] | None:
    """Maps a tap to the weights of these channels."""
    if layer.weights is None:
        return None
    channels = int(layer.channels)
    if not layer.has_packed_weights:
        source = site.source(layer.weights)
        return lambda tap: source.load(
            (channel, *unflatten(tap, source.shape[1:])),
            (channel < channels) & (tap < layer.taps),
            0,
        )
    pitch = -(-channels // 16) * 16
    array = site.packed(layer.weights, _by_tap(pitch, overhang))
    return lambda tap: array.load(tap * pitch + channel, tap < layer.taps)


@cache
def _by_tap(pitch: int, overhang: int) -> Callable[[np.ndarray], np.ndarray]:
    def pack(data: np.ndarray) -> np.ndarray:
        taps = np.pad(data.reshape(len(data), -1).T, [(0, 0), (0, pitch - len(data))])
        return np.pad(taps.ravel(), (0, overhang))

    return pack
