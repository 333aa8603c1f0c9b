"""The tiles that a chain might use, ranked by a rough estimate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import numpy as np

from fusewright.core.dtypes import HostArray
from fusewright.core.extent import Extent, Shape, hint
from fusewright.kernels.geometry import (
    Geometry,
    box_spaces,
    flat_spaces,
    stage_boxes,
    stage_channels,
)  # fmt: skip
from fusewright.kernels.layers import Layer
from fusewright.kernels.planning.share import Profile

_START_CYCLES = 60
_FEWEST_OUTPUTS = 256  # Of a tile, where the tensor has enough for every multiprocessor.
_MOST_OUTPUTS = 32768


def ranked_geometries(
    layers: tuple[Layer, ...], profiles: Sequence[Profile], units: int
) -> Iterator[tuple[float, Geometry]]:
    """With the cycles of one multiprocessor, if threads divided each tile without waste."""
    last = layers[-1]
    groups = last.groups if last.kind == "dense" else 1
    channels = hint(last.channels) // groups
    widths, tilings = _widths(layers, channels), list(_tilings(layers))
    if not tilings:
        return
    rows = np.array([list(map(prod, stage_boxes(layers, *tiling))) for tiling in tilings], float)
    columns = np.array([stage_channels(layers, width) for width in widths], float)
    cycles = _START_CYCLES + sum(
        _stage_cycles(stage, rows[:, n, None], columns[:, n]) for n, stage in enumerate(profiles)
    )
    tiles = [
        prod(-(-hint(extent) // size) for extent, size in zip(spaces[-1], tile, strict=True))
        for spaces, tile in tilings
    ]
    workgroups = np.outer(tiles, groups * np.ceil(channels / columns[:, -1]))
    outputs = np.outer(rows[:, -1], columns[:, -1])
    is_odd = (outputs < _FEWEST_OUTPUTS) & (workgroups > 8 * units) | (outputs > _MOST_OUTPUTS)
    totals = np.ceil(workgroups / units) * cycles
    for place in np.lexsort((totals.ravel(), is_odd.ravel())):
        tiling, width = divmod(int(place), len(widths))
        yield float(totals.flat[place]), Geometry(layers, *tilings[tiling], widths[width])


def _stage_cycles(stage: Profile, rows: HostArray, channels: HostArray) -> HostArray:
    depth = stage.taps * stage.depth
    total: HostArray = rows * (
        channels * (stage.epilogue_cost + 3) / 100 + (stage.stored_bytes > 0)
    )
    if stage.atoms:
        is_thread = stage.atoms[0].lanes == 1
        rows, channels = rows if is_thread else np.ceil(rows / 8) * 8, np.ceil(channels / 8) * 8
        total += rows * channels * depth / (80 if is_thread else 1200 / stage.input_bytes)
        total += channels * depth * stage.weight_bytes / 128
        total += rows * depth * stage.input_bytes / (128 if stage.is_held else 48)
    else:
        total += (rows * np.ceil(channels / 4) / 12 + channels / 32) * depth
        if not stage.is_held:
            total += rows * min(depth, 8) * np.maximum(channels * stage.input_bytes, 64) / 96
    return total


def _widths(layers: Sequence[Layer], channels: int) -> list[int]:
    mixing = [layer.kind for layer in layers if layer.kind in ("dense", "norm")]
    if mixing[-1:] == ["norm"]:  # It needs whole rows, and no later product widens the tile.
        return [channels]
    sizes = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
    widths = [n for n in sizes if n < channels and (-channels % n <= channels // 8 or n in (8, 32))]
    return widths + [channels] * (channels <= 1024)


def _tilings(layers: Sequence[Layer]) -> Iterator[tuple[tuple[Shape, ...], tuple[int, ...]]]:
    last = layers[-1]
    if flat := flat_spaces(layers):
        rows = hint(flat[0][0])
        for size in sorted({min(n, rows) for n in (1, 4, 8, 16, 32, 64, 128, 256, 512)}):
            yield flat, (size,)
    # Boxes let neighbouring windows share their loads, and a staged input have a halo.
    has_windows = any(layer.window and layer.kind != "dense" for layer in layers)
    if (not flat or has_windows) and (box := box_spaces(layers)):
        for tile in _boxes(box[-1], last.is_batched):
            yield box, tile


def _boxes(space: Shape, is_batched: bool) -> list[tuple[int, ...]]:
    """Tiles over the last two axes, no taller than wide."""
    ones = (1,) * len(space)
    if is_batched or len(space) <= 2:
        sizes = {min(n, hint(space[-1])) for n in (1, 4, 8, 14, 16, 30, 32, 64, 128)}
        return [(*ones[1:], n) for n in sorted(sizes)]
    pairs = product(_sizes(space[-2]), _sizes(space[-1]))
    longest = max(_sizes(space[-1]))
    tallest = max(_sizes(space[-2]))
    return [
        (*ones[2:], height, width)
        for height, width in pairs
        if (height <= width or width == longest)
        and (width <= 4 * height or height == tallest or height * width < 16)
    ]


def _sizes(extent: Extent) -> list[int]:
    size = hint(extent)
    options = {min(n, size) for n in (1, 2, 4, 6, 7, 8, 14, 16, 32)}
    return sorted(n for n in options if -size % n <= size // 7 or n <= 4)
