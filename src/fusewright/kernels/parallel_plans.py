"""Candidate chain plans for a GPU: every sensible tile, each with its best division of labour."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from fusewright.core.extent import Extent, Shape, hint
from fusewright.kernels import cost
from fusewright.kernels.geometry import (
    ChainPlan,
    Geometry,
    box_spaces,
    flat_spaces,
    tile_bytes,
    tile_dtype,
)  # fmt: skip
from fusewright.kernels.interface import Context
from fusewright.kernels.layers import Layer, staging
from fusewright.kernels.stage_plans import Profile, best_stage, profile

_OFFERED = 12
# Tiles are first ranked by a rough estimate, and only this many are worked out in full.
_SHORTLIST = 10


def plans(layers: tuple[Layer, ...], context: Context, moved: int) -> list[tuple[float, ChainPlan]]:
    found = [(time, plan) for time, plan, _ in estimates(layers, context, moved, _SHORTLIST)]
    return sorted(found, key=lambda candidate: candidate[0])[:_OFFERED]


def estimates(
    layers: tuple[Layer, ...], context: Context, moved: int, shortlist: int
) -> Iterator[tuple[float, ChainPlan, cost.Work]]:
    target = context.target
    if len(layers) > 1 and not target.fast_shared:
        return
    moved += sum(hint(layer.weights.nbytes) for layer in layers if layer.weights is not None)
    variants = [layers]
    first = layers[0]
    is_reused = first.taps > 1 or first.around.prologue_cost > 0
    if first.kind == "dense" and first.can_chain and is_reused and target.fast_shared:
        variants.append((staging(first), *layers))
    for variant in variants:
        sources = [None, *(tile_dtype(layer, context) for layer in variant[:-1])]
        profiles = [profile(*pair, context) for pair in zip(variant, sources, strict=True)]
        ranked = sorted(
            _geometries(variant, context), key=lambda g: _rough_cycles(g, profiles, context)
        )
        count = 0
        for geometry in ranked:
            shared = tile_bytes(geometry, context)
            if shared <= target.max_shared_bytes:
                yield from _plans_of(geometry, profiles, shared, context, moved)
                if (count := count + 1) >= shortlist:
                    break


def _plans_of(
    geometry: Geometry, profiles: Sequence[Profile], shared: int, context: Context, moved: int
) -> Iterator[tuple[float, ChainPlan, cost.Work]]:
    target = context.target
    crowd = -(-geometry.workgroups // target.rates.units)
    outputs = max(prod(size) * channels for size, channels in geometry.extents)
    most = max(outputs * max(p.taps * p.depth for p in profiles) // 16, 32)
    for threads in (32, 64, 128, 256, 512):
        if threads > min(target.max_threads, most) or (
            outputs > 256 * threads and 2 * threads <= min(target.max_threads, 512)
        ):
            continue
        if threads * crowd < min(128, most // 8, target.max_threads):
            continue
        # Registers that prefetching may fill. A crowded multiprocessor hides latency by itself.
        spare = min(cost.REGISTER_FILE // (threads * crowd), 224) - 56
        budget = left = 4 * spare if spare >= 16 else 0
        stages, works = [], []
        for stage, (size, channels) in zip(profiles, geometry.extents, strict=True):
            room = min((target.max_shared_bytes - shared) // len(profiles), 48 << 10)
            step, work, used = best_stage(stage, size, channels, threads, min(crowd, 8), left, room)
            left -= used
            stages.append(step)
            works.append(work)
        work = cost.together(works)
        work = work._replace(
            barriers=work.barriers + len(works) - 1,
            registers=min(work.registers + (budget - left) // 4, 255),
            shared=work.shared + shared,
        )
        time = cost.microseconds(work, threads, geometry.workgroups, moved, target)
        yield time, ChainPlan(geometry, threads, tuple(stages), budget), work


def _rough_cycles(geometry: Geometry, profiles: Sequence[Profile], context: Context) -> float:
    """One multiprocessor's share, if every tile were divided among threads without waste."""
    total = 100.0
    for stage, (size, channels) in zip(profiles, geometry.extents, strict=True):
        rows, depth = prod(size), stage.taps * stage.depth
        if stage.atoms:
            atom = stage.atoms[0]
            side = min(atom.m, atom.n)
            rows, channels = -(-rows // side) * side, -(-channels // atom.n) * atom.n
            total += rows * channels * depth / (600 if atom.lanes > 1 else 80)
            total += channels * depth * stage.weight_bytes / 64
            total += rows * depth * stage.input_bytes / (128 if stage.is_held else 48)
        else:
            total += rows * -(-channels // 4) * 4 * depth / 32 + channels * depth / 16
            total += 0 if stage.is_held else rows * max(channels * stage.input_bytes, 32) / 24
        total += rows * channels * (stage.epilogue_cost + 3) / 100
    return -(-geometry.workgroups // context.target.rates.units) * total


def _geometries(layers: tuple[Layer, ...], context: Context) -> Iterator[Geometry]:
    last, units = layers[-1], context.target.rates.units
    channels = hint(last.channels) // (last.groups if last.kind == "dense" else 1)
    widths = {n for n in (8, 16, 24, 32, 48, 64, 96, 128, 192, 256) if n < channels}
    widths = {n for n in widths if -channels % n <= channels // 8 or n in (8, 32)}
    widths |= {channels} if channels <= 1024 else set()
    mixing = [layer.kind for layer in layers if layer.kind in ("dense", "norm")]
    if mixing[-1:] == ["norm"]:  # It needs whole rows, and no later product widens the tile.
        widths = {channels}
    tilings: list[tuple[tuple[Shape, ...], Sequence[tuple[int, ...]]]] = []
    if flat := flat_spaces(layers):
        rows = hint(flat[0][0])
        tilings.append((flat, sorted({(min(n, rows),) for n in (1, 4, 16, 32, 64, 128, 256, 512)})))
    if (not flat or (last.kind != "dense" and last.window)) and (box := box_spaces(layers)):
        tilings.append((box, _boxes(box[-1], last.is_batched)))
    for spaces, tiles in tilings:
        rows = prod(map(hint, spaces[-1]))
        for tile, columns in product(tiles, sorted(widths)):
            outputs = prod(tile) * columns
            is_tiny = outputs < 256 and rows * channels > 8 * units * outputs
            if not is_tiny and outputs <= 32768:
                yield Geometry(layers, spaces, tile, columns)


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
