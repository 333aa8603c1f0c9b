"""A workgroup's share of one stage, and how its threads divide that share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from fusewright.core.dtypes import DType
from fusewright.core.extent import Extent, Shape, Symbolic, ceil_div
from fusewright.lang import maths
from fusewright.lang.indexing import Coords, unflatten
from fusewright.lang.values import Operand, Value, as_value, const, iota
from fusewright.lang.writer import Writer


@dataclass(frozen=True)
class Region:
    """A box of positions in `space`, and a run of channels. Either may overhang the tensor."""

    space: Shape
    origin: tuple[Value, ...]
    size: tuple[int, ...]
    channel: Value
    channels: int
    channel_end: Operand

    @property
    def rows(self) -> int:
        return prod(self.size)

    def position(self, row: Operand) -> list[Value]:
        """Rows past the end repeat the last one, so that loads for them need no mask."""
        local = unflatten(maths.minimum(as_value(row), self.rows - 1), self.size)
        return [start + offset for start, offset in zip(self.origin, local, strict=True)]


@dataclass(frozen=True)
class Stage:
    """What a stage's template works with, wherever its input and its result lie."""

    region: Region
    # (position, tap, input channel, mask) gives the input, or the layer's fill.
    fetch: Callable[[Coords, Coords, Value, Operand], Value]
    # (row, column, value, mask), in the region's own coordinates.
    emit: Callable[[Value, Value, Value, Operand], None]


def spread(k: Writer, first: Operand, step: int, count: int, unrolled: bool) -> Iterator[Value]:
    """`first`, `first + step` and so on. The last may reach past `count`."""
    rounds = -(-count // step)
    if unrolled:
        yield from (as_value(first) + number * step for number in range(rounds))
    else:
        with k.loop(rounds, unroll=1) as number:
            yield number * step + first


def batches(k: Writer, count: Extent, size: int) -> Iterator[list[Value]]:
    """0 to `count - 1` in unrolled batches. A run-time count is rounded up to whole batches."""
    whole = ceil_div(count, size) if isinstance(count, Symbolic) else count // size
    if isinstance(whole, Symbolic) or whole:
        with k.loop(whole, unroll=1) as number:
            yield [number * size + offset for offset in range(size)]
    if isinstance(count, int) and count % size:
        yield [const(number) for number in range(count - count % size, count)]


class Partials:
    """Results that `split` threads each computed a part of, combined in shared memory."""

    def __init__(self, k: Writer, stage: Stage, split: int, width: int, dtype: DType) -> None:
        self.k, self.stage, self.split, self.width = k, stage, split, width
        self.pitch = -(-stage.region.channels // width) * width
        self.array = k.shared("partials", dtype, split * stage.region.rows * self.pitch)

    def store(self, part: Value, row: Value, column: Value, value: Value, mask: Value) -> None:
        rows = self.stage.region.rows
        mask = mask & (row < rows) & (column < self.pitch)
        self.array.store((part * rows + row) * self.pitch + column, value, mask)

    def finish(self, combine: Callable[[Value, Value], Value]) -> None:
        k, size = self.k, self.stage.region.rows * self.pitch
        width = min(self.width, 4)
        least = 1 if k.target.narrow_access and not k.target.texture_storage else 4  # Whole words.
        while width > least and 2 * size <= k.size * width:
            width //= 2
        k.barrier()
        for item in spread(k, k.thread_id(), k.size, size // width, size <= 4 * k.size * width):
            index = maths.minimum(item, size // width - 1) * width + iota(width)
            parts: Sequence[Value] = [self.array[part * size + index] for part in range(self.split)]
            row, column = index // self.pitch, index % self.pitch
            self.stage.emit(row, column, maths.fold(combine, parts), item < size // width)
