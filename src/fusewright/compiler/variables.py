"""The variable table: one variable for each tensor that a kernel touches.

A tensor that crosses the kernel's edge is an argument. A member of the group is a register, a link
between stages is a tile of shared memory, and a free tensor is computed where it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.compiler.fusion import Group
from fusewright.core.dtypes import BOOL, I32, U8, DType, HostArray, register_dtype
from fusewright.core.extent import Extent, Shape, Symbolic
from fusewright.graph import primitives as p
from fusewright.graph.ops.movement import broadcast_coords
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Reader
from fusewright.lang import maths
from fusewright.lang.affine import INDEX_MAX
from fusewright.lang.arrays import Array
from fusewright.lang.formula import Formula
from fusewright.lang.indexing import Coords, flatten, inside, reshape_coords
from fusewright.lang.ir import Memory
from fusewright.lang.values import (
    FALSE,
    TRUE,
    Operand,
    Value,
    as_value,
    assume,
    cast,
    common_width,
    const,
    select,
    splat,
)  # fmt: skip
from fusewright.lang.writer import Writer

Pack = Callable[[HostArray], HostArray]
_CONSTANT_ALIGNMENT = 128


@dataclass(frozen=True)
class Packing:
    """Where a constant lies in its kernel's one buffer of constants."""

    constant: Tensor
    pack: Pack
    offset: int


class VariableTable:
    def __init__(
        self,
        k: Writer,
        storage: Mapping[Tensor, DType],
        errors: dict[str, int],
    ) -> None:
        """`storage` has the dtype of every stored tensor; `errors` numbers the failure messages."""
        self.k, self.storage, self.errors = k, storage, errors
        self.arguments: dict[Memory, Tensor] = {}
        self.packings: list[Packing] = []
        self.packed_data: list[HostArray] = []
        self.constants = k.buffer("weights", U8, 0, "constant")
        self.error_word = k.buffer("error", I32, 1, "output")
        self.tiles: dict[Tensor, Reader] = {}
        self._failure = k.variable(0) if errors else None
        self._may_fail = False
        self._arrays: dict[Tensor, Array] = {}
        self._packed: dict[tuple[Tensor, Pack], Array] = {}
        # In a loop, a return can follow a check that is traced after it.
        k.before_return.append(self._report_failure)

    def finish(self) -> None:
        if self._may_fail:
            self._report_failure()

    def _report_failure(self) -> None:
        if self._failure is not None:
            self.error_word.store(0, self._failure.value, self._failure.value != 0)

    def array(self, tensor: Tensor, writes: bool = False) -> Array:
        if tensor.data is not None:
            return self.packed(tensor, np.ascontiguousarray)
        if tensor not in self._arrays:
            name = f"{'out' if writes else 'in'}{len(self._arrays)}"
            dtype = self.storage[tensor]
            array = self.k.buffer(name, dtype, tensor.size, "output" if writes else "input")
            self._arrays[tensor], self.arguments[array.memory] = array, tensor
        if writes:
            self._arrays[tensor].memory.space = "output"
        return self._arrays[tensor]

    def packed(self, constant: Tensor, pack: Pack) -> Array:
        if (constant, pack) not in self._packed:
            assert constant.data is not None
            data, memory = pack(constant.data), self.constants.memory
            offset = -(-int(memory.nbytes) // _CONSTANT_ALIGNMENT) * _CONSTANT_ALIGNMENT
            memory.nbytes = offset + data.nbytes
            self.packings.append(Packing(constant, pack, offset))
            self.packed_data.append(data)
            self._packed[constant, pack] = self.constants.view(data.dtype, data.size, offset)
        return self._packed[constant, pack]

    # Reading: prologues.

    def address(self, tensor: Tensor, coords: Coords) -> tuple[Array, Value] | None:
        op = tensor.op
        if tensor in self.tiles:
            return None
        if tensor in self.storage or isinstance(op, p.Constant):
            return self.array(tensor), flatten(coords, tensor.shape)
        is_view = isinstance(op, p.Reshape | p.Transpose) or (
            isinstance(op, p.Reindex) and op.fill is None and len(tensor.inputs) == 1
        )
        return self.address(tensor.inputs[0], _source_coords(tensor, coords)) if is_view else None

    def read(
        self, tensor: Tensor, coords: Coords, mask: Value, fill: Operand | None = None
    ) -> Value:
        if mask is FALSE:
            return cast(0 if fill is None else fill, register_dtype(tensor.dtype))
        if tensor in self.tiles:
            return self.tiles[tensor](coords, mask, fill)
        if (data := tensor.data) is not None and data.size <= 1:
            literal = const(data.item() if data.size else 0, register_dtype(tensor.dtype))
            return _filled(literal, mask, fill)
        if tensor in self.storage or data is not None:
            index = flatten(coords, tensor.shape)
            return self.array(tensor).load(index, mask, 0 if fill is None else fill)
        return self._compute(tensor, coords, mask, fill, {})

    def _compute(
        self,
        tensor: Tensor,
        coords: Coords,
        mask: Value,
        fill: Operand | None,
        registers: Mapping[Tensor, Value],
    ) -> Value:
        def operand(source: Tensor) -> Value:
            if source in registers:
                return registers[source]
            return self.read(source, broadcast_coords(coords, tensor.shape, source.shape), mask)

        op = tensor.op
        match op:
            case p.Reshape() | p.Transpose():
                return self.read(tensor.inputs[0], _source_coords(tensor, coords), mask, fill)
            case p.Reindex():
                at = op.formula(*coords, *map(operand, tensor.inputs[1:]))
                return self._gather(tensor.inputs[0], at, op.fill, mask, fill)
            case p.Iota():
                value = as_value(coords[0])
            case p.Map():
                value = _rounded(op.formula(*map(operand, tensor.inputs))[0], tensor.dtype)
            case p.Require() if not registers and _passes(
                tensor, filler := 0 if fill is None else fill
            ):
                value = self.read(tensor.inputs[0], coords, mask, filler)
                self._fail_where(~_condition(tensor)(value)[0], op.message)
                return value
            case p.Require():
                value = operand(tensor.inputs[0])
                self._fail_where(mask & ~operand(tensor.inputs[1]), op.message)
            case p.Concat():
                value = self._choose_part(tensor, op.axis, coords, mask)
            case _:
                raise AssertionError(f"{tensor} is neither stored nor light")
        return _filled(value, mask, fill)

    def _gather(
        self, source: Tensor, at: Sequence[Value], outside: Any, mask: Value, fill: Operand | None
    ) -> Value:
        if outside is None:
            bounded = [
                c if c.is_index else assume(c, 0, INDEX_MAX if isinstance(n, Symbolic) else n - 1)
                for c, n in zip(at, source.shape, strict=True)
            ]
            return self.read(source, bounded, mask, fill)
        value = self.read(source, at, mask & inside(at, source.shape), outside)
        return (
            value if type(fill) in (int, float) and fill == outside else _filled(value, mask, fill)
        )

    def _choose_part(self, concat: Tensor, axis: int, coords: Coords, mask: Value) -> Value:
        value = None
        for position, part in enumerate(concat.inputs):
            at = list(coords)
            at[axis] = along = as_value(coords[axis]) - _part_start(concat, position)
            here = inside([along], [part.shape[axis]])
            loaded = self.read(part, at, mask & here)
            value = loaded if value is None else select(along >= 0, loaded, value)
        assert value is not None
        return value

    def _fail_where(self, failed: Value, message: str) -> None:
        assert self._failure is not None
        codes = select(failed, self.errors[message], 0)
        # A maximum, since compilers turn a long `or` into branches.
        worst = maths.fold_lanes(maths.maximum, codes)
        self._failure.value = maths.maximum(self._failure.value, worst)
        self._may_fail = True

    # Writing: epilogues.

    def finish_element(
        self, group: Group, first: Tensor, coords: Coords, value: Operand | None, mask: Value
    ) -> dict[Tensor, Value]:
        """Compute and store the members that follow from one result of the anchor.

        A group without an anchor has no `value`: all its members follow from the coordinates.
        """
        registers = {} if value is None else {first: _rounded(value, first.dtype)}
        places: dict[Tensor, Coords] = {first: coords}
        for tensor in group.members:
            parent = next((source for source in tensor.inputs if source in registers), None)
            if tensor in registers:
                pass
            elif isinstance(tensor.op, p.Extra) or (parent is None and value is not None):
                continue
            elif parent is not None and isinstance(tensor.op, p.Reshape | p.Transpose):
                registers[tensor], places[tensor] = (
                    registers[parent],
                    _view_coords(tensor, places[parent]),
                )
            else:
                places[tensor] = coords if parent is None else places[parent]
                registers[tensor] = self._compute(tensor, places[tensor], mask, None, registers)
            if tensor in self.storage and tensor not in self.tiles:
                self.write(tensor, places[tensor], registers[tensor], mask)
            for concat, position in group.parts.get(tensor, ()):
                self._write_part(concat, position, places[tensor], tensor, registers[tensor], mask)
        return registers

    def write(self, tensor: Tensor, coords: Coords, value: Operand, mask: Value) -> None:
        if mask is not FALSE:
            index = flatten(coords, tensor.shape)  # A reshape drops the lanes along an axis of one.
            lanes = common_width((index, mask))
            self.array(tensor, writes=True).store(splat(index, lanes), value, mask)

    def _write_part(
        self,
        concat: Tensor,
        position: int,
        coords: Coords,
        carrier: Tensor,
        value: Value,
        mask: Value,
    ) -> None:
        assert isinstance(concat.op, p.Concat)
        part, at = concat.inputs[position], list(coords)
        at[concat.op.axis] = as_value(at[concat.op.axis]) + _part_start(concat, position)
        self.write(concat, at, value if part is carrier else self.read(part, coords, mask), mask)


@dataclass(frozen=True)
class TableSource:
    table: VariableTable
    tensor: Tensor

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def load(self, coords: Coords, mask: Operand = True, fill: Operand | None = None) -> Value:
        return self.table.read(self.tensor, coords, cast(mask, BOOL), fill)

    def address(self, coords: Coords) -> tuple[Array, Value] | None:
        return self.table.address(self.tensor, coords)


@dataclass(frozen=True)
class TableSink:
    table: VariableTable
    tensor: Tensor
    group: Group | None  # None for a temporary.

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def store(self, coords: Coords, value: Operand, mask: Operand = True) -> None:
        if self.group is None:
            self.table.write(self.tensor, coords, value, cast(mask, BOOL))
        else:
            self.table.finish_element(self.group, self.tensor, coords, value, cast(mask, BOOL))


def _condition(check: Tensor) -> Formula:
    assert isinstance(check.inputs[1].op, p.Map)
    return check.inputs[1].op.formula


def _passes(check: Tensor, fill: Operand) -> bool:
    """Whether the check is of the value alone and accepts `fill`, so that it needs no mask."""
    checked, condition = check.inputs
    if not isinstance(condition.op, p.Map) or [*map(id, condition.inputs)] != [id(checked)]:
        return False
    return _condition(check)(cast(fill, register_dtype(checked.dtype)))[0] is TRUE


def _rounded(value: Operand, dtype: DType) -> Value:
    return cast(cast(value, dtype), register_dtype(dtype))


def _filled(value: Value, mask: Value, fill: Operand | None) -> Value:
    return value if fill is None else select(mask, value, cast(fill, value.dtype))


def _part_start(concat: Tensor, position: int) -> Extent:
    assert isinstance(concat.op, p.Concat)
    return sum(part.shape[concat.op.axis] for part in concat.inputs[:position])


def _source_coords(view: Tensor, coords: Coords) -> Coords:
    """Where an element of a view lies in the tensor behind it."""
    if isinstance(view.op, p.Transpose):
        return [coords[view.op.order.index(axis)] for axis in range(view.ndim)]
    if isinstance(view.op, p.Reindex):
        return view.op.formula(*coords)
    return reshape_coords(coords, view.shape, view.inputs[0].shape)


def _view_coords(view: Tensor, coords: Coords) -> Coords:
    """The inverse of `_source_coords`."""
    if isinstance(view.op, p.Transpose):
        return [coords[axis] for axis in view.op.order]
    return reshape_coords(coords, view.inputs[0].shape, view.shape)
