"""The dense stage for a few output channels: vectors run along the depth, and are summed last.

In a padded tile the taps of a row lie side by side, so they count as one long depth.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator

import numpy as np

from fusewright.core.dtypes import I32, U32, HostArray
from fusewright.kernels.interface import Site
from fusewright.kernels.serial.boxes import Run
from fusewright.kernels.serial.dense import arithmetic, filters_of
from fusewright.kernels.serial.stages import Stage, Tile
from fusewright.lang import maths
from fusewright.lang.values import Value, apply, bitcast, cast, const, iota, join, splat


def line_of(depth: int, taps: int, dilation: int, pitch: int | None) -> tuple[int, int]:
    """How many taps make a line, and the elements between them."""
    is_joined = pitch is not None and dilation == 1 and pitch < depth + 4
    return (taps, pitch or depth) if is_joined else (1, depth)


def dots(stage: Stage, site: Site) -> None:
    k, layer, window = stage.k, stage.layer, stage.layer.window
    assert layer.weights is not None and (window is None or stage.input.is_padded)
    how, depth, outputs = arithmetic(layer, stage.target), int(layer.depth), int(layer.channels)
    taps, dilation = (window.size[-1], window.dilation[-1]) if window else (1, 1)
    tile = stage.input if isinstance(stage.input, Tile) else None
    joined, pitch = line_of(depth, taps, dilation, tile.pitch if tile and window else None)
    words = -(-joined * pitch // how.depth)
    width = min(
        k.target.vector_bytes // stage.dtype.itemsize, max(1 << (words - 1).bit_length(), 4)
    )
    vectors = -(-words // width)

    def pack(data: HostArray) -> HostArray:
        """[line, vector, output, lane, depth]"""
        spaced = np.pad(filters_of(layer, data)[0], [(0, 0), (0, 0), (0, pitch - depth)])
        lines = spaced.reshape(outputs, -1, joined * pitch)
        whole = np.pad(lines, [(0, 0), (0, 0), (0, vectors * width * how.depth - joined * pitch)])
        ordered = np.ascontiguousarray(
            whole.reshape(outputs, -1, width * how.depth).swapaxes(0, 1), how.weights
        )
        return ordered.view(I32) if how.depth > 1 else ordered

    def excess(data: HostArray) -> HostArray:
        return np.asarray(filters_of(layer, data)[0].sum((1, 2), I32) * np.int32(-how.shift))

    weights = site.packed(layer.weights, pack)

    def load(position: list[Value], vector: Value) -> Value:
        word = vector * width + iota(width)
        if how.depth > 1:
            assert tile is not None
            return tile.word(position, word * how.depth, word < words, 0)
        return cast(stage.input.load(position, word, word < words, 0), stage.dtype)

    for run in stage.runs():
        zero = splat(const(0, stage.dtype), width)
        sums = [[k.variable(zero) for _ in range(outputs)] for _ in range(run.length)]
        for line, positions in _lines(stage, run, joined):
            for vector in _vectors(stage, words, width):
                first = (line * vectors + vector) * outputs
                right = [weights[(first + n) * width + iota(width)] for n in range(outputs)]
                for position, row in zip(positions, sums, strict=True):
                    left = load(position, vector)
                    for total, weight in zip(row, right, strict=True):
                        total.value = apply(how.op, left, cast(weight, stage.dtype), total.value)
        channel, mask = stage.strip.channels.lanes(const(0))
        start = site.packed(layer.weights, excess).load(channel, mask) if how.shift else 0
        folded = [[_lane_sum(total.value) for total in row] for row in sums]
        unused = [const(0, stage.dtype)] * (channel.width - outputs)
        stage.finish(run, [const(0)], [[join(row + unused) + start] for row in folded])


def _lane_sum(x: Value) -> Value:
    if x.dtype == I32:  # Its slices would be traced anew, down to scalar dot products.
        return bitcast(_lane_sum(bitcast(x, U32)), I32)
    return maths.fold_lanes(operator.add, x)


def _lines(stage: Stage, run: Run, joined: int) -> Iterator[tuple[Value, list[list[Value]]]]:
    """Each line's number, and where it starts for each of the run's positions."""
    window = stage.layer.window
    if window is None:
        yield const(0), [run.at(offset) for offset in range(run.length)]
        return
    for outer, first_tap, _ in stage.window_rows(run, skips=False):
        with stage.k.loop(window.size[-1] // joined, unroll=1) as tap:
            start = run.first * window.stride[-1] + tap * window.dilation[-1] - window.before[-1]
            positions = [
                [*outer, start + offset * window.stride[-1]] for offset in range(run.length)
            ]
            yield first_tap // joined + tap, positions


def _vectors(stage: Stage, words: int, width: int) -> Iterator[Value]:
    """The last, which may need a mask, is apart from the loop."""
    if words >= width:
        with stage.k.loop(words // width, unroll=1) as vector:
            yield vector
    if words % width:
        yield const(words // width)
