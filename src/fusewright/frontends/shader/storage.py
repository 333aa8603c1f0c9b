"""Where a shader's tensors and objects lie: in slices of four channels, in texels, or as NHWC.

A checked access that is out of range on any axis reads zero and writes nothing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.core.dtypes import F32, INTEGER_RANGES, register_dtype
from fusewright.core.errors import KernelError
from fusewright.frontends.shader.places import Accessor, Cells, Place
from fusewright.frontends.shader.snippet import Extents, Resource
from fusewright.frontends.shader.types import Type, convert
from fusewright.kernels.custom import Port
from fusewright.lang import maths
from fusewright.lang.affine import INDEX_MAX
from fusewright.lang.arrays import Array
from fusewright.lang.indexing import flatten
from fusewright.lang.ir import Memory, Statement
from fusewright.lang.textures import texel_dtype
from fusewright.lang.values import FALSE, TRUE, Value, assume, cast, const, iota, splat
from fusewright.lang.writer import Writer


class Position(NamedTuple):
    b: Value
    z: Value
    y: Value
    x: Value
    s: Value


_MEMBERS = ("batch", "depth", "height", "width", "slices")


@dataclass(frozen=True)
class Axes:
    """What a kernel is specialised on, of a resource's extents."""

    batch: bool = False  # It has more than one item.
    depth: bool = False
    ragged: bool = False  # Its channels do not fill the last slice.
    single: bool = False  # It has one channel.

    @staticmethod
    def of(extents: Extents) -> Axes:
        channels = extents.channels
        return Axes(extents.batch > 1, extents.depth > 1, channels % 4 > 0, channels == 1)


@dataclass
class Grid(ABC):
    resource: Resource
    size: Callable[[str], Value]  # By member: "width", "slices" ...
    axes: Axes
    checked: bool

    @abstractmethod
    def _place(self, at: Position, mask: Value) -> Place: ...

    def at(self, position: Position) -> Place:
        mask = TRUE
        if self.checked:
            sizes = [self.size(member) for member in _MEMBERS]
            for coordinate, size in zip(position, sizes, strict=True):
                mask = mask & (coordinate >= 0) & (coordinate < size)
            position = Position(*map(_within, position, sizes))
        return self._guarded(self._place(position, mask))

    def linear(self, index: Value) -> Place:
        """The element at this address in the sliced layout."""
        rest, coordinates = _within(index, const(INDEX_MAX)), []
        for member in ("batch", "width", "height", "slices"):
            coordinates.append(rest % self.size(member))
            rest = rest // self.size(member)
        b, x, y, s = coordinates
        inside = (index >= 0) & (index < self._count())
        return self._guarded(
            self._place(Position(b, _within(rest, self.size("depth")), y, x, s), inside)
        )

    def address(self, at: Position) -> Value:
        index = at.s if _is_zero(at.z) else at.z * self.size("slices") + at.s
        for coordinate, member in ((at.y, "height"), (at.x, "width"), (at.b, "batch")):
            # An exported shader has a scalar for each size that its address formula mentions.
            absent = _is_zero(index) and not self.resource.is_tensor
            index = coordinate if absent else index * self.size(member) + coordinate
        return index

    def _count(self) -> Value:
        return maths.fold(lambda a, b: a * b, [self.size(member) for member in _MEMBERS])

    def _guarded(self, place: Place) -> Place:
        """The place as the shader sees it, which may be narrower than the memory, or one-way."""
        resource = self.resource
        if resource.readable and resource.writable and place.type == resource.element:
            return place

        def get() -> Value:
            if not resource.readable:
                raise KernelError(f"'{resource.name}' is write-only")
            value = place.get()
            return value if place.type == resource.element else convert(value, resource.element)

        def store(value: Value) -> None:
            if not resource.writable:
                raise KernelError(f"'{resource.name}' is read-only")
            place.set(value)

        return Accessor(resource.element, get, store)


def _is_zero(x: Value) -> bool:
    return x.op == "const" and not x.data


def _within(coordinate: Value, size: Value) -> Value:
    """Tell the simplifier what a mask has checked."""
    last = max(size.high - 1, 0)
    if coordinate.high < 0 or coordinate.low > last:
        return const(0)
    return assume(coordinate, 0, last)


@dataclass
class Sliced(Grid):
    array: Array

    def _place(self, at: Position, mask: Value) -> Place:
        return self._cells(self.address(at), mask)

    def linear(self, index: Value) -> Place:
        if not self.checked:
            return self._guarded(self._cells(index, TRUE))
        inside = (index >= 0) & (index < self._count())
        return self._guarded(self._cells(_within(index, self._count()), inside))

    def _cells(self, index: Value, mask: Value) -> Place:
        lanes = self.resource.lanes
        cells = Cells(self.array, index * lanes + iota(lanes), mask)
        return normalized(self.resource, cells)


def normalized(resource: Resource, cells: Place) -> Place:
    """Integers that stand for 0..1 or -1..1, converted as a texture unit would."""
    if not resource.normalized:
        return cells
    low, high = INTEGER_RANGES[resource.dtype]
    return Accessor(
        resource.element,
        lambda: maths.maximum(cast(cells.get(), F32) / high, -1),
        lambda x: cells.set(maths.round_half_even(maths.clamp(x, max(low, -1), 1) * high)),
    )


@dataclass
class Texels(Grid):
    k: Writer
    memory: Memory

    def _place(self, at: Position, mask: Value) -> Place:
        storage, size, zero = self.resource.storage, self.size, const(0)
        if storage == "image_buffer":
            return self._texel((self.address(at), zero, zero), mask)
        x = at.x * size("batch") + at.b
        if storage in ("texture_array", "texture_3d"):
            layer = at.s if _is_zero(at.z) else at.z * size("slices") + at.s
            return self._texel((x, at.y, layer), mask)
        is_flat = storage == "single_texture_2d" or self.resource.rank < 3
        y = at.y if is_flat else at.y * size("slices") + at.s
        return self._texel((x * size("depth") + at.z, y, zero), mask)

    def linear(self, index: Value) -> Place:
        if self.resource.storage != "image_buffer":
            return super().linear(index)
        inside = (index >= 0) & (index < self._count()) if self.checked else TRUE
        return self._guarded(self._texel((index, const(0), const(0)), inside))

    def _texel(self, coordinates: tuple[Value, Value, Value], mask: Value) -> Place:
        assert self.memory.texture is not None
        k, dtype, where = self.k, texel_dtype(self.memory.texture), (*coordinates, mask)

        def store(value: Value) -> None:
            lanes = splat(cast(value, dtype), 4)
            k.emit(Statement("texel_store", (), (*where, lanes), self.memory))

        return Accessor(
            self.resource.element,
            lambda: k.produce("texel_load", dtype, 4, where, self.memory),
            store,
        )


@dataclass
class Ported(Grid):
    """A tensor or an object of a graph, which has the caller's shape."""

    port: Port

    def _place(self, at: Position, mask: Value) -> Place:
        port, resource = self.port, self.resource
        if resource.is_tensor:
            channel = at.s * 4 + iota(4)
            mask = mask & (channel < self.size("channels")) if self.axes.ragged else mask
            coords = [at.b, *[at.z] * (len(port.shape) == 5), at.y, at.x, channel]
        else:
            coords = [at.s, at.y, at.x, iota(resource.lanes)]
        coords = coords[len(coords) - len(port.shape) :]

        def get() -> Value:
            zero = const(0, register_dtype(port.dtype))
            return zero if mask is FALSE else port.load(coords, mask)

        if port.array is not None:
            return normalized(resource, Cells(port.array, flatten(coords, port.shape), mask))
        stored = Type(port.dtype, resource.lanes)
        return normalized(resource, Accessor(stored, get, lambda x: port.store(coords, x, mask)))


@dataclass
class Dense(Grid):
    """An NDHWC array whose extents are known only at run time."""

    array: Array

    def _place(self, at: Position, mask: Value) -> Place:
        size = self.size
        pixel = ((at.b * size("depth") + at.z) * size("height") + at.y) * size("width") + at.x
        if not self.axes.ragged:
            return Cells(self.array, (pixel * size("slices") + at.s) * 4 + iota(4), mask)
        channel = at.s * 4 + iota(4)
        inside = mask & (channel < size("channels"))
        return Cells(self.array, pixel * size("channels") + channel, inside)
