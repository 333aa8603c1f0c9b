"""Fragments: a matrix atom's operands, renumbered so that each thread's elements lie side by side.

A product does not care in which order it sums over k, nor in which order its columns come, as long
as both operands and the result agree. So a thread takes `run` consecutive values of k, enough for
several atoms and one wide load, and ends up with consecutive columns, for one wide store. Nothing
passes through shared memory or shuffles on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusewright.core.dtypes import F16, F32, I8, I32, DType, HostArray
from fusewright.core.target import Target
from fusewright.lang.atoms import ATOMS, Atom, Layout, thread_atom
from fusewright.lang.values import Value, bitcast, cast, iota, join, select, splat, take_lanes
from fusewright.lang.writer import Writer


def matrix_atoms(target: Target, x: DType, weights: DType, result: DType, half: bool) -> list[Atom]:
    """The target's atoms that can compute this product. `half` allows rounding floats to halves."""
    if result == I32 and x == weights == I8:
        wanted = [I8]
    elif result == F32:
        wanted = [F16, F32] if half else [F32]
    else:
        return []
    atoms = [ATOMS[name] for name in target.atoms if name in ATOMS]
    return [atom for dtype in wanted for atom in atoms if atom.operand == dtype][:1]


def vector_atom(target: Target, x: DType, weights: DType, result: DType) -> Atom:
    """The one-thread atom, as wide as the target's vectors."""
    operand = I8 if result == I32 and x == weights == I8 else result
    return thread_atom(operand, result, max(target.vector_bytes // result.itemsize, 1))


def split_terms(atom: Atom, x: Value, is_exact: bool = False) -> tuple[Value, ...]:
    """Prepare one operand for `multiply`: itself and, if the atom drops low bits, two more terms.

    `is_exact` says that it has no such bits. The further terms are zero for a value that is not
    finite, so that infinity times a zero remainder makes no NaN.
    """
    x = cast(x, atom.operand)
    if atom.operand != F32 or atom.mantissa_bits == 23 or is_exact:
        return (x,)
    finite = select(abs(x) <= float(np.finfo(F32).max), x, 0.0)
    high = bitcast(bitcast(finite, I32) & -(1 << 23 - atom.mantissa_bits), F32)
    return x, finite, finite - high


def multiply(k: Writer, atom: Atom, a: Sequence[Value], b: Sequence[Value], c: Value) -> Value:
    """`c + a @ b` at full accuracy, from the `split_terms` of each operand."""
    if atom.mirror is not None:
        return multiply(k, atom.mirror, b, a, c)
    if len(a) > 1:
        c = k.mma(atom, a[2], b[min(len(b) - 1, 1)], c)
    if len(b) > 1:
        c = k.mma(atom, a[min(len(a) - 1, 1)], b[2], c)
    return k.mma(atom, a[0], b[0], c)


def _renumbering(layout: Layout, run: int) -> Callable[[int], int]:
    """New steps for a layout's column bits: element bits lowest, then lane bits, `run` apart."""
    elements = sorted(step for _, step in layout.element_bits if step)
    lanes = sorted(step for _, step in layout.lane_bits if step)
    steps = {old: 1 << bit for bit, old in enumerate(elements)}
    steps |= {old: run << bit for bit, old in enumerate(lanes)}
    return lambda step: steps.get(step, 0)


def _renumbered(
    layout: Layout, rows: Callable[[int], int], columns: Callable[[int], int]
) -> Layout:
    lanes, elements = (
        tuple((rows(down), columns(across)) for down, across in bits)
        for bits in (layout.lane_bits, layout.element_bits)
    )
    return Layout(lanes, elements)


def _columns_held(layout: Layout) -> int:
    return 1 << sum(step > 0 for _, step in layout.element_bits)


@dataclass(frozen=True)
class Fragments:
    """A subgroup's tile, `across` atoms wide, and the chunk of k that one load per row covers."""

    atom: Atom
    across: int
    run: int

    @cached_property
    def step(self) -> int:
        """Values of k that a thread gives to one atom."""
        return _columns_held(self.atom.a)

    @property
    def steps(self) -> int:
        return self.run // self.step

    @property
    def loads(self) -> int:
        """Loads of packed weights for one atom and one chunk. Each should fill a vector."""
        is_wide = self.atom.lanes == 1 or self.atom.b.elements * self.atom.operand.itemsize >= 16
        return self.steps if is_wide else 1

    @property
    def chunk(self) -> int:
        return self.steps * self.atom.k

    @property
    def columns(self) -> int:
        return self.across * self.atom.n

    @cached_property
    def bundle(self) -> int:
        """Atoms whose columns interleave."""
        return min(self.across & -self.across, 4) if self.atom.lanes > 1 else 1

    @property
    def width(self) -> int:
        """Consecutive columns that a thread ends up with."""
        return self.bundle * _columns_held(self.atom.c)

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        depth, column = _renumbering(self.atom.a, self.run), _renumbering(self.atom.c, self.width)
        return (
            _renumbered(self.atom.a, int, depth),
            _renumbered(self.atom.b, depth, column),
            _renumbered(self.atom.c, int, column),
        )

    def first_column(self, j: Any) -> Any:
        """The offset of atom `j` in the renumbered columns."""
        held = _columns_held(self.atom.c)
        return j // self.bundle * self.bundle * self.atom.n + j % self.bundle * held

    def left(self, lane: Value, load: Callable[[Value, Value], Value]) -> list[Value]:
        """One atom's rows of the left operand, for each step. `load(row, k)` reads the chunk."""
        layout = self.layouts[0]
        row, depth = layout.at(lane, 0)
        held = [layout.at(0, element) for element in range(layout.elements)]
        loaded = {
            down: splat(cast(load(row + down, depth + iota(self.run)), self.atom.operand), self.run)
            for down in dict.fromkeys(down for down, _ in held)
        }
        return [
            join([
                splat(take_lanes(loaded[down], step * self.step + first, count), count)
                for (down, first), (_, count) in _runs(held, along=(1,))
            ])
            for step in range(self.steps)
        ]  # fmt: skip

    def right(self, lane: Value, j: int, load: Callable[[Value, Value], Value]) -> list[Value]:
        """Atom `j`'s columns of the right operand, for each step. `load(k, column)` reads them."""
        layout = self.layouts[1]
        depth, column = layout.at(lane, 0)
        column = column + self.first_column(j)
        held = [layout.at(0, element) for element in range(layout.elements)]
        wanted = [(step * self.step + d, c) for step in range(self.steps) for d, c in held]
        loaded = [
            splat(load(depth + d + iota(deep), column + c + iota(wide)), deep * wide)
            for (d, c), (deep, wide) in _runs(wanted, along=(0, 1))
        ]
        return self.by_step(join([cast(part, self.atom.operand) for part in loaded]))

    def by_step(self, values: Value) -> list[Value]:
        size = self.atom.b.elements
        return [take_lanes(values, first, size) for first in range(0, values.width, size)]

    def results(self, lane: Value, sums: Sequence[Value]) -> Iterator[tuple[Value, Value, Value]]:
        """(row, columns, values) that this thread holds, of one row of atoms."""
        layout = self.layouts[2]
        row, column = layout.at(lane, 0)
        rows: dict[int, list[tuple[int, int]]] = {}
        for element in range(layout.elements):
            rows.setdefault(layout.at(0, element)[0], []).append((0, element))
        for down, elements in rows.items():
            for j in range(0, self.across, self.bundle):
                parts = [
                    splat(take_lanes(total, first, count), count)
                    for total in sums[j : j + self.bundle]
                    for (_, first), (_, count) in _runs(elements, along=(1,))
                ]
                yield row + down, column + self.first_column(j) + iota(self.width), join(parts)

    def packed(self, matrices: HostArray) -> HostArray:
        """[..., chunk * n, columns * m] as [..., m, n, loads, across, lanes, elements]."""
        layout, loads = self.layouts[1], self.loads
        load, j, lane, step, element = np.indices(
            (loads, self.across, self.atom.lanes, self.steps // loads, layout.elements), sparse=True
        )
        depth, column = layout.at(lane, element)
        depth, column = np.broadcast_arrays(
            depth + (load + step) * self.step + 0 * element,
            column + self.first_column(j) + 0 * lane,
        )
        *batch, rows, columns = matrices.shape
        tiles = matrices.reshape(*batch, rows // self.chunk, self.chunk, -1, self.columns)
        tiles = np.moveaxis(tiles, -2, -4).reshape(
            *batch, columns // self.columns, rows // self.chunk, -1
        )
        chosen: HostArray = np.take(tiles, (depth * self.columns + column).ravel(), -1)
        return chosen.reshape(*tiles.shape[:-1], loads, self.across, self.atom.lanes, -1)


def _runs(
    points: Sequence[tuple[int, int]], along: Sequence[int]
) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Cover the points, in order, with (first point, size) lines along one of these axes."""
    start = 0
    while start < len(points):
        row, column = points[start]
        sizes = [(1, 1)]
        for axis in along:
            count = 1
            while list(points[start + count : start + count + 1]) == [
                (row + count, column) if axis == 0 else (row, column + count)
            ]:
                count += 1
            sizes.append((count, 1) if axis == 0 else (1, count))
        size = max(sizes, key=sum)
        yield (row, column), size
        start += size[0] * size[1]
