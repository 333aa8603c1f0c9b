"""`k`, the first argument of a user's kernel, which records what the device is to do."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import prod
from typing import Any, Literal

import numpy as np

from fusewright.core.dtypes import F32, I32, register_dtype
from fusewright.core.errors import KernelError
from fusewright.kernels.custom import INTERPRETER, ArrayPort
from fusewright.lang import reductions, subgroups
from fusewright.lang.atoms import Atom
from fusewright.lang.indexing import unflatten
from fusewright.lang.ir import Statement
from fusewright.lang.uniformity import EVERYONE
from fusewright.lang.values import Operand, Value, as_value, assume, cast, const, join, node, splat
from fusewright.lang.writer import Variable, Writer
from fusewright.toolkit.accumulator import Accumulator, choose_atom
from fusewright.toolkit.tiles import Sampler, Tile
from fusewright.toolkit.views import View


def extents(shape: Any) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise KernelError(f"a shape is made of Python integers, not {shape!r}") from None
    if min(counts, default=0) < 0 or prod(counts) > (1 << 31) - 1024:
        raise KernelError(f"the shape {counts} is negative, or has over 2^31 elements")
    return counts


class Builder:
    def __init__(self, k: Writer) -> None:
        self._k, self._launched, self._loops = k, False, 0
        self.workgroup = k.workgroup
        self.size = k.size  # Threads in a workgroup.

    # Threads.

    def workgroups(self, *counts: int) -> Any:
        """Launch a grid of workgroups, and return this one's place: a value for each count."""
        if self._launched or self._k.is_nested:
            raise KernelError(
                "a kernel calls `k.threads` or `k.workgroups` once, outside any block"
            )
        self._launched, shape = True, extents(counts)
        place = unflatten(self._k.workgroups(prod(shape)), [max(n, 1) for n in shape])
        return place[0] if len(place) == 1 else place

    @contextmanager
    def threads(self, shape: Any, step: Any = None) -> Iterator[tuple[Value, ...]]:
        """Launch a thread for each element of a shape, or each `step`, and give its coordinates."""
        sizes = extents(shape)
        steps = (1,) * len(sizes) if step is None else extents(step)
        if len(steps) != len(sizes) or 0 in steps:
            raise KernelError(f"the step {steps} needs a positive number for each axis of {sizes}")
        counts = [-(-size // stride) for size, stride in zip(sizes, steps, strict=True)]
        number = self.workgroups(-(-prod(counts) // self.size)) * self.size + self.thread_index
        if prod(counts) % self.size:
            with self.when(number >= prod(counts)):
                self.return_()
        place = unflatten(assume(number, 0, max(prod(counts) - 1, 0)), [max(n, 1) for n in counts])
        yield tuple(index * stride for index, stride in zip(place, steps, strict=True))

    def thread_id(self, axis: int = 0) -> Value:
        """The thread's place in its workgroup. Axis 0 varies fastest."""
        if axis not in (0, 1, 2):
            raise KernelError(f"a workgroup has the axes 0, 1 and 2, not {axis}")
        return self._k.thread_id(axis)

    @property
    def thread_index(self) -> Value:
        return reductions.linear_thread(self._k)

    # Control flow.

    @contextmanager
    def loop(self, start: Operand, stop: Operand | None = None, step: int = 1) -> Iterator[Value]:
        """Count on the device, as `range` does."""
        first, end = map(as_value, (0, start) if stop is None else (start, stop))
        if (
            not isinstance(step, int)
            or step < 1
            or any(x.dtype.kind not in "iu" or x.width > 1 for x in (first, end))
        ):
            raise KernelError("a loop takes integer bounds and a positive Python step")
        count = (end - first + step - 1) // step
        if count.op == "const" and count.data == 1:  # The writer would drop what `break_` needs.
            count = node("assume", I32, 1, (count,), (0, 1), (0, 1))
        with self._k.loop(count) as counter, self._in_loop():
            yield first + counter * step

    @contextmanager
    def forever(self) -> Iterator[None]:
        with self._k.forever(), self._in_loop():
            yield

    @contextmanager
    def _in_loop(self) -> Iterator[None]:
        self._loops += 1
        yield
        self._loops -= 1

    def when(self, condition: Operand) -> AbstractContextManager[None]:
        if as_value(condition).width > 1:
            raise KernelError("`k.when` takes one condition: use `maths.where` for a vector")
        return self._k.when(condition)

    def otherwise(self) -> AbstractContextManager[None]:
        return self._k.otherwise()

    def break_(self) -> None:
        self._jump("break")

    def continue_(self) -> None:
        self._jump("continue")

    def return_(self) -> None:
        self._jump("return")

    def _jump(self, kind: Literal["break", "continue", "return"]) -> None:
        if kind != "return" and not self._loops:
            raise KernelError(f"`k.{kind}_()` is not inside `k.loop` or `k.forever`")
        self._k.jump(kind)
        self._k.block.contents.clear()

    # Storage.

    def variable(self, initial: Operand) -> Variable:
        """A register that can change: read and assign its `value`."""
        return self._k.variable(initial)

    def shared(self, shape: Any, dtype: Any = F32, name: str = "shared") -> View:
        """An array for the whole workgroup. It starts undefined."""
        return self._array(name, extents(shape), dtype, "shared")

    def local(self, shape: Any, dtype: Any = F32, name: str = "local") -> View:
        """An array for each thread. It starts undefined."""
        return self._array(name, extents(shape), dtype, "local")

    def _array(self, name: str, shape: tuple[int, ...], given: Any, space: Any) -> View:
        dtype, limit = np.dtype(given), (256 if space == "shared" else 16) << 10
        if (
            not 0 < prod(shape) * dtype.itemsize <= limit
            or dtype.kind not in "biuf"
            or dtype.itemsize > 4
        ):
            raise KernelError(
                f"a {space} array holds up to {limit} bytes of 32-bit or narrower numbers"
            )
        array = self._k.buffer(name, dtype, prod(shape), space)
        return View(self._k, name, ArrayPort(shape, dtype, array), writable=True)

    def tile(self, height: int, width: int, dtype: Any = F32, fill: Operand = 0) -> Tile:
        row = splat(cast(fill, register_dtype(np.dtype(dtype))), width)
        return Tile([self._k.variable(row) for _ in range(height)], width, np.dtype(dtype))

    def constant_tile(self, numbers: Any, dtype: Any = F32) -> Tile:
        """From a nested list. It prints as literals."""
        array = np.atleast_2d(np.asarray(numbers, dtype))
        rows = [
            join([const(x, register_dtype(array.dtype)) for x in row]) for row in array.tolist()
        ]
        return Tile(rows, array.shape[1], array.dtype)

    def sampler(self, view: View, x: str = "none", y: str = "none", flat: bool = False) -> Sampler:
        return Sampler(view, x, y, flat)

    # Cooperation. Every thread of the workgroup must reach these.

    def barrier(self) -> None:
        """Wait for the workgroup, and see what it has written to shared memory."""
        self._k.barrier()

    def reduce(self, x: Operand, kind: str = "sum") -> Value:
        """The sum, prod, max or min over the workgroup, whose size must be a power of two."""
        return self._reduce(x, kind, self.size)

    @property
    def subgroup_size(self) -> int:
        return subgroups.subgroup_size(self._k)

    @property
    def lane(self) -> Value:
        """The thread's place in its subgroup."""
        return subgroups.subgroup_lane(self._k)

    def shuffle(self, x: Operand, lane: Operand) -> Value:
        """`x` as another lane of the subgroup has it. A constant lane makes it a broadcast."""
        return subgroups.read_lane(self._k, as_value(x), lane)

    def subgroup_reduce(self, x: Operand, kind: str = "sum") -> Value:
        return self._reduce(x, kind, self.subgroup_size)

    def _reduce(self, x: Operand, kind: str, threads: int) -> Value:
        if kind not in reductions.COMBINE or threads & threads - 1:
            raise KernelError(
                f"a reduction is one of {', '.join(reductions.COMBINE)}, over 2^n threads"
            )
        self._k.emit(Statement("pin", data=EVERYONE))
        return reductions.team_reduce(self._k, as_value(x), reductions.COMBINE[kind], threads)

    def accumulator(self, rows: int, columns: int, operand: Any = F32) -> Accumulator:
        return Accumulator(self._k, rows, columns, np.dtype(operand))

    def atom(self, operand: Any = F32) -> Atom:
        """The device's smallest matrix product, with the layouts of its fragments."""
        return choose_atom(self._k, np.dtype(operand))

    def mma(self, atom: Atom, a: Value, b: Value, c: Value) -> Value:
        """`c + a @ b` on fragments. An atom with fewer than 23 `mantissa_bits` ignores the rest."""
        return self._k.mma(atom, a, b, c)

    def print(self, label: str, *values: Operand) -> None:
        """On the `numpy` device, print a line for each thread that gets here."""
        if self._k.target is INTERPRETER:
            self._k.emit(Statement("print", (), tuple(map(as_value, values)), data=label))
