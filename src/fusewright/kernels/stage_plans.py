"""How a GPU workgroup's threads best divide one stage, and what that costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from fusewright.core.dtypes import F16, F32, DType, register_dtype
from fusewright.core.extent import hint, known_factor
from fusewright.kernels.cost import Work, busy_cycles
from fusewright.kernels.fragments import Fragments, matrix_atoms, vector_atom
from fusewright.kernels.interface import Context
from fusewright.kernels.layers import Layer
from fusewright.kernels.norm_stage import NormPlan, norm_options
from fusewright.kernels.product import ProductPlan
from fusewright.kernels.window import WindowPlan
from fusewright.lang.atoms import Atom, transposed

_MAX_UNROLLED = 1200  # Instructions.
_IN_FLIGHT = 192  # Bytes that a thread loads at once.


@dataclass(frozen=True, eq=False)
class Profile:
    """What the cost of a stage depends on."""

    kind: str
    subgroup: int
    atoms: tuple[Atom, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    taps: int
    depth: int
    alignment: int  # Of the input's rows, in elements.
    is_held: bool  # The input is in shared memory.
    is_packed: bool
    input_bytes: int
    weight_bytes: int
    result_bytes: int
    prologue_cost: int
    epilogue_cost: int
    epilogue_loads: int
    least_width: int  # Narrower stores are slow, or cannot go to a texture.


_interned = lru_cache(maxsize=4096)(Profile)


def profile(layer: Layer, held: DType | None, context: Context) -> Profile:
    """`held` is the dtype of the input's tile, if it has one."""
    atoms: list[Atom] = []
    weights = layer.weights
    if layer.kind == "dense" and weights is not None:
        dtypes = layer.x.dtype, weights.dtype, layer.result.dtype
        is_small = weights.dtype == F16 or weights.dtype.itemsize == 1
        half = context.precision == "fp16" and (is_small or weights.data is None)
        atoms = matrix_atoms(context.target, *dtypes, half)
        atoms += [transposed(atom) for atom in atoms if atom.m != atom.n]
        if not atoms or atoms[0].operand == F32:
            atoms.append(vector_atom(context.target, *dtypes))
    factor = known_factor(layer.x.shape[-1] if layer.kind != "dense" else layer.depth)
    return _interned(
        layer.kind,
        context.target.subgroup_size,
        tuple(atoms),
        layer.window.size if layer.window else (1,),
        layer.window.stride if layer.window else (1,),
        layer.taps,
        hint(layer.depth),
        min(factor & -factor, 16),
        held is not None,
        weights is None or layer.has_packed_weights,
        (held or context.storage(layer.x)).itemsize,
        0 if weights is None else context.storage(weights).itemsize,
        register_dtype(layer.result.dtype).itemsize,
        0 if held is not None else layer.around.prologue_cost,
        layer.around.epilogue_cost,
        layer.around.epilogue_loads,
        4 if context.target.texture_storage else 1,
    )


@lru_cache(maxsize=1 << 16)
def best_stage(
    stage: Profile,
    size: tuple[int, ...],
    channels: int,
    threads: int,
    crowd: int,
    budget: int,
    room: int,
) -> tuple[ProductPlan | WindowPlan | NormPlan, Work, int]:
    """The plan, its work, and how much of the prefetch `budget` it takes.

    `room` is the shared memory that it may use for partial results.
    """
    options = {"dense": _products, "norm": norm_options}.get(stage.kind, _windows)
    found = options(stage, size, channels, threads, budget, room)
    waves = max(crowd * threads / 1024, 1)
    return min(found, key=lambda option: busy_cycles(option[1], threads, crowd, waves))


def _arrange(workers: int, rows: int, columns: int) -> tuple[int, int, int]:
    """(workers down, workers across, rounds) with the fewest rounds."""
    across = min(columns, workers)
    across = -(-columns // -(-columns // across))
    down = min(workers // across, rows)
    best = down, across, -(-rows // down) * -(-columns // across)
    if rows > 1 and workers > 1:
        down = min(rows, workers)
        down = -(-rows // -(-rows // down))
        across = min(workers // down, columns)
        rounds = -(-rows // down) * -(-columns // across)
        if rounds < best[2]:
            return down, across, rounds
    return best


def _splits(spare: int, most: int, bytes_each: int, room: int) -> tuple[int, ...]:
    limit = min(spare, most, room // bytes_each, 64)
    split = 1 << max(limit, 1).bit_length() - 1
    return (1,) if split == 1 else (1, split) if split < 8 else (1, split // 2, split)


def _loads(stage: Profile, elements: int) -> float:
    """Instructions to fetch consecutive elements of the input."""
    pieces = -(-elements // min(stage.alignment, 16 // stage.input_bytes))
    addressing = (4 if stage.taps > 1 else 1) if not stage.is_held else 1
    return pieces * (1 + addressing) + elements * stage.prologue_cost


def _finish(stage: Profile, values: float, vectors: float) -> float:
    """Instructions for the epilogue of this many values."""
    return values * (stage.epilogue_cost + 1) + vectors * (8 + 3 * stage.epilogue_loads)


def _products(
    stage: Profile, size: tuple[int, ...], channels: int, threads: int, budget: int, room: int
) -> Iterator[tuple[ProductPlan, Work, int]]:
    rows, depth = prod(size), stage.taps * stage.depth
    unique_input = rows * stage.depth * stage.input_bytes * min(stage.taps, 2 * prod(stage.stride))
    for atom in stage.atoms:
        lanes, is_thread = atom.lanes, atom.lanes == 1
        step = Fragments(atom, 1, 1).step
        run = max(16 // max(atom.operand.itemsize, 1 if not is_thread else stage.input_bytes), step)
        run = min(run, 16 // stage.input_bytes) if is_thread else run
        while run > step and (
            run // step * atom.k >= 2 * depth or (is_thread and run > stage.alignment)
        ):
            run //= 2
        chunk = run // step * atom.k
        chunks = -(-depth // chunk)
        terms = 1 if atom.mantissa_bits == 23 else 2 + (stage.weight_bytes == 4)
        held_rows = atom.a.elements // step
        converts = stage.input_bytes != atom.operand.itemsize
        left = held_rows * (_loads(stage, run) + run * (converts * 0.75 + (terms > 1) * 4))
        if stage.taps > 1 and stage.depth % run:
            left += held_rows * run * 6 / stage.alignment
        weights_each = run // step * atom.b.elements
        right = Fragments(atom, 1, run).loads * (1 if stage.is_packed else 3 * atom.b.elements)
        # Fragments of two rows interleave, which takes moves between registers.
        left += 6 * run // step * (held_rows > 1 and not converts and terms == 1)
        result_rows = 1 if is_thread else 2
        right += weights_each * ((stage.weight_bytes != atom.operand.itemsize) + (terms > 2) * 4)
        issue = run // step * terms * (atom.n if is_thread else 2)
        for across in (1, 2, 3, 4, 6, 8)[: 3 if is_thread else 6 if atom.n < 16 else 4]:
            column_tiles = -(-channels // (across * atom.n))
            if across > 1 and column_tiles == -(-channels // ((across - 1) * atom.n)):
                continue
            for down in (1, 2, 4, 8)[: 4 if atom.m < 16 else 3]:
                sums = down * across * atom.c.elements
                if sums > 64 or (down > 1 and (down // 2) * atom.m >= rows):
                    break
                row_tiles = -(-rows // (down * atom.m))
                workers = max(threads // lanes, 1)
                partial_bytes = rows * -(-channels // 8) * 8 * stage.result_bytes
                spare = workers // (row_tiles * column_tiles)
                for split in _splits(spare, chunks, partial_bytes, room):
                    tall, wide, rounds = _arrange(workers // split, row_tiles, column_tiles)
                    passes = -(-chunks // split)
                    body = down * left + across * right + down * across * issue
                    finish = _finish(stage, sums, sums / Fragments(atom, across, run).width)
                    combine = 0.0
                    if split > 1:
                        each = max(rows * channels / threads, 1)
                        finish = sums / 2 + 8
                        combine = each * split + _finish(stage, each, -(-each // 4)) + 10
                    instructions = (
                        rounds * (passes * body + finish + 6 * down * (held_rows + result_rows))
                        + combine
                        + 15
                    )
                    a_bytes = 0 if stage.is_held else down * held_rows * run * stage.input_bytes
                    b_bytes = across * weights_each * stage.weight_bytes
                    column_rounds = -(-column_tiles // wide)
                    wanted = passes * (column_rounds * b_bytes + rounds // column_rounds * a_bytes)
                    wanted += (
                        column_rounds
                        * sums
                        // (down * result_rows)
                        * 4
                        * min(stage.epilogue_loads, 2)
                    )
                    unrolled = instructions <= _MAX_UNROLLED and (budget > 0 or rounds == 1)
                    in_flight = max(_IN_FLIGHT // (a_bytes + b_bytes), 1)
                    if unrolled and (wanted <= budget + _IN_FLIGHT or (stage.is_held and budget)):
                        batch, used = passes, min(wanted, budget)
                        trips = (not stage.is_held) + (wanted - used) / _IN_FLIGHT
                        live = min(wanted - used, _IN_FLIGHT)
                    else:
                        batch = max(min(in_flight, passes, int(_MAX_UNROLLED / 3 // body)), 1)
                        batch = -(-passes // -(-passes // batch))
                        unrolled, used, live = False, 0, batch * (a_bytes + b_bytes)
                        trips = rounds * (-(-passes // batch) + (stage.epilogue_loads > 0))
                    subgroups = split * tall * wide * lanes / 32
                    # Threads of one subgroup that read the same address share its wavefront.
                    sharing = min(wide, 32) if is_thread else 1
                    a_waves = down * held_rows * max(run * stage.input_bytes / 4 / sharing, 1)
                    a_waves *= (1 if stage.is_held else 2) * max(run / stage.alignment, 1)
                    b_waves = b_bytes / 4 * (min(wide, 32) / 32 if is_thread else 1)
                    weights = channels * depth * stage.weight_bytes
                    work = Work(
                        instructions,
                        trips,
                        split > 1,
                        24 + sums + live // 4,
                        0 if is_thread else subgroups * rounds * passes * down * across * issue / 2,
                        subgroups
                        * rounds
                        * (passes * (a_waves + b_waves) + sums * (1 + (atom.mirror is not None))),
                        (0 if stage.is_held else unique_input) + weights * (1 - used / wanted),
                        weights * used / wanted,
                        split * partial_bytes if split > 1 else 0,
                    )
                    plan = ProductPlan(
                        Fragments(atom, across, run), down, (split, tall, wide), batch, unrolled
                    )
                    yield plan, work, used


def _windows(
    stage: Profile, size: tuple[int, ...], channels: int, threads: int, budget: int, room: int
) -> Iterator[tuple[WindowPlan, Work, int]]:
    rows, taps = prod(size), stage.taps
    widest = min(max(16 // stage.input_bytes, 1), 8, stage.alignment, channels & -channels)
    overlaps = len(size) > 1 and stage.window[-1] > stage.stride[-1]
    for width in {
        widest,
        max(widest // 2, min(widest, 4 // stage.input_bytes), 1),
        min(widest, max(4 // stage.input_bytes, 1)),
    }:
        if width < min(stage.least_width, widest):
            continue
        vectors = -(-channels // width)
        for run in (1, 2, 3, 4, 7, 8) if overlaps else (1, 4):
            if size[-1] % run or run * width > 32:
                continue
            runs = rows // run
            partial_bytes = rows * vectors * width * stage.result_bytes
            for split in _splits(threads // (runs * vectors), taps // 4, partial_bytes, room):
                tall, wide, rounds = _arrange(threads // split, runs, vectors)
                passes = -(-taps // split)
                loads: float = passes * run
                if overlaps and split == 1:
                    loads = (
                        taps // stage.window[-1] * ((run - 1) * stage.stride[-1] + stage.window[-1])
                    )
                converts = width * (stage.input_bytes < 4)
                body = (
                    loads * (_loads(stage, width) + converts + (split > 1) * 6)
                    + passes * run * width
                )
                weights = passes * (1 + width * (stage.weight_bytes < 4)) * (stage.weight_bytes > 0)
                finish = _finish(stage, run * width, run) + 12
                combine = 0.0
                if split > 1:
                    each = max(rows * channels / threads, 1)
                    finish, combine = 8, each * split + _finish(stage, each, 1) + 10
                column_rounds = -(-vectors // wide)
                is_whole = body <= _MAX_UNROLLED and passes * width <= 100 * (1 + (budget > 0))
                batch = (
                    passes
                    if is_whole
                    else stage.window[-1]
                    if split == 1 and stage.window[-1] <= 16
                    else 8
                )
                instructions = rounds * (body + finish) + combine + 15
                instructions += weights * (column_rounds if is_whole else rounds)
                a_bytes = 0 if stage.is_held else loads * max(width * stage.input_bytes, 4)
                b_bytes = passes * max(width * stage.weight_bytes, 4) * (stage.weight_bytes > 0)
                wanted = (
                    int(
                        rounds * a_bytes
                        + column_rounds * (b_bytes + 4 * width * min(stage.epilogue_loads, 2))
                    )
                    or 1
                )
                unrolled = (
                    is_whole and instructions <= _MAX_UNROLLED and (budget > 0 or rounds == 1)
                )
                used = min(wanted, budget) if unrolled else 0
                if unrolled:
                    trips = (not stage.is_held) + (wanted - used) / _IN_FLIGHT
                else:
                    trips = column_rounds + rounds * (not stage.is_held or not is_whole) * -(
                        -passes // batch
                    )
                subgroups = split * tall * wide / 32
                pieces = max(width * stage.input_bytes / 4, 1) * (1 if stage.is_held else 1.5)
                read = (
                    rows * min(taps, 2 * prod(stage.stride))
                    if overlaps or taps <= 25
                    else rows * taps
                )
                kept = passes * width * (stage.weight_bytes > 0) if is_whole and rounds > 1 else 0
                work = Work(
                    instructions,
                    trips,
                    split > 1,
                    24 + run * width + kept + min(a_bytes * batch / passes, _IN_FLIGHT) // 4,
                    0,
                    subgroups
                    * (rounds * (loads * pieces + run * width / 2) + column_rounds * b_bytes / 4),
                    0 if stage.is_held else read * max(channels * stage.input_bytes, 32),
                    channels * taps * stage.weight_bytes,
                    split * partial_bytes if split > 1 else 0,
                )
                yield WindowPlan(width, run, (split, tall, wide), batch, unrolled), work, used
