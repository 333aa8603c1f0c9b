"""The arrays that a user's kernel sees. A device drops a bad access; the interpreter reports it."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.core.dtypes import BOOL, I32, HostArray, register_dtype
from fusewright.core.errors import KernelError
from fusewright.kernels.custom import INTERPRETER, Port
from fusewright.lang.indexing import flatten, inside
from fusewright.lang.interpreter import Machine, executes
from fusewright.lang.ir import Statement
from fusewright.lang.values import (
    FALSE,
    TRUE,
    Operand,
    Value,
    as_value,
    assume,
    cast,
    common_width,
    splat,
)
from fusewright.lang.writer import Writer


class View:
    """Index it with one integer for each axis. A vector of indices accesses several elements."""

    def __init__(self, k: Writer, name: str, port: Port, writable: bool) -> None:
        self._k, self._port, self._writable = k, port, writable
        self.name, self.shape, self.dtype = name, port.shape, port.dtype
        self.ndim = len(port.shape)

    def __repr__(self) -> str:
        return f"View({self.name}: {self.dtype}{list(self.shape)})"

    def inside(self, at: Any) -> Value:
        return inside(self._coordinates(at), self.shape)

    def load(self, at: Any, mask: Operand = True, fill: Operand | None = None) -> Value:
        """With a `fill`, coordinates may be out of range, and give that value."""
        coords, valid = self._checked(at, mask, fill is None)
        filler = cast(0 if fill is None else fill, register_dtype(self.dtype))
        value = filler if valid is FALSE else self._port.load(coords, valid, filler)
        return splat(value, common_width([*coords, valid]))

    def store(self, at: Any, value: Operand, mask: Operand = True) -> None:
        self._check_writable()
        coords, valid = self._checked(at, mask, True)
        lanes, places = as_value(value).width, common_width(coords)
        if lanes not in (1, places):
            raise KernelError(f"{lanes} lanes cannot be stored at {places} places of '{self.name}'")
        if valid is not FALSE:
            self._port.store(coords, cast(value, register_dtype(self.dtype)), valid)

    def atomic(
        self,
        kind: str,
        at: Any,
        value: Operand,
        mask: Operand = True,
        expected: Operand | None = None,
    ) -> Value:
        """Update one 32-bit integer, and return its old value.

        `kind` is add, min, max, and, or, xor, exchange, or compare_exchange with `expected`.
        """
        self._check_writable()
        kinds = ("add", "min", "max", "and", "or", "xor", "exchange", "compare_exchange")
        if kind not in kinds or (expected is None) == (kind == "compare_exchange"):
            raise KernelError(
                f"an atomic is one of {', '.join(kinds)}; only the last takes `expected`"
            )
        coords, valid = self._checked(at, mask, True)
        array = self._port.array
        if (
            array is None
            or array.memory.space == "local"
            or common_width([*coords, as_value(value)]) > 1
        ):
            raise KernelError("an atomic needs one integer of an output or of shared memory")
        extra = () if expected is None else (expected,)
        return array.atomic(kind, flatten(coords, self.shape), value, valid, *extra)

    def __getitem__(self, at: Any) -> Value:
        return self.load(at)

    def __setitem__(self, at: Any, value: Operand) -> None:
        self.store(at, value)

    def __iter__(self) -> Any:
        raise KernelError(f"'{self.name}' cannot be iterated over: index it inside `k.loop`")

    def _check_writable(self) -> None:
        if not self._writable:
            raise KernelError(f"'{self.name}' is an input, and is read-only")

    def _coordinates(self, at: Any) -> list[Value]:
        coords = list(map(as_value, at if isinstance(at, tuple | list) else [at]))
        if len(coords) != self.ndim or any(c.dtype.kind not in "iu" for c in coords):
            raise KernelError(
                f"'{self.name}' has shape {self.shape}, so it takes {self.ndim} integers"
            )
        return [cast(c, I32) for c in coords]

    def _checked(self, at: Any, mask: Operand, strict: bool) -> tuple[list[Value], Value]:
        coords, wanted = self._coordinates(at), cast(mask, BOOL)
        fits = inside(coords, self.shape)
        if strict and fits is not TRUE and self._k.target is INTERPRETER:
            self._k.emit(Statement("check", (), (wanted & ~fits, *coords), data=self))
        known = [
            c if c.is_index or c.width > 1 else assume(c, 0, max(extent - 1, 0))
            for c, extent in zip(coords, self.shape, strict=True)
        ]
        return known, wanted & fits


@executes("check")
def _check(machine: Machine, statement: Statement, active: HostArray) -> None:
    wrong, *coords = map(machine.value, statement.operands)
    if (wrong & active).any():
        wrong, *coords = np.broadcast_arrays(wrong & active, *coords)
        index, view = tuple(int(c[wrong][0]) for c in coords), statement.data
        machine.fail(
            f"is out of range at index {index} of '{view.name}', of shape {view.shape}", wrong
        )
