"""Matrix atoms: the hardware's smallest matrix product, described by data.

The `lanes` threads of a subgroup together compute `c += a @ b`, for `a` of m x k and `b` of k x n.
A `Layout` says which element each thread holds in each lane of its fragment. Since coordinates are
known, epilogues run on the fragments in registers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fusewright.core.dtypes import F16, F32, I8, I32, DType

Steps = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Layout:
    """Each set bit of the thread's lane, and of the element's position, adds (rows, columns)."""

    lane_bits: Steps
    element_bits: Steps

    @property
    def elements(self) -> int:
        return 1 << len(self.element_bits)

    def at(self, lane: Any, element: Any) -> tuple[Any, Any]:
        """(row, column). The arguments may be ints, NumPy arrays or kernel values."""
        row = column = 0
        for number, steps in ((lane, self.lane_bits), (element, self.element_bits)):
            first = 0
            for bit, (rows, columns) in enumerate(steps, 1):
                # Bits whose steps double form one field, which keeps kernels' indices simple.
                if steps[bit : bit + 1] != ((2 * rows, 2 * columns),):
                    field = number // (1 << first) % (1 << bit - first)
                    row, column = row + field * steps[first][0], column + field * steps[first][1]
                    first = bit
        return row, column


@dataclass(frozen=True)
class Atom:
    name: str
    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType
    a: Layout
    b: Layout
    c: Layout
    mantissa_bits: int = 23  # Of float32 operands; the hardware ignores the rest.
    mirror: Atom | None = None  # The hardware's atom, if this one is its transpose.

    @property
    def lanes(self) -> int:
        return 1 << len(self.c.lane_bits)


def transposed(atom: Atom) -> Atom:
    """The same instruction with its operands exchanged, since `(a @ b).T` is `b.T @ a.T`."""

    def flipped(layout: Layout) -> Layout:
        lanes, elements = (
            tuple((columns, rows) for rows, columns in bits)
            for bits in (layout.lane_bits, layout.element_bits)
        )
        return Layout(lanes, elements)

    return replace(
        atom, name=f"{atom.name}.T", m=atom.n, n=atom.m,
        a=flipped(atom.b), b=flipped(atom.a), c=flipped(atom.c), mirror=atom,
    )  # fmt: skip


def _rows(*steps: int) -> Steps:
    return tuple((step, 0) for step in steps)


def _columns(*steps: int) -> Steps:
    return tuple((0, step) for step in steps)


def _mma_sync(name: str, operand: DType, accumulator: DType, mantissa_bits: int = 23) -> Atom:
    """PTX's m16n8 family, whose members differ only in how many elements fill a word."""
    word = 4 // operand.itemsize
    within = [1 << bit for bit in range(word.bit_length() - 1)]
    return Atom(
        name, 16, 8, 8 * word, operand, accumulator,
        a=Layout(
            _columns(word, 2 * word) + _rows(1, 2, 4),
            _columns(*within) + _rows(8) + _columns(4 * word),
        ),
        b=Layout(_rows(word, 2 * word) + _columns(1, 2, 4), _rows(*within, 4 * word)),
        c=Layout(_columns(2, 4) + _rows(1, 2, 4), _columns(1) + _rows(8)),
        mantissa_bits=mantissa_bits,
    )  # fmt: skip


_SIMDGROUP = Layout(_columns(2) + _rows(1, 2) + _columns(4) + _rows(4), _columns(1))

ATOMS = {
    atom.name: atom
    for atom in (
        _mma_sync("m16n8k16_f16", F16, F32),
        _mma_sync("m16n8k8_tf32", F32, F32, mantissa_bits=10),
        _mma_sync("m16n8k32_s8", I8, I32),
        Atom("simdgroup_f32", 8, 8, 8, F32, F32, _SIMDGROUP, _SIMDGROUP, _SIMDGROUP),
    )
}


def thread_atom(operand: DType, accumulator: DType, columns: int) -> Atom:
    """One thread's vector multiply-add. With int8 operands it is four bytes deep, as `dot4`."""
    across = _columns(*(1 << bit for bit in range(columns.bit_length() - 1)))
    depth = (1, 2) if operand == I8 else ()
    return Atom(
        "thread", 1, columns, 1 << len(depth), operand, accumulator,
        a=Layout((), _columns(*depth)), b=Layout((), _rows(*depth) + across), c=Layout((), across),
    )  # fmt: skip
