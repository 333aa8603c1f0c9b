"""Typed views of a kernel's memory, indexed by scalars or by vectors of indices.

An access with consecutive lanes, such as `array.load(4 * i + iota(4))`, becomes the widest accesses
that the target allows at that alignment. Any other is split, down to single lanes if need be.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fusewright.core.dtypes import BOOL, I32, U8, DType, register_dtype
from fusewright.core.errors import KernelError
from fusewright.core.extent import Extent
from fusewright.lang import affine
from fusewright.lang.ir import Memory, Statement
from fusewright.lang.values import (
    FALSE,
    Operand,
    Value,
    cast,
    common_width,
    join,
    splat,
    take_lanes,
)  # fmt: skip

if TYPE_CHECKING:
    from fusewright.lang.writer import Writer


@dataclass(frozen=True, eq=False)
class Array:
    k: Writer
    memory: Memory
    dtype: DType
    size: Extent
    offset: int = 0  # In elements of `dtype`.

    def view(self, dtype: DType, size: Extent, byte_offset: int = 0) -> Array:
        start = self.offset * self.dtype.itemsize + byte_offset
        return replace(self, dtype=dtype, size=size, offset=start // dtype.itemsize)

    def load(self, index: Operand, mask: Operand = True, fill: Operand = 0) -> Value:
        """The elements in their register dtype; `fill`, a scalar, where the mask is false."""
        position, valid = cast(index, I32) + self.offset, cast(mask, BOOL)
        filler = cast(fill, self._stored)
        parts = [
            splat(filler, width) if part is FALSE else self.k.load(self, width, start, part, filler)
            for _, width, start, part in self._accesses(position, valid, 1)
        ]
        return cast(join(parts), register_dtype(self.dtype))

    def store(self, index: Operand, value: Operand, mask: Operand = True) -> None:
        self._check_writable()
        position, valid = cast(index, I32) + self.offset, cast(mask, BOOL)
        stored = cast(cast(value, self.dtype), self._stored)
        if stored.width > position.width:
            raise KernelError(f"{stored.width} lanes cannot be stored at {position.width} indices")
        for lane, width, start, part in self._accesses(position, valid, stored.width):
            if part is not FALSE:
                piece = splat(take_lanes(stored, lane, width), width)
                self.k.emit(Statement("store", (), (start, part, piece), self.memory))

    def atomic(
        self, kind: str, index: Operand, value: Operand, mask: Operand = True, *expected: Operand
    ) -> Value:
        """Update one 32-bit integer and return its old value.

        `kind` is add, min, max, and, or, xor, exchange, or compare_exchange with `expected`.
        """
        self._check_writable()
        if self.dtype.kind not in "iu" or self.dtype.itemsize != 4:
            raise KernelError(
                f"atomics need 32-bit integers, and '{self.memory.name}' holds {self.dtype}"
            )
        numbers = [cast(number, self.dtype) for number in (value, *expected)]
        operands = (cast(index, I32) + self.offset, cast(mask, BOOL), *numbers)
        return self.k.produce("atomic", self.dtype, 1, operands, self.memory, kind)

    def __getitem__(self, index: Operand) -> Value:
        return self.load(index)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.store(index, value)

    @property
    def _stored(self) -> DType:
        return U8 if self.dtype == BOOL else self.dtype

    def _check_writable(self) -> None:
        if self.memory.space in ("constant", "input"):
            raise KernelError(f"'{self.memory.name}' is read-only")

    def _accesses(
        self, index: Value, mask: Value, width: int, lane: int = 0
    ) -> Iterator[tuple[int, int, Value, Value]]:
        """(first lane, width, first index, mask) of each access that the target can make."""
        width = max(width, common_width((index, mask)))
        if width == 1:
            yield lane, 1, index, mask
            return
        target = self.k.target
        start = affine.first_lane(index) if index.width == width else None
        fits = width & (width - 1) == 0 and width * self.dtype.itemsize <= target.vector_bytes
        if start is not None and fits:
            aligned = mask.width == 1 and affine.known_factor(start) % width == 0
            if aligned or target.free_vector_access:
                yield lane, width, start, mask
                return
        half = 1 << (width - 1).bit_length() - 1
        for first, count in ((0, half), (half, width - half)):
            parts = take_lanes(index, first, count), take_lanes(mask, first, count)
            yield from self._accesses(*parts, count, lane + first)
