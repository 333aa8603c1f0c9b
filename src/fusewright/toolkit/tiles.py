"""Tiles, which are typed blocks of registers, and samplers, which move them to and from arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.core.dtypes import BOOL, DType, register_dtype
from fusewright.core.errors import KernelError
from fusewright.lang import maths
from fusewright.lang.values import TRUE, Operand, Value, as_value, cast, iota, join, select, splat
from fusewright.lang.writer import Variable
from fusewright.toolkit.views import View

WIDTHS = (1, 2, 3, 4, 8, 16)


def _operator(function: Callable[..., Any], swap: bool = False) -> Callable[..., Tile]:
    def method(self: Tile, *others: Any) -> Tile:
        return self.map((lambda a, b: function(b, a)) if swap else function, *others)

    return method


def _in_place(function: Callable[..., Any]) -> Callable[..., Tile]:
    def method(self: Tile, other: Any) -> Tile:
        result = self.map(function, other)
        return self.assign(result) if self.is_mutable else result

    return method


class Tile:
    """One vector for each row. `k.tile` makes one that can change; operations give plain values.

    Operands must share a dtype, and an extent of 1 broadcasts.
    """

    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, rows: Sequence[Value | Variable], width: int, dtype: DType) -> None:
        if width not in WIDTHS or not rows:
            raise KernelError(f"a tile has at least one row, and a width among {WIDTHS}")
        self._rows, self.dtype = list(rows), dtype
        self.shape = self.height, self.width = len(rows), width
        self.is_mutable = isinstance(rows[0], Variable)

    def __repr__(self) -> str:
        return f"Tile({self.dtype}[{self.height}, {self.width}])"

    def __bool__(self) -> bool:
        raise KernelError("a tile has no truth value while tracing: use `where`")

    def __getitem__(self, at: int | tuple[int, int]) -> Value:
        """A row, as a vector, or one element."""
        y, x = self._checked(at)
        row = self._rows[y]
        whole = splat(row.value if isinstance(row, Variable) else row, self.width)
        return whole if x is None else whole[x]

    def __setitem__(self, at: int | tuple[int, int], value: Operand) -> None:
        y, x = self._checked(at)
        if not isinstance(row := self._rows[y], Variable):
            raise KernelError("only a tile that `k.tile` made can be assigned to")
        new = self._row_of(value, y, self.shape if x is None else (self.height, 1))
        if x is not None:
            new = join([new if lane == x else self[y, lane] for lane in range(self.width)])
        row.value = cast(new, self.dtype)

    def _checked(self, at: Any) -> tuple[int, int | None]:
        indices = at if isinstance(at, tuple) else (at,)
        valid = (
            isinstance(i, int) and 0 <= i < n for i, n in zip(indices, self.shape, strict=False)
        )
        if len(indices) not in (1, 2) or not all(valid):
            raise KernelError(f"{self} cannot be indexed by {at}: use Python integers in range")
        return indices[0], indices[1] if len(indices) == 2 else None

    def _row_of(self, operand: Any, y: int, shape: tuple[int, int]) -> Value:
        if isinstance(operand, Tile):
            have, fits = (
                operand.dtype,
                all(n in (1, m) for n, m in zip(operand.shape, shape, strict=True)),
            )
        elif isinstance(operand, Value):
            have, fits = operand.dtype, operand.width in (1, shape[1])
        else:
            have = self.dtype if self.dtype.kind == "f" else as_value(operand).dtype
            have, fits = self.dtype if have.kind != "f" else have, True
        if have not in (
            self.dtype,
            register_dtype(self.dtype) if not isinstance(operand, Tile) else self.dtype,
        ):
            raise KernelError(f"{self} and {have} differ in type: convert one with `astype`")
        if not fits:
            raise KernelError(f"{operand} does not broadcast to a tile of {shape}")
        return (
            operand[y % operand.height]
            if isinstance(operand, Tile)
            else cast(operand, register_dtype(self.dtype))
        )

    def map(self, function: Callable[..., Value], *others: Any) -> Tile:
        """Apply a function of values, such as `maths.exp`, row by row."""
        shapes = [self.shape, *(other.shape for other in others if isinstance(other, Tile))]
        shape = max(h for h, _ in shapes), max(w for _, w in shapes)
        rows = [
            function(*(self._row_of(x, y, shape) for x in (self, *others))) for y in range(shape[0])
        ]
        kept = rows[0].dtype == register_dtype(self.dtype)
        return Tile(rows, shape[1], self.dtype if kept else rows[0].dtype)

    def assign(self, source: Any) -> Tile:
        for y, row in enumerate([self._row_of(source, y, self.shape) for y in range(self.height)]):
            self[y] = row
        return self

    def astype(self, dtype: Any) -> Tile:
        rows = [self[y].astype(dtype) for y in range(self.height)]
        return Tile(
            [cast(row, register_dtype(row.dtype)) for row in rows], self.width, rows[0].dtype
        )

    def clamp(self, low: Any, high: Any) -> Tile:
        return self.map(maths.clamp, low, high)

    def where(self, condition: Tile, otherwise: Any) -> Tile:
        """This tile where the condition holds, and `otherwise` elsewhere."""
        if condition.dtype != BOOL:
            raise KernelError(f"a condition is a tile of bool, not {condition}")
        return self.map(
            lambda a, b, test: select(test != 0, a, b), otherwise, condition.astype(self.dtype)
        )

    def add_product(self, left: Tile, right: Tile) -> Tile:
        """`self[y, x] += left[y, k] * right[x, k]`, summed over k."""
        if (left.height, right.height, left.width) != (self.height, self.width, right.width):
            raise KernelError(f"{self} is not the product of {left} and the transpose of {right}")
        if not self.dtype == left.dtype == right.dtype:
            raise KernelError(f"{self}, {left} and {right} differ in type")
        columns = [join([right[x, k] for x in range(self.width)]) for k in range(left.width)]
        rows = [self[y] for y in range(self.height)]
        for k, column in enumerate(columns):
            rows = [maths.fma(left[y, k], column, row) for y, row in enumerate(rows)]
        return self.assign(Tile(rows, self.width, self.dtype))

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swap=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, swap=True)
    __floordiv__, __mod__ = _operator(operator.floordiv), _operator(operator.mod)
    __and__, __or__ = _operator(operator.and_), _operator(operator.or_)
    __xor__, __invert__ = _operator(operator.xor), _operator(operator.invert)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)  # type: ignore[assignment]
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)


class Sampler:
    """Addresses an array of up to four axes as (batch, z, y, x), and says what its edges do.

    With `flat`, y runs over both middle axes. A tile's row r is at `y + r * dilation`, or, if
    `y` is a tile of one column, at its entry r.
    """

    X_MODES = ("none", "clamp_to_border", "overlapping_min")
    Y_MODES = ("none", "clamp_to_border", "clamp_to_border_max_only", "skip_less_than_zero")

    def __init__(self, view: View, x: str, y: str, flat: bool) -> None:
        if x not in self.X_MODES or y not in self.Y_MODES:
            raise KernelError(f"x takes one of {self.X_MODES}, and y one of {self.Y_MODES}")
        if not 1 <= view.ndim <= 4:
            raise KernelError(f"a sampler needs one to four axes, and {view} has {view.ndim}")
        self._view, self._x, self._y, self._flat = view, x, y, flat
        _, self._depth, self._height, self._width = (1, 1, 1, *view.shape)[-4:]

    def start(self, thread: Operand, width: int) -> Value:
        """The x of a thread's tile. Under `overlapping_min` the first tile is the short one."""
        first = as_value(thread) * width
        return (
            maths.maximum(first - -self._width % width, 0)
            if self._x == "overlapping_min"
            else first
        )

    def load(
        self,
        tile: Tile,
        x: Operand,
        y: Any = 0,
        z: Operand = 0,
        batch: Operand = 0,
        dilation: int = 1,
    ) -> None:
        for r in range(tile.height):
            at, valid, kept = self._row(tile, r, x, y, z, batch, dilation)
            tile[r] = select(kept, tile[r], cast(self._view.load(at, valid & ~kept), tile.dtype))

    def store(
        self,
        tile: Tile,
        x: Operand,
        y: Any = 0,
        z: Operand = 0,
        batch: Operand = 0,
        dilation: int = 1,
    ) -> None:
        for r in range(tile.height):
            at, valid, kept = self._row(tile, r, x, y, z, batch, dilation)
            self._view.store(at, tile[r], valid & ~kept)

    def _row(
        self, tile: Tile, r: int, x: Operand, y: Any, z: Operand, batch: Operand, dilation: int
    ) -> tuple[list[Operand], Value, Value]:
        """The row's coordinates, where it is in range, and which lanes are left alone."""
        if tile.dtype not in (self._view.dtype, register_dtype(self._view.dtype)):
            raise KernelError(f"{tile} and {self._view} differ in type")
        if isinstance(y, Tile) and y.shape != (tile.height, 1):
            raise KernelError(f"{tile} needs a column of {tile.height} row numbers, not {y}")
        row = y[r] if isinstance(y, Tile) else as_value(y) + r * dilation
        columns, valid, kept = as_value(x) + iota(tile.width), TRUE, ~TRUE
        if self._x == "clamp_to_border":
            valid = (columns >= 0) & (columns < self._width)
        elif self._x == "overlapping_min" and (rest := self._width % tile.width):
            kept = (as_value(x) == 0) & (iota(tile.width) >= rest)
        if self._y.startswith("clamp_to_border"):
            valid = valid & (row < self._height * (self._depth if self._flat else 1))
            valid = valid & (row >= 0) if self._y == "clamp_to_border" else valid
        elif self._y == "skip_less_than_zero":
            kept = kept | (row < 0)
        if self._flat:
            z, row = row // self._height, row % self._height
        return [batch, z, row, columns][-self._view.ndim :], valid, kept
