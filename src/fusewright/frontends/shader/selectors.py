"""The `args.` language: OpenCL C or Metal, with macros for threads and selectors for objects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from lark import Token

from fusewright.core.dtypes import F32, I32
from fusewright.core.errors import KernelError
from fusewright.frontends.shader import types
from fusewright.frontends.shader.errors import error_at, unknown
from fusewright.frontends.shader.expressions import Meaning, subtrees
from fusewright.frontends.shader.frame import Frame, FramedTranslator
from fusewright.frontends.shader.places import Place, Row, read_only, register
from fusewright.frontends.shader.storage import Grid, Position
from fusewright.frontends.shader.tokens import Node
from fusewright.frontends.shader.types import Type
from fusewright.lang import maths, subgroups
from fusewright.lang.values import Value, cast, const, select, splat

_SIZES = {
    "Width": "width", "Height": "height", "Depth": "depth", "Slices": "slices", "Batch": "batch",
    "Channels": "channels", "SliceStride": "slice_stride",
}  # fmt: skip
_SELECTORS = (
    *_SIZES, "Read", "Write", "WriteLinear", "Write2D", "SetBatchRef", "GetAddress", "GetHandle",
    "GetPtr", "ReadNearest", "ReadBilinear", "ReadPerChannel",
)  # fmt: skip
_IDS = {
    "get_global_id": "GLOBAL_ID", "get_local_id": "LOCAL_ID", "get_group_id": "GROUP_ID",
    "get_local_size": "GROUP_SIZE",
}  # fmt: skip
_BARRIERS = ("LOCAL_MEM_BARRIER", "SIMD_LOCAL_MEM_BARRIER")
_BROADCASTS = ("SUB_GROUP_BROADCAST", "sub_group_broadcast", "simd_broadcast")


class SelectorTranslator(FramedTranslator):
    lenient = True

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._batches = {
            str(subtrees(call)[0].children[0]): self.k.variable(0)
            for call in self.snippet.unit.find_data("method")
            if call.children[1] == "SetBatchRef"
        }
        self._pointers: dict[str, Row] = {}
        self._found_main = False

    def translate(self) -> None:
        if self.snippet.language == "fragment":
            self._fragment()
            return
        for node in subtrees(self.snippet.unit):
            if node.data not in ("main", "function", "prototype", "declaration"):
                raise error_at(node, "statements belong inside MAIN_FUNCTION($0)")
            self.visit(node)

    def on_main(self, body: Node) -> None:
        if self._found_main or self.snippet.language != "main":
            raise KernelError("MAIN_FUNCTION already exists")
        self._found_main = True
        self.visit(body)

    def _fragment(self) -> None:
        """Wrap an elementwise fragment in a copy from the first input to the output."""
        grids, [output] = self.frame.grids, self.snippet.named("output")
        target, (across, down, s) = grids[output.name], self.threads.ids
        size, knows_batch = target.size, "B" in self.snippet.axes
        batch = size("batch") if knows_batch else const(1)
        self.guard_workload(
            lambda: (size("width") * batch, size("height") * size("depth"), size("slices"))
        )
        b = across % batch if knows_batch else self.threads.item
        x, y = (i if n.high == 1 else i // n for i, n in ((across, batch), (down, size("depth"))))
        at = Position(b, const(0) if size("depth").high == 1 else down % size("depth"), y, x, s)
        for axis, coordinate in zip("BZYXS", at, strict=True):
            self.define(f"{axis}_COORD", read_only(self.wrapping(coordinate), f"{axis}_COORD"))
        for name, source in zip(
            ("in_value", "in2_value"), self.snippet.named("input"), strict=False
        ):
            grid = grids[source.name]
            value = grid.at(at).get() if name == "in_value" else _broadcast(grid, at)
            self.define(name, register(self.k, source.element, value))
        result = register(self.k, output.element, output.element.zero)
        self.define("out_value", result)
        self.run(subtrees(self.snippet.unit))
        if not self._unreachable:
            target.at(at).set(result.get())

    # Macros.

    def outer_name(self, name: str) -> Meaning:
        if match := re.fullmatch(rf"({'|'.join(_IDS.values())})_([012])", name):
            threads, sizes = self.threads, list(map(const, self.k.workgroup))
            choices = threads.ids, threads.local, threads.group, sizes
            return self.wrapping(choices[list(_IDS.values()).index(match[1])][int(match[2])])
        if name == "SUB_GROUP_LOCAL_ID":
            return self.wrapping(subgroups.subgroup_lane(self.k))
        return self.declared.get(name) if name in self.snippet.shared else None

    def outer_names(self) -> Iterable[str]:
        ids = [f"{macro}_{axis}" for macro in _IDS.values() for axis in range(3)]
        named = [f"args.{name}" for name in self.snippet.parameters]
        return [*ids, *_BARRIERS, "SUB_GROUP_LOCAL_ID", *self.snippet.shared, *named]

    def on_name(self, name: str) -> Meaning:
        if name in _BARRIERS:
            self.k.barrier()
            return None
        return super().on_name(name)

    def call(self, name: str, arguments: Sequence[Node]) -> Meaning:
        if name in _IDS:
            axes = [self.value(node) for node in arguments]
            if len(axes) != 1 or axes[0].op != "const" or axes[0].data not in (0, 1, 2):
                raise KernelError(f"'{name}' takes 0, 1 or 2")
            return self.outer_name(f"{_IDS[name]}_{int(axes[0].data)}")
        if name == "get_sub_group_local_id" and not arguments:
            return self.outer_name("SUB_GROUP_LOCAL_ID")
        if name in _BROADCASTS:
            if len(arguments) != 2:
                raise KernelError(f"'{name}' takes a value and a lane")
            value, lane = map(self.value, arguments)
            return subgroups.read_lane(self.k, value, types.as_index(lane))
        return super().call(name, arguments)

    # Arguments.

    def on_argument(self, name: Token) -> Meaning:
        if (found := self.variable(name)) is not None:
            return found
        if name in self.frame.grids:
            raise KernelError(f"the object '{name}' needs a selector, such as Read")
        raise error_at(name, unknown("argument", name, [*self.variable_names(), *self.frame.grids]))

    def on_constant(self, name: Token, what: Token) -> Value:
        element = self._grid(name).resource.element
        zeros = {"zero_value": element.zero, "scalar_zero_value": Type(element.dtype).zero}
        if what not in zeros:
            raise error_at(what, unknown("constant", what, [*zeros, "type", "scalar_type"]))
        return zeros[what]

    def _grid(self, name: Token) -> Grid:
        if name not in self.frame.grids:
            raise error_at(name, unknown("object", name, self.frame.grids))
        return self.frame.grids[name]

    def on_method(self, whole: Node, name: str, template: str | None, arguments: Node) -> Meaning:
        if whole.data != "argument":
            return super().on_method(whole, name, template, arguments)
        grid, nodes = self._grid(whole.children[0]), subtrees(arguments)  # type: ignore[arg-type]
        if name not in _SELECTORS:
            raise error_at(name, unknown("selector", name, _SELECTORS))
        if template is not None and not name.startswith("Read"):
            raise KernelError(f"'{name}' takes no type")
        if name in _SIZES:
            _expect(name, nodes, 0)
            if name == "SliceStride" and "B" not in self.snippet.axes and grid.axes.batch:
                return self.wrapping(grid.size("width") * grid.size("height"))
            return self.wrapping(grid.size(_SIZES[name]))
        if name == "Read":
            value = self._element(grid, self._indices(nodes)).get()
            dtype = None if template is None else self.type_named(template).dtype
            return value if dtype is None else types.convert(value, Type(dtype, value.width))
        if name == "GetAddress":
            _require_linear(grid, name)
            at = self._position(grid, self._indices(nodes))
            return grid.address(at) if "B" in self.snippet.axes else _address_in_item(grid, at)
        if name in ("GetPtr", "GetHandle"):
            return self._pointer_to(grid, self._indices(nodes))
        if not nodes:
            raise KernelError(f"'{name}' needs arguments")
        if name == "SetBatchRef":
            _expect(name, nodes, 1)
            self._batches[grid.resource.name].value = self._indices(nodes)[0]
        elif name.startswith("Write"):
            value = self.value(nodes[0])
            if value.width != grid.resource.lanes:
                raise KernelError(
                    f"wrong type: expected {grid.resource.element}, found {types.type_of(value)}"
                )
            place = self._written(grid, name, self._indices(nodes[1:]))
            place.set(types.convert(value, place.type))
        else:
            place = self.place(nodes[0])
            place.set(types.convert(self._sample(grid, name, nodes[1:]), place.type))
        return None

    def _indices(self, nodes: Sequence[Node]) -> list[Value]:
        return [types.as_index(self.value(node)) for node in nodes]

    def _element(self, grid: Grid, where: list[Value]) -> Place:
        is_row = grid.resource.rank == 1
        if len(where) == 1 and (grid.resource.storage in ("buffer", "image_buffer") or not is_row):
            _require_linear(grid, "a single index")
            return self.linear(grid, where[0])
        return grid.at(self._position(grid, where))

    def _position(self, grid: Grid, where: list[Value]) -> Position:
        resource, axes, zero = grid.resource, self.snippet.axes, const(0)
        names = "xys"[: resource.rank]
        if resource.is_tensor:
            has_depth = grid.axes.depth or ("D" in axes and len(where) > 3)
            names = "xyzs" if has_depth else names
            if "B" in axes and resource.name in self._batches and len(where) == len(names):
                where = [*where, self._batches[resource.name].value]
            names += "b" * ("B" in axes and (grid.axes.batch or len(where) > len(names)))
        if len(where) != len(names):
            hint = "; axes='BHWC' gives it a batch" * (len(where) == 4 and names == "xys")
            raise KernelError(
                f"wrong number of coordinates: '{resource.name}' takes ({', '.join(names)}), "
                f"not {len(where)}{hint * resource.is_tensor}"
            )
        given = {"b": self.item_of(grid), **dict(zip(names, where, strict=True))}
        return Position(*(given.get(axis, zero) for axis in Position._fields))

    def _written(self, grid: Grid, selector: str, where: list[Value]) -> Place:
        if selector == "Write":
            return self._element(grid, where)
        _expect(selector, [None, *where], 2 if selector == "WriteLinear" else 3)
        if selector == "WriteLinear":
            _require_linear(grid, selector)
            return self.linear(grid, where[0])
        if grid.resource.storage not in ("texture_2d", "single_texture_2d"):
            raise KernelError(f"Write2D needs a 2D texture, and '{grid.resource.name}' is not one")
        (column, row), size = where, grid.size
        batch = size("batch") if "B" in self.snippet.axes else const(1)
        pixel, z = column // size("depth"), column % size("depth")
        b = pixel % batch if "B" in self.snippet.axes else self.item_of(grid)
        return grid.at(Position(b, z, row // size("slices"), pixel // batch, row % size("slices")))

    def _pointer_to(self, grid: Grid, offset: list[Value]) -> Row:
        resource = grid.resource
        if resource.storage != "buffer" or len(offset) > 1:
            raise KernelError("a pointer needs a buffer, and takes at most an offset")
        row = Row(resource.element, lambda index: self.linear(grid, index))
        row = self._pointers.setdefault(resource.name, row)
        return row.advanced(offset[0]) if offset else row

    def _sample(self, grid: Grid, selector: str, nodes: Sequence[Node]) -> Value:
        if len(nodes) < 3:
            raise KernelError(f"wrong number of coordinates for '{selector}'")
        if selector == "ReadPerChannel":
            at = self._position(grid, self._indices(nodes))
            return grid.at(at._replace(s=at.s >> 2)).lane(at.s & 3).get()
        fractions = [self.typed(node, Type(F32)) for node in nodes[:2]]
        at = self._position(grid, [const(0), const(0), *self._indices(nodes[2:])])

        def tap(x: Value, y: Value) -> Value:
            x, y = (
                cast(maths.clamp(i, 0, cast(grid.size(member) - 1, F32)), I32)
                for i, member in ((x, "width"), (y, "height"))
            )
            return cast(grid.at(at._replace(x=x, y=y)).get(), F32)

        x, y = map(maths.floor, fractions)
        if selector == "ReadNearest":
            return tap(x, y)
        right, down = fractions[0] - x, fractions[1] - y
        top, bottom = (tap(x, row) * (1 - right) + tap(x + 1, row) * right for row in (y, y + 1))
        return top * (1 - down) + bottom * down


def _broadcast(grid: Grid, at: Position) -> Value:
    """An axis of one reads coordinate 0, and a single channel fills every lane."""
    members = ("batch", "depth", "height", "width", "slices")
    pairs = zip(at, map(grid.size, members), strict=True)
    value = grid.at(Position(*(select(size == 1, 0, i) for i, size in pairs))).get()
    return splat(select(grid.size("channels") == 1, value[0], value), 4)


def _address_in_item(grid: Grid, at: Position) -> Value:
    slab = at.z * grid.size("slices") + at.s if grid.axes.depth else at.s
    return (slab * grid.size("height") + at.y) * grid.size("width") + at.x


def _require_linear(grid: Grid, what: str) -> None:
    if grid.resource.storage not in ("buffer", "image_buffer"):
        raise KernelError(f"{what} needs linear storage, and '{grid.resource.name}' is a texture")


def _expect(selector: str, arguments: Sequence[object], count: int) -> None:
    if len(arguments) != count:
        raise KernelError(f"'{selector}' takes {count} arguments, not {len(arguments)}")
