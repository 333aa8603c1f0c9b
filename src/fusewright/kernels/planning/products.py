"""The ways to divide a dense stage among a workgroup's threads, and the work of each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import NamedTuple

from fusewright.kernels.cost import Work
from fusewright.kernels.fragments import Fragments
from fusewright.kernels.planning.share import (
    BASE_REGISTERS,
    IN_FLIGHT,
    MAX_UNROLLED,
    Profile,
    Share,
    arrange,
)  # fmt: skip
from fusewright.kernels.product import ProductPlan
from fusewright.lang.atoms import Atom

_MAX_SUMS = 64
_WORKED_OUT = 4  # Of the tiles of atoms, ranked by instructions.


class _Chunk(NamedTuple):
    """What one chunk of k costs a thread, for one atom."""

    atom: Atom
    run: int
    depth: int
    left: float  # Instructions.
    right: float
    products: float
    left_bytes: int
    right_bytes: int
    held_rows: int


@cache
def chunk_of(stage: Profile, atom: Atom) -> _Chunk:
    is_thread, depth = atom.lanes == 1, stage.taps * stage.depth
    step = Fragments(atom, 1, 1).step
    run = max(16 // max(atom.operand.itemsize, stage.input_bytes if is_thread else 1), step)
    while run > step and (
        run // step * atom.k >= 2 * depth or (is_thread and run > stage.alignment)
    ):
        run //= 2
    steps, held_rows = run // step, atom.a.elements // step
    terms = 1 if atom.mantissa_bits == 23 else 2 + (stage.weight_bytes == 4)
    converts = stage.input_bytes != atom.operand.itemsize
    load = Share(stage, (), 0, 0, 0, 0).load_cost(run)
    left = held_rows * (load + run * (converts * 0.75 + (terms > 1) * 4))
    if stage.taps > 1 and stage.depth % (steps * atom.k):  # Each thread finds its own tap.
        left += max(run / stage.alignment, 1) * (6 + 4 * held_rows)
    # Fragments of two rows interleave, which takes moves between registers.
    left += 6 * steps * (held_rows > 1 and not converts and terms == 1)
    weights = steps * atom.b.elements
    right = Fragments(atom, 1, run).loads * (1 if stage.is_packed else 3 * atom.b.elements)
    right += weights * ((stage.weight_bytes != atom.operand.itemsize) + (terms > 2) * 4)
    return _Chunk(
        atom, run, steps * atom.k, left, right, steps * terms * (atom.n if is_thread else 1),
        held_rows * run * stage.input_bytes, weights * stage.weight_bytes, held_rows,
    )  # fmt: skip


def options(share: Share) -> Iterator[tuple[ProductPlan, Work, int]]:
    ranked = sorted(_divisions(share), key=lambda division: division[0])
    for _, chunk, across, down, workers in ranked[:_WORKED_OUT]:
        plan = _looped(share, chunk, across, down, workers)
        yield plan, *work_of(share, plan)


def _divisions(share: Share) -> Iterator[tuple[float, _Chunk, int, int, tuple[int, int, int]]]:
    stage, rows, channels = share.stage, share.rows, share.channels
    for atom in stage.atoms:
        chunk, workers = chunk_of(stage, atom), max(share.threads // atom.lanes, 1)
        chunks = -(-stage.taps * stage.depth // chunk.depth)
        left, right = chunk.left + chunk.left_bytes / 8, chunk.right + chunk.right_bytes / 8
        previous = 0
        for across in (1, 2) if atom.lanes == 1 else (1, 2, 3, 4, 6, 8):
            column_tiles = -(-channels // (across * atom.n))
            if column_tiles == previous:
                continue
            previous = column_tiles
            for down in (1, 2, 4, 8):
                sums = down * across * atom.c.elements
                if sums > _MAX_SUMS or (down // 2) * atom.m >= rows:
                    break
                row_tiles = -(-rows // (down * atom.m))
                body = down * left + across * right + down * across * chunk.products * 2
                for split in share.splits(workers // (row_tiles * column_tiles), chunks):
                    tall, wide, rounds = arrange(workers // split, row_tiles, column_tiles)
                    rest = sums * (stage.epilogue_cost + 2) if split == 1 else sums + 30 + split
                    score = rounds * (-(-chunks // split) * body + rest + 12 * down)
                    yield score, chunk, across, down, (split, tall, wide)


def _looped(
    share: Share, chunk: _Chunk, across: int, down: int, workers: tuple[int, int, int]
) -> ProductPlan:
    """Unrolled whole if its loads can all be in flight together; else in loops."""
    stage, fragments = share.stage, Fragments(chunk.atom, across, chunk.run)
    passes = -(-stage.taps * stage.depth // (chunk.depth * workers[0]))
    whole = ProductPlan(fragments, down, workers, passes, True)
    rounds, wanted = _demand(share, whole)
    body = down * chunk.left + across * chunk.right + down * across * chunk.products
    finish = down * across * chunk.atom.c.elements * (stage.epilogue_cost + 2)
    is_short = rounds * (passes * body + finish) <= MAX_UNROLLED and (share.budget or rounds == 1)
    if is_short and wanted <= share.budget + IN_FLIGHT:
        return whole
    loaded = across * chunk.right_bytes + down * chunk.left_bytes * (not stage.is_held)
    batch = max(min(IN_FLIGHT // loaded, passes, int(MAX_UNROLLED / 3 // body)), 1)
    return ProductPlan(fragments, down, workers, -(-passes // -(-passes // batch)), False)


def _demand(share: Share, plan: ProductPlan) -> tuple[int, int]:
    """A worker's tiles, and the bytes that each of its threads loads from memory for them."""
    stage, fragments = share.stage, plan.fragments
    chunk = chunk_of(stage, fragments.atom)
    row_rounds = -(-share.rows // (plan.down * fragments.atom.m * plan.workers[1]))
    column_rounds = -(-share.channels // (fragments.columns * plan.workers[2]))
    passes = -(-stage.taps * stage.depth // (chunk.depth * plan.workers[0]))
    left = 0 if stage.is_held else row_rounds * plan.down * chunk.left_bytes
    columns = fragments.columns if fragments.atom.lanes == 1 else 2 * fragments.across
    biases = 4 * min(stage.epilogue_loads, 3) * (columns if plan.workers[0] == 1 else 1)
    right = column_rounds * (passes * fragments.across * chunk.right_bytes + biases)
    return row_rounds * column_rounds, passes * left + right


def work_of(share: Share, plan: ProductPlan) -> tuple[Work, int]:
    """And the part of the prefetch budget that it takes."""
    stage, fragments, down = share.stage, plan.fragments, plan.down
    atom, across = fragments.atom, fragments.across
    chunk, is_thread = chunk_of(stage, atom), atom.lanes == 1
    split, tall, wide = plan.workers
    passes = -(-stage.taps * stage.depth // (chunk.depth * split))
    rounds, wanted = _demand(share, plan)
    sums = down * across * atom.c.elements
    body = down * chunk.left + across * chunk.right + down * across * chunk.products
    finish = share.finish_cost(sums, sums / fragments.width) if split == 1 else sums / 2 + 8
    addressing = 6 * down * (chunk.held_rows + (1 if is_thread else 2))
    instructions = rounds * (passes * body + finish + addressing) + 15
    left_bytes, right_bytes = down * chunk.left_bytes, across * chunk.right_bytes
    if plan.unrolled:
        used = min(wanted, share.budget)
        trips, live = (not stage.is_held) + (wanted - used) / IN_FLIGHT, wanted - used
    else:
        used, live = 0, plan.batch * (left_bytes + right_bytes)
        trips = rounds * (-(-passes // plan.batch) + (stage.epilogue_loads > 0))
    # Threads that read one address share a wavefront; rows in memory each take their own.
    rows_apart = 32 / min(wide, 32) if is_thread else 8
    pieces = down * chunk.held_rows * max(chunk.run / stage.alignment, 1)
    left_waves = left_bytes / 128 * (rows_apart if is_thread else 32)
    left_waves = max(left_waves, pieces * (1 if stage.is_held else rows_apart))
    right_waves = right_bytes / 4 * (min(wide, 32) / 32 if is_thread else 1)
    subgroups = split * tall * wide * atom.lanes / 32
    weights = share.channels * stage.taps * stage.depth * stage.weight_bytes
    reread = min(stage.taps, 2 * prod(stage.stride))
    inputs = 0 if stage.is_held else share.rows * reread * stage.depth * stage.input_bytes
    products = 0 if is_thread else rounds * passes * down * across * chunk.products
    work = Work(
        instructions=instructions + (share.combine_cost(split) if split > 1 else 0),
        trips=trips,
        barriers=split > 1,
        registers=BASE_REGISTERS + sums + min(live, IN_FLIGHT) // 4 + 2 * down * chunk.held_rows,
        stalls=products * max(4 / (down * across), 1),
        products=subgroups * products,
        wavefronts=subgroups
        * rounds
        * (passes * (left_waves + right_waves) + sums * (1 if atom.mirror is None else 2)),
        fetched=inputs + weights * (1 - used / wanted) + share.written,
        prefetched=weights * used / wanted,
        shared=share.partial_bytes(split) if split > 1 else 0,
    )
    return work, used
