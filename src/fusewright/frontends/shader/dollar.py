"""The `$...$` language: GLSL, with parameters and objects between dollar signs."""

from __future__ import annotations

from collections.abc import Iterable

from lark import Token

from fusewright.core.dtypes import I32, U32
from fusewright.core.errors import KernelError
from fusewright.frontends.shader import types
from fusewright.frontends.shader.errors import error_at, unknown
from fusewright.frontends.shader.expressions import Meaning, subtrees
from fusewright.frontends.shader.frame import FramedTranslator
from fusewright.frontends.shader.places import Place, Row, read_only, register
from fusewright.frontends.shader.storage import Grid, Position
from fusewright.frontends.shader.tokens import Node
from fusewright.lang.reductions import linear_thread
from fusewright.lang.values import Value, cast, const, join

_BUILTINS = (
    "gl_GlobalInvocationID", "gl_LocalInvocationID", "gl_WorkGroupID", "gl_WorkGroupSize",
    "gl_NumWorkGroups", "gl_LocalInvocationIndex",
)  # fmt: skip


class DollarTranslator(FramedTranslator):
    lenient = False

    def translate(self) -> None:
        snippet, grids, (x, y, s) = self.snippet, self.frame.grids, self.threads.ids
        self.guard_workload(self._workload)
        gid = join([self.wrapping(index) for index in (x, y, s)])
        self.define("gid", self._variable("gid", types.Type(I32, 3), set(), gid))

        def own(name: str) -> Place:
            return grids[name].at(Position(self.item_of(grids[name]), const(0), y, x, s))

        inputs, outputs = snippet.named("input"), snippet.named("output")
        values = []
        # Outputs that outnumber the inputs have values too, which start as zero.
        for number, resource in enumerate([*inputs, *outputs[len(inputs) :]]):
            loads = snippet.loads_inputs and resource.role == "input"
            initial = own(resource.name).get() if loads else resource.element.zero
            values.append(register(self.k, types.type_of(initial), initial))
            self.define(f"value_{number}", values[-1])
        self.run(subtrees(snippet.unit))
        if snippet.stores_outputs and not self._unreachable:
            for resource, value in zip(outputs, values, strict=False):
                own(resource.name).set(types.convert(value.get(), resource.element))

    def _workload(self) -> list[Value]:
        return [self.frame.scalar(f"workload_{axis}", I32) for axis in "xyz"]

    def outer_name(self, name: str) -> Meaning:
        if name not in _BUILTINS:
            return self.variable(name)
        if name == "gl_LocalInvocationIndex":
            return cast(linear_thread(self.k), U32)
        threads, sizes = self.threads, self.k.workgroup
        if name == "gl_NumWorkGroups":
            lanes = [
                (n + size - 1) // size for n, size in zip(self._workload(), sizes, strict=True)
            ]
        else:
            choices = threads.ids, threads.local, threads.group, list(map(const, sizes))
            lanes = list(choices[_BUILTINS.index(name)])
        return join([cast(self.wrapping(lane), U32) for lane in lanes])

    def outer_names(self) -> Iterable[str]:
        return [*_BUILTINS, *self.variable_names()]

    def on_block_access(
        self, name: Token, indices: Node | None, lane: Node | None, new: Node | None
    ) -> Meaning:
        where = [] if indices is None else list(map(types.as_index, self.values(indices)))
        grid = self.frame.grids.get(name)
        is_object = grid is not None and grid.resource.role != "parameter"
        if grid is not None and is_object and (where or self.variable(name) is None):
            place = self._element(grid, where)
        elif (found := self.variable(name)) is None:
            raise error_at(name, unknown("name", name, [*self.frame.grids, *self.variable_names()]))
        elif isinstance(found, Row):
            if not where and lane is None and new is None:
                return found
            if len(where) != 1:
                raise KernelError(f"wrong number of indices: the array '{name}' takes one")
            place = self._as_place(found[where[0]], name)  # type: ignore[arg-type]
        elif where:
            raise KernelError(f"'{name}' is not an array, and cannot be indexed")
        else:
            place = found if isinstance(found, Place) else read_only(found, f"'{name}'")
        if lane is not None:
            letter = str(lane.children[0])
            if letter not in list("xyzw"):
                raise error_at(lane, f"'{name}' has no field '{letter}': use one letter of xyzw")
            place = place.lanes(types.swizzle(letter, place.type))
        if new is None:
            return place
        place.set(value := self.typed(new, place.type))
        return value

    def _element(self, grid: Grid, where: list[Value]) -> Place:
        resource = grid.resource
        is_buffer = resource.storage in ("buffer", "image_buffer")
        if len(where) != resource.rank and not (is_buffer and len(where) == 1):
            either = "1 or " if is_buffer and resource.rank > 1 else ""
            raise KernelError(
                f"wrong number of indices: '{resource.name}' takes {either}{resource.rank}, "
                f"not {len(where)}"
            )
        if len(where) == 1 and is_buffer:
            return self.linear(grid, where[0])
        x, y, s = (*where, const(0), const(0))[:3]
        return grid.at(Position(self.item_of(grid), const(0), y, x, s))
