"""A matrix product that a whole workgroup computes, on the device's matrix atom if it has one."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.core.dtypes import F16, F32, I8, I32, DType
from fusewright.core.errors import KernelError
from fusewright.kernels.fragments import matrix_atoms, multiply, split_terms
from fusewright.lang.atoms import Atom, Layout, thread_atom
from fusewright.lang.ir import Statement
from fusewright.lang.reductions import linear_thread
from fusewright.lang.uniformity import EVERYONE
from fusewright.lang.values import Value, const, join, splat
from fusewright.lang.writer import Writer
from fusewright.toolkit.views import View


def choose_atom(k: Writer, operand: DType) -> Atom:
    if operand not in (F32, F16, I8):
        raise KernelError(f"matrix products take float32, float16 or int8, not {operand}")
    result = I32 if operand == I8 else F32
    atoms = matrix_atoms(k.target, operand, operand, result, half=operand == F16)
    usable = [atom for atom in atoms if k.size % atom.lanes == 0]
    return usable[0] if usable else thread_atom(I8 if operand == I8 else F32, result, 1)


class Accumulator:
    """A sum of products, whose atom-sized blocks are dealt out to the subgroups."""

    def __init__(self, k: Writer, rows: int, columns: int, operand: DType) -> None:
        self._k, self.shape, self.operand = k, (rows, columns), operand
        self.atom = atom = choose_atom(k, operand)
        across, teams = -(-columns // atom.n), k.size // atom.lanes
        count = -(-rows // atom.m) * across
        if min(rows, columns) < 1 or count * atom.c.elements > 1024 * teams:
            raise KernelError(f"a workgroup of {k.size} cannot hold {rows} x {columns} sums")
        team, self._lane = linear_thread(k) // atom.lanes, linear_thread(k) % atom.lanes
        blocks = [first + team for first in range(0, count, teams)]
        self._corners = [(block // across * atom.m, block % across * atom.n) for block in blocks]
        self._sums = [
            k.variable(splat(const(0, atom.accumulator), atom.c.elements)) for _ in blocks
        ]

    def add_product(self, a: View, b: View) -> None:
        """Add `a @ b`, usually two shared arrays. Every thread of the workgroup must take part."""
        k, atom = self._k, self.atom
        if a.ndim != 2 or b.shape != (a.shape[1], self.shape[1]) or a.shape[0] != self.shape[0]:
            raise KernelError(f"{a} times {b} is not {self.shape[0]} x {self.shape[1]}")
        if a.dtype != self.operand or b.dtype != self.operand:
            raise KernelError(f"this accumulator takes {self.operand}, not {a} and {b}")
        k.emit(Statement("pin", data=EVERYONE))
        with k.loop(-(-a.shape[1] // atom.k)) as step:
            lefts: dict[Value, tuple[Value, ...]] = {}
            rights: dict[Value, tuple[Value, ...]] = {}
            for (top, left), total in zip(self._corners, self._sums, strict=True):
                if top not in lefts:
                    lefts[top] = self._fragment(a, atom.a, top, step * atom.k)
                if left not in rights:
                    rights[left] = self._fragment(b, atom.b, step * atom.k, left)
                total.value = multiply(k, atom, lefts[top], rights[left], total.value)

    def _fragment(self, view: View, layout: Layout, top: Value, left: Value) -> tuple[Value, ...]:
        places = [layout.at(self._lane, element) for element in range(layout.elements)]
        lanes = join([view.load((top + row, left + column), fill=0) for row, column in places])
        return split_terms(self.atom, lanes, is_exact=view.dtype == F16)

    def owned(self) -> Iterator[tuple[Value, Value, Value]]:
        """The row, column and sum of each element that this thread holds: use it in a `for`."""
        layout, (rows, columns) = self.atom.c, self.shape
        for (top, left), total in zip(self._corners, self._sums, strict=True):
            sums = total.value
            for element in range(layout.elements):
                row, column = layout.at(self._lane, element)
                with self._k.when((top + row < rows) & (left + column < columns)):
                    yield top + row, left + column, sums[element]
