"""A shader that computes each pixel from the same pixel of its inputs, as light primitives.

It then has no kernel of its own, and fuses into its neighbours like any elementwise operation. The
shader works on four channels at once and a formula on one, so each lane is written in terms of its
own channel and those after it in the slice. Where all four then agree, one formula serves.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.core.dtypes import I32, DType, register_dtype
from fusewright.frontends.shader.frame import Frame, Threads, sizes_of
from fusewright.frontends.shader.places import Accessor, Place
from fusewright.frontends.shader.snippet import Extents, Snippet
from fusewright.frontends.shader.storage import Axes, Grid, Position
from fusewright.frontends.shader.translate import translate
from fusewright.frontends.shader.types import Type
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.kernels.custom import INTERPRETER, Kind, coordinates, mapped
from fusewright.lang.ir import Statement
from fusewright.lang.straighten import NotStraight, replaced, straighten
from fusewright.lang.values import (
    TRUE,
    Value,
    bitcast,
    cast,
    const,
    join,
    leaf,
    rebuild,
    select,
    walk,
)
from fusewright.lang.writer import Writer

_ZERO = const(0)


@dataclass
class _Probe(Grid):
    """Records accesses instead of making them."""

    k: Writer
    dtype: DType

    def _place(self, at: Position, mask: Value) -> Place:
        k, resource = self.k, self.resource
        if resource.normalized:
            raise NotStraight

        def store(value: Value) -> None:
            k.emit(Statement("put", (), (*at, value), resource))

        def load() -> Value:
            return k.produce(
                "get", register_dtype(self.dtype), resource.lanes, (*at, mask), resource
            )

        return Accessor(Type(self.dtype, resource.lanes), load, store)


def as_maps(
    snippet: Snippet,
    tensors: Mapping[str, Tensor],
    results: Mapping[str, Kind],
    extents: Mapping[str, Extents],
    sizes: Mapping[str, int],
    words: Mapping[str, Tensor],
) -> list[Tensor] | None:
    """`words` has each uniform's bits. None if the shader needs a kernel."""
    shapes = {shape for shape, _ in results.values()}
    whole = extents[next(iter(results))]
    workload = [sizes[f"workload_{axis}"] for axis in "xyz"]
    if snippet.grouping or len(shapes) > 1 or workload != [whole.width, whole.height, whole.slices]:
        return None
    mapper = _Mapper(tensors, shapes.pop(), extents, whole)
    k = Writer("probe", INTERPRETER)

    def scalar(name: str, dtype: DType) -> Value:
        return const(sizes[name]) if name in sizes else bitcast(mapper.operand(words[name]), dtype)

    grids: dict[str, Grid] = {}
    for name, resource in snippet.resources.items():
        axes, dtype = (
            Axes.of(extents[name]),
            (tensors[name].dtype if name in tensors else results[name][1]),
        )
        size = sizes_of(snippet, name, axes, scalar)
        grids[name] = _Probe(resource, size, axes, not resource.is_tensor, k, dtype)
    b, _, y, x, s = mapper.here
    try:
        translate(Frame(k, snippet, scalar, grids, Threads((x, y, s), (), (), b, exact=True)))
        straighten(k.finish().body, mapper.effect)
        return [mapper.result(name, dtype) for name, (_, dtype) in results.items()]
    except NotStraight:
        return None


class _Mapper:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        shape: tuple[int, ...],
        extents: Mapping[str, Extents],
        whole: Extents,
    ) -> None:
        self.tensors, self.shape, self.extents, self.whole = tensors, shape, extents, whole
        self.here = Position(
            *(_ZERO if axis == "z" else leaf(axis, I32) for axis in Position._fields)
        )
        self.counts = (*whole[:4], whole.slices)
        self.operands: dict[Value, Tensor] = {}
        self.stored: dict[str, Value] = {}
        # For each lane that was loaded: what stands for it in the formula of a given lane.
        self.loaded: dict[Value, Callable[[int], Value]] = {}
        self._shared: dict[Any, Value] = {}

    def operand(self, tensor: Tensor) -> Value:
        known = next((value for value, other in self.operands.items() if other is tensor), None)
        if known is None:
            known = leaf(f"operand{len(self.operands)}", register_dtype(tensor.dtype))
            self.operands[known] = tensor
        return known

    def effect(self, statement: Statement, operands: list[Value], active: Value) -> Sequence[Value]:
        if statement.op not in ("get", "put"):
            raise NotStraight
        resource, at, last = statement.subject, Position(*operands[:5]), operands[5]
        if resource.is_tensor and not self._is_here(at, self.extents[resource.name]):
            raise NotStraight
        if statement.op == "put":
            bounded = {
                axis: leaf("bounded", I32, bounds=(0, count - 1))
                for axis, count in zip(self.here, self.counts, strict=True)
                if axis is not _ZERO
            }
            if replaced(active, bounded) is not TRUE:
                raise NotStraight
            self.stored[resource.name] = last
            return ()
        if resource.role == "output":
            raise NotStraight
        result = statement.results[0]
        lanes = [leaf("lane", result.dtype) for _ in range(result.width)]
        for number, value in enumerate(lanes):
            self.loaded[value] = (
                self._channel(resource.name, number, at.s is _ZERO)
                if resource.is_tensor
                else self._gathered(resource.name, number, at, last)
            )
        return [join(lanes)]

    def _is_here(self, at: Position, extents: Extents) -> bool:
        counts = (*extents[:4], extents.slices)
        return all(
            (given is own and count == most) or (given is _ZERO and count == 1)
            for given, own, count, most in zip(at, self.here, counts, self.counts, strict=True)
        )

    def _once(self, key: Any, make: Callable[[], Tensor]) -> Value:
        if key not in self._shared:
            self._shared[key] = self.operand(make())
        return self._shared[key]

    def _channel(self, name: str, number: int, first_slice: bool) -> Callable[[int], Value]:
        x, channels = self.tensors[name], self.extents[name].channels
        if x.ndim != len(self.shape):
            if max(x.ndim, len(self.shape)) == 5:
                raise NotStraight
            x = ops.reshape(x, ((1,) * 4 + x.shape)[-len(self.shape) :])

        def for_lane(lane: int) -> Value:
            turn = (number - lane) % 4
            if channels == 1 and (first_slice or self.whole.slices == 1):
                return (
                    self._once(name, lambda: x) if not number else cast(0, register_dtype(x.dtype))
                )
            if not turn and channels == self.whole.channels and (not first_slice or channels <= 4):
                return self._once(name, lambda: x)

            def where(at: list[Value]) -> list[Value]:
                start = _ZERO if first_slice else at[-1] // 4 * 4
                return [*at[:-1], start + (at[-1] + turn) % 4]

            shape = (*x.shape[:-1], self.whole.channels)
            return self._once(
                (name, turn, first_slice), lambda: ops.reindex(x, shape, where, fill=0)
            )

        return for_lane

    def _gathered(
        self, name: str, number: int, at: Position, mask: Value
    ) -> Callable[[int], Value]:
        x = self.tensors[name]
        if any(v.op == "leaf" and v not in set(self.here) for v in walk([*at, mask])):
            raise NotStraight

        def for_lane(lane: int) -> Value:
            turn = (number - lane) % 4 if x.shape[-1] == 4 else number

            def where(coords: list[Value]) -> list[Value]:
                own = dict(zip(self.here, self._position(coords), strict=True))
                own.pop(_ZERO)
                s, y, across, valid = (replaced(v, own) for v in (at.s, at.y, at.x, mask))
                last = (coords[-1] + turn) % 4 if x.shape[-1] == 4 else const(turn)
                return [s, y, select(valid, across, -1), last][-x.ndim :]

            key = (name, turn, *map(id, (*at, mask)))
            return self._once(key, lambda: ops.reindex(x, self.shape, where, fill=0))

        return for_lane

    def _position(self, coords: Sequence[Value]) -> Position:
        b, *rest = [_ZERO] * (4 - len(coords)) + list(coords)
        return Position(b, _ZERO, rest[-3], rest[-2], rest[-1] // 4)

    def result(self, name: str, dtype: DType) -> Tensor:
        if name not in self.stored:
            raise NotStraight
        axes = [self.operand(index) for index in coordinates(self.shape)]
        own = dict(zip(self.here, self._position(axes), strict=True))
        own.pop(_ZERO)
        formulas = []
        for lane, value in enumerate(_lanes(self.stored[name])[: self.whole.channels]):
            used = {x: self.loaded[x](lane) for x in walk([value]) if x in self.loaded}
            formulas.append(cast(replaced(value, own | used), register_dtype(dtype)))
        formula = formulas[0]
        for lane, other in enumerate(formulas[1:], 1):
            formula = (
                formula if other is formulas[0] else select(axes[-1] & 3 == lane, other, formula)
            )
        return mapped(formula, self.operands, self.shape, dtype)


def _lanes(root: Value) -> list[Value]:
    """A vector of scalars' leaves as one scalar expression for each lane."""
    known: dict[Value, list[Value]] = {}
    for x in walk([root]):
        args = [known[arg] for arg in x.args]
        if x.op == "iota":
            known[x] = [const(lane) for lane in range(x.width)]
        elif x.op == "join":
            known[x] = [lane for part in args for lane in part]
        elif x.op == "slice":
            known[x] = args[0][x.data : x.data + x.width]
        elif x.op == "bitcast" and x.width != x.args[0].width:
            raise NotStraight
        else:
            rows = [[arg[lane % len(arg)] for arg in args] for lane in range(x.width)]
            known[x] = [rebuild(x, row) for row in rows] if args else [x]
    return known[root]
