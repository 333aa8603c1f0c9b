"""Attention on a matrix atom, with every operand in registers.

A product does not care in which order it meets its depth, keys or columns, so each of these axes is
renumbered until a thread's elements lie side by side. Fragments then come straight from wide loads,
and one product's result is the next one's operand as it stands. Subgroups divide the queries and,
when there are too few of those to fill the device, the keys.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TypeAlias

from fusewright.core.dtypes import F32
from fusewright.core.extent import Symbolic, ceil_div, hint, known_factor
from fusewright.kernels.attention.heads import LOWEST, Head, Problem, largest_of, sum_of, weight
from fusewright.kernels.fragments import matrix_atoms, multiply, split_terms
from fusewright.kernels.interface import Schedule, Site
from fusewright.kernels.sweep import power_above
from fusewright.lang import maths
from fusewright.lang.atoms import Atom, Layout
from fusewright.lang.values import Value, iota, join, select, splat

Offset: TypeAlias = tuple[int, int]
Block: TypeAlias = dict[Offset, Value]  # A thread's elements, by their offset from its first.

_ROWS, _COLUMNS = 0, 1


@dataclass(frozen=True)
class Axis:
    """Where the positions of successive fragments lie along one axis."""

    steps: dict[int, int]  # What each bit of a position within a fragment adds.
    starts: list[int]

    @staticmethod
    def plain(size: int, count: int) -> Axis:
        steps = {1 << bit: 1 << bit for bit in range(size.bit_length() - 1)}
        return Axis(steps, [tile * size for tile in range(count)])

    @staticmethod
    def in_runs(layout: Layout, size: int, count: int, run: int) -> Axis:
        """Number a layout's columns so that each thread has runs of up to `run` adjacent ones."""
        own = [columns for _, columns in layout.element_bits if columns]
        lanes = [columns for _, columns in layout.lane_bits if columns]
        held = 1 << len(own)
        together = math.gcd(count, max(run // held, 1))
        steps = {step: 1 << bit for bit, step in enumerate(own)}
        steps |= {step: together * held << bit for bit, step in enumerate(lanes)}
        starts = [i // together * together * size + i % together * held for i in range(count)]
        return Axis(steps, starts)


class Tiles:
    """A grid of fragments of one layout."""

    def __init__(self, layout: Layout, rows: Axis, columns: Axis, lane: Value) -> None:
        def moved(bits: Sequence[Offset]) -> tuple[Offset, ...]:
            return tuple((rows.steps.get(r, 0), columns.steps.get(c, 0)) for r, c in bits)

        placed = Layout(moved(layout.lane_bits), moved(layout.element_bits))
        self.origin = placed.at(lane, 0)
        within = [placed.at(0, element) for element in range(layout.elements)]
        self.offsets = [
            [[(row + r, column + c) for r, c in within] for column in columns.starts]
            for row in rows.starts
        ]

    def fragments(self, block: Block) -> list[list[Value]]:
        return [[join([block[at] for at in tile]) for tile in row] for row in self.offsets]

    def block(self, fragments: Sequence[Sequence[Value]]) -> Block:
        return {
            at: splat(fragment, len(tile))[element]
            for tiles, row in zip(self.offsets, fragments, strict=True)
            for tile, fragment in zip(tiles, row, strict=True)
            for element, at in enumerate(tile)
        }

    def runs(self, along: int, widest: int) -> Iterator[tuple[list[Offset], Value, Value]]:
        """Adjacent elements along an axis: their offsets, and their (line, positions)."""
        every = {at for row in self.offsets for tile in row for at in tile}
        step = (0, 1) if along == _COLUMNS else (1, 0)
        width = 1
        while (
            width < widest
            and (step[0] * width, step[1] * width) in every
            and all(
                (r + step[0] * width, c + step[1] * width) in every
                for r, c in every
                if (r, c)[along] % (2 * width) == 0
            )
        ):
            width *= 2
        for r, c in sorted(at for at in every if at[along] % width == 0):
            first = self.origin[0] + r, self.origin[1] + c
            offsets = [(r + step[0] * i, c + step[1] * i) for i in range(width)]
            yield offsets, first[1 - along], first[along] + iota(width)

    def load(
        self, read: Callable[[Value, Value], Value], along: int, widest: int
    ) -> list[list[Value]]:
        block: Block = {}
        for offsets, line, positions in self.runs(along, widest):
            loaded = splat(read(line, positions), len(offsets))
            block |= {at: loaded[i] for i, at in enumerate(offsets)}
        return self.fragments(block)


@dataclass(frozen=True)
class Tiling:
    atom: Atom
    tall: int  # Fragments of queries in a subgroup.
    stacked: int  # Subgroups with queries of their own.
    splits: int  # Subgroups that share queries, and divide the keys.
    block: int  # Keys that a subgroup takes at once.

    @property
    def rows(self) -> int:
        return self.atom.m * self.tall * self.stacked

    @property
    def name(self) -> str:
        return (
            f"attention {self.atom.name} {self.tall}x{self.stacked} keys {self.splits}x{self.block}"
        )


@dataclass
class _Softmax:
    """By a row's offset: the largest score so far, and this thread's share of the total weight."""

    largest: dict[int, Value]
    totals: dict[int, Value]
    mixed: list[list[Value]]


class _Kernel:
    def __init__(self, problem: Problem, tiling: Tiling, site: Site) -> None:
        self.problem, self.tiling, atom = problem, tiling, tiling.atom
        self.head = Head(site, problem, atom.lanes * tiling.stacked * tiling.splits, tiling.rows)
        self.k = self.head.k
        lane, subgroup = self.k.thread_id() % atom.lanes, self.k.thread_id() // atom.lanes
        self.split, self.top = (
            subgroup % tiling.splits,
            subgroup // tiling.splits * atom.m * tiling.tall,
        )
        run = problem.target.vector_bytes // atom.operand.itemsize
        queries = Axis.plain(atom.m, tiling.tall)
        depth = Axis.in_runs(atom.a, atom.k, -(-problem.depth // atom.k), run)
        keys_out = Axis.in_runs(atom.c, atom.n, tiling.block // atom.n, 8)
        keys_in = Axis.in_runs(atom.a, atom.k, tiling.block // atom.k, 8)
        columns = Axis.in_runs(atom.b, atom.n, -(-problem.columns // atom.n), run)
        self.q, self.keys = (
            Tiles(atom.a, queries, depth, lane),
            Tiles(atom.b, depth, keys_out, lane),
        )
        self.scores = Tiles(atom.c, queries, keys_out, lane)
        self.weights = Tiles(atom.a, queries, keys_in, lane)
        self.v = Tiles(atom.b, keys_in, columns, lane)
        self.out = Tiles(atom.c, queries, columns, lane)
        self.row_offsets = sorted({row for tiles in self.out.offsets for row, _ in tiles[0]})
        self.across = [1 << bit for bit, (_, step) in enumerate(atom.c.lane_bits) if step]

    def build(self) -> None:
        k, problem, tiling = self.k, self.problem, self.tiling
        q = self.q.load(
            lambda row, depth: self.head.query(self.top + row, depth),
            _COLUMNS,
            _widest(problem.depth),
        )
        rounds = ceil_div(problem.keys, tiling.block * tiling.splits)
        if not isinstance(rounds, Symbolic) and rounds == 1:
            state = self._step(q, self.split * tiling.block, None)
        else:
            largest = {row: k.variable(LOWEST) for row in self.row_offsets}
            totals = {row: k.variable(0.0) for row in self.row_offsets}
            mixed = [[k.variable(splat(0.0, len(t))) for t in row] for row in self.out.offsets]

            def current() -> _Softmax:
                by_row = ({row: v.value for row, v in d.items()} for d in (largest, totals))
                return _Softmax(next(by_row), next(by_row), [[v.value for v in r] for r in mixed])

            with k.loop(rounds, unroll=1) as i:
                new = self._step(q, (i * tiling.splits + self.split) * tiling.block, current())
                for row in self.row_offsets:
                    largest[row].value, totals[row].value = new.largest[row], new.totals[row]
                for variables, values in zip(mixed, new.mixed, strict=True):
                    for variable, value in zip(variables, values, strict=True):
                        variable.value = value
            state = current()
        state.totals = {row: self._across_row(sum_of, x) for row, x in state.totals.items()}
        (self._store if tiling.splits == 1 else self._merge_and_store)(state)

    def _step(self, q: list[list[Value]], start: Value, old: _Softmax | None) -> _Softmax:
        head, problem = self.head, self.problem
        keys = self.keys.load(
            lambda key, at: head.key(start + key, at), _ROWS, _widest(problem.depth)
        )
        values = self.v.load(
            lambda key, at: head.value(start + key, at), _COLUMNS, _widest(problem.columns)
        )
        dots = self.scores.block(self._product(q, keys, None))
        scores: Block = {}
        for offsets, row, key in self.scores.runs(_COLUMNS, _widest(known_factor(problem.keys))):
            run = head.score(join([dots[at] for at in offsets]), self.top + row, start + key)
            run = select(start + key < problem.keys, run, -math.inf)
            scores |= {at: run[i] for i, at in enumerate(offsets)}
        weights: Block = {}
        largest, totals = {}, {}
        for row in self.row_offsets:
            own = {at: score for at, score in scores.items() if at[0] == row}
            peak = maths.maximum(largest_of([*own.values()]), old.largest[row] if old else LOWEST)
            largest[row] = self._across_row(largest_of, peak)
            weights |= {at: weight(score, largest[row]) for at, score in own.items()}
            totals[row] = sum_of([weights[at] for at in own])
        mixed = None
        if old is not None:
            decay = {row: weight(old.largest[row], largest[row]) for row in largest}
            totals = {row: maths.fma(old.totals[row], decay[row], totals[row]) for row in largest}
            faded = {at: x * decay[at[0]] for at, x in self.out.block(old.mixed).items()}
            mixed = self.out.fragments(faded)
        return _Softmax(
            largest, totals, self._product(self.weights.fragments(weights), values, mixed)
        )

    def _product(
        self, a: list[list[Value]], b: list[list[Value]], c: list[list[Value]] | None
    ) -> list[list[Value]]:
        atom = self.tiling.atom
        totals = c or [[splat(0.0, atom.c.elements) for _ in b[0]] for _ in a]
        for step, i, j in product(range(len(b)), range(len(a)), range(len(b[0]))):
            left, right = split_terms(atom, a[i][step]), split_terms(atom, b[step][j])
            totals[i][j] = multiply(self.k, atom, left, right, totals[i][j])
        return totals

    def _across_row(self, fold: Callable[[Sequence[Value]], Value], x: Value) -> Value:
        for distance in self.across:
            x = fold([x, self.k.shuffle(x, distance)])
        return x

    def _store(self, state: _Softmax) -> None:
        mixed = self.out.block(state.mixed)
        with self.k.batched_stores():
            for offsets, row, column in self.out.runs(_COLUMNS, _widest(self.problem.columns)):
                run = join([mixed[at] for at in offsets])
                result = self.head.normalized(run, state.totals[offsets[0][0]])
                self.head.store(self.top + row, column, result)

    def _merge_and_store(self, state: _Softmax) -> None:
        """Each subgroup has seen some of the keys. They meet in shared memory."""
        k, tiling, columns = self.k, self.tiling, self.problem.columns
        pitch = _pitch(self.problem, tiling.atom)
        board = k.shared("partial", F32, tiling.splits * tiling.rows * pitch)

        def place(split: Value | int, row: Value) -> Value:
            return (row + split * tiling.rows) * pitch

        mixed = self.out.block(state.mixed)
        for offsets, row, column in self.out.runs(_COLUMNS, 4):
            board.store(
                place(self.split, self.top + row) + column, join([mixed[at] for at in offsets])
            )
        for offset in self.row_offsets:
            at = place(self.split, self.top + self.out.origin[0] + offset) + pitch - 4 + iota(2)
            board.store(
                at, join([state.largest[offset], state.totals[offset]]), self.out.origin[1] == 0
            )
        k.barrier()
        width = min(_widest(columns), power_above(tiling.rows * columns // k.size))
        cells = tiling.rows * columns // width
        for first in range(0, cells, k.size):
            cell = first + k.thread_id()
            row, column = (
                cell // (columns // width),
                cell % (columns // width) * width + iota(width),
            )
            starts = [
                place(split, maths.minimum(row, tiling.rows - 1)) for split in range(tiling.splits)
            ]
            pairs = [board.load(start + pitch - 4 + iota(2)) for start in starts]
            largest = largest_of([pair[0] for pair in pairs])
            factors = [weight(pair[0], largest) for pair in pairs]
            total = sum_of([pair[1] * factor for pair, factor in zip(pairs, factors, strict=True)])
            result = splat(0.0, width)
            for start, factor in zip(starts, factors, strict=True):
                result = maths.fma(board.load(start + column), factor, result)
            self.head.store(row, column, self.head.normalized(result, total), cell < cells)


def _widest(extent: int) -> int:
    return math.gcd(extent, 8)


def _pitch(problem: Problem, atom: Atom) -> int:
    """A row of partial results. The four extra words hold its softmax, and stagger the banks."""
    return -(-problem.columns // atom.n) * atom.n + 4


def _microseconds(problem: Problem, tiling: Tiling) -> float:
    rates, atom = problem.target.rates, tiling.atom
    groups = max(hint(problem.heads * ceil_div(problem.queries, tiling.rows)), 1)
    rounds = hint(ceil_div(problem.keys, tiling.block * tiling.splits))
    wide, is_half = problem.depth + problem.columns, atom.operand.itemsize == 2
    # Instructions that a subgroup issues, by what they grow with.
    products = tiling.tall * tiling.block * wide / (atom.n * atom.k) * (2 if is_half else 9)
    softmax = tiling.tall * (tiling.block * atom.m / atom.lanes * 9 + 40 + problem.columns / 2)
    loads = tiling.block * wide / atom.lanes * (1.2 if is_half else 3.5)
    ends = tiling.tall * wide * (2.5 if tiling.splits > 1 else 1) + 60
    issued = rounds * (products + softmax + loads) + ends
    busiest = -(-groups // rates.units) * tiling.stacked * tiling.splits
    latency = 0.2 * max(rounds, 1) + 0.001 * issued
    resident = 4 * min(512 // (1.25 * _registers(problem, tiling)), 12)
    throughput = busiest * issued * 0.00014
    traffic = groups * hint(problem.keys) * wide * atom.operand.itemsize / (4 * rates.bytes_per_us)
    slower, faster = sorted((latency * -(-busiest // resident), throughput), reverse=True)
    return rates.dispatch_us + 0.5 + slower + 0.7 * faster + traffic


def _registers(problem: Problem, tiling: Tiling) -> float:
    atom = tiling.atom
    rows, word = tiling.tall * atom.m, atom.operand.itemsize / 4
    operands = (rows * problem.depth + tiling.block * (problem.depth + problem.columns)) * word
    return 32 + (operands + rows * (tiling.block + problem.columns)) / atom.lanes


def matrix_schedules(problem: Problem) -> Iterator[Schedule]:
    target = problem.target
    atoms = matrix_atoms(target, F32, F32, F32, problem.context.precision == "fp16")
    shapes = [
        (1, 1, 1),
        (1, 1, 2),
        (1, 1, 4),
        (1, 1, 8),
        (1, 2, 4),
        (1, 2, 1),
        (1, 4, 1),
        (2, 4, 1),
    ]
    for atom, (tall, stacked, splits), block in product(atoms, shapes, (16, 32, 64)):
        tiling = Tiling(atom, tall, stacked, splits, block)
        shared = 4 * splits * tiling.rows * _pitch(problem, atom) if splits > 1 else 0
        fits = (
            shared <= target.max_shared_bytes
            and atom.lanes * stacked * splits <= target.max_threads
        )
        if fits and _registers(problem, tiling) <= 250:
            yield Schedule(
                tiling.name, _microseconds(problem, tiling), partial(_build, problem, tiling)
            )


def _build(problem: Problem, tiling: Tiling, site: Site) -> None:
    _Kernel(problem, tiling, site).build()
