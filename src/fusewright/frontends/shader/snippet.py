"""A parsed shader with everything that is declared about it, and the sizes of one call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

from fusewright.core.dtypes import F16, F32, DType, HostArray
from fusewright.core.errors import InputError
from fusewright.frontends.shader.expressions import subtrees
from fusewright.frontends.shader.tokens import Node
from fusewright.frontends.shader.types import Type, type_table

# The ways to store a resource, and the kind of texture that each one is.
STORAGES: dict[str, Any] = {
    "buffer": None, "texture_2d": "2d", "single_texture_2d": "2d", "texture_array": "2d_array",
    "texture_3d": "3d", "image_buffer": "buffer",
}  # fmt: skip

# A shader that mentions none of these cannot tell how its threads are grouped.
_COOPERATION = (
    "LOCAL_", "GROUP_", "SUB_GROUP", "SIMD_", "gl_Local", "gl_WorkGroup", "gl_NumWork", "get_local",
    "get_group", "get_num_groups", "get_sub_group", "sub_group", "simd", "barrier", "threadgroup",
    "work_group", "shared", "__local",
)  # fmt: skip


class Extents(NamedTuple):
    batch: int
    depth: int
    height: int
    width: int
    channels: int

    @staticmethod
    def of(shape: tuple[int, ...]) -> Extents:
        """Of an NDHWC array, or of an NHWC one that may lack leading axes."""
        if len(shape) > 5:
            raise InputError(f"a shader's tensors have at most five axes, not {list(shape)}")
        batch, *rest = (1,) * (4 - len(shape)) + shape
        return Extents(batch, *[1] * (4 - len(rest)), *rest)

    @property
    def slices(self) -> int:
        return -(-self.channels // 4)


@dataclass(frozen=True)
class Parameter:
    type: Type
    length: int | None = None  # Of an array.


@dataclass(frozen=True)
class Resource:
    """A tensor, an object, or an array parameter. `dtype` is how the shader sees it stored."""

    name: str
    role: Literal["input", "output", "object", "parameter"]
    dtype: DType
    storage: str = "buffer"
    lanes: int = 4
    rank: int = 3  # How many indices address an element.
    readable: bool = True
    writable: bool = False
    sampled: bool = False
    normalized: bool = False
    constant_space: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.role in ("input", "output")

    @property
    def element(self) -> Type:
        return Type(F32 if self.normalized else self.dtype, self.lanes)

    def extents(self, shape: tuple[int, ...]) -> Extents:
        """An object of shape (z, y, x, lanes) lies as a tensor with z slices does."""
        if self.is_tensor:
            return Extents.of(shape)
        slices, height, width = (1, 1, 1, *shape[:-1])[-3:]
        return Extents(1, 1, height, width, 4 * slices)


@dataclass(frozen=True)
class Snippet:
    unit: Node
    language: Literal["dollar", "main", "fragment"]
    resources: Mapping[str, Resource]
    parameters: Mapping[str, Parameter]
    shared: Mapping[str, Parameter]
    inlined: Mapping[str, HostArray] = field(default_factory=dict)
    loads_inputs: bool = True
    stores_outputs: bool = True
    precision: str = "F32"
    axes: str = "HWC"  # With B or D if the text addresses a batch or a depth itself.
    workgroup: tuple[int, int, int] | None = None

    @cached_property
    def types(self) -> dict[str, Type]:
        table = type_table(
            F32 if self.precision == "F32" else F16, F16 if self.precision == "F16" else F32
        )
        for name, resource in self.resources.items():
            table[f"{name}::type"] = resource.element
            table[f"{name}::scalar_type"] = Type(resource.element.dtype)
        return table

    @cached_property
    def words(self) -> frozenset[str]:
        return mentioned(self.unit)

    @cached_property
    def grouping(self) -> tuple[int, int, int] | None:
        """The workgroup, or None if any will do."""
        cooperates = self.shared or any(word.startswith(_COOPERATION) for word in self.words)
        return self.workgroup or ((8, 4, 1) if cooperates else None)

    @cached_property
    def stores_everything(self) -> bool:
        """Whether, under the default workload, the frame around the text stores every output."""
        returns = [
            n for n in subtrees(self.unit) if n.data != "function" and any(n.find_data("return"))
        ]
        return self.language != "main" and self.stores_outputs and not returns

    def named(self, role: str) -> list[Resource]:
        return [resource for resource in self.resources.values() if resource.role == role]

    def size_name(self, resource: str, member: str) -> str:
        short = {"width": "w", "height": "h"} if self.language == "dollar" else {}
        return f"{resource}_{short.get(member, member)}"

    @cached_property
    def size_names(self) -> list[str]:
        unit = Extents(1, 1, 1, 1, 1)
        return list(self.sizes(dict.fromkeys(self.resources, unit), None))

    def sizes(
        self, extents: Mapping[str, Extents], workload: tuple[int, ...] | None
    ) -> dict[str, int]:
        """The values of the automatic parameters."""
        values: dict[str, int] = {}
        for name, extent in extents.items():
            stride = extent.width * extent.height * extent.batch
            members = {**extent._asdict(), "slices": extent.slices, "slice_stride": stride}
            values |= {self.size_name(name, member): size for member, size in members.items()}
        outputs = [extents[resource.name] for resource in self.named("output")]
        if workload is None:
            if self.language != "main" and len({(*e[:4], e.slices) for e in outputs}) > 1:
                raise InputError("outputs of different shapes need an explicit workload")
            first = outputs[0]
            across = first.batch if "B" in self.axes else 1
            workload = (first.width * across, first.height * first.depth, first.slices)
        batches = {extents[r.name].batch for r in self.resources.values() if r.is_tensor}
        items = 1 if "B" in self.axes else outputs[0].batch
        if "B" not in self.axes and (batches - {1, items} or {e.batch for e in outputs} != {items}):
            raise InputError(f"the tensors' batch sizes differ: {sorted(batches)}")
        if prod(workload) * items > (1 << 31) - 1024:
            raise InputError(f"a workload of {workload} is past the limit of 2^31 threads")
        names = ("workload_x", "workload_y", "workload_z", "workload_batch")
        return values | dict(zip(names, (*workload, items), strict=True))

    def workgroup_count(self, sizes: Mapping[str, int], workgroup: tuple[int, int, int]) -> int:
        counts = [sizes[f"workload_{axis}"] for axis in "xyz"]
        if self.grouping is None:
            return -(-prod(counts) * sizes["workload_batch"] // workgroup[0])
        groups = (-(-count // size) for count, size in zip(counts, workgroup, strict=True))
        return prod(groups) * sizes["workload_batch"]


def mentioned(unit: Node) -> frozenset[str]:
    return frozenset(map(str, unit.scan_values(bool)))


def components(name: str, parameter: Parameter) -> list[str]:
    """The names of a parameter's scalars."""
    width = parameter.type.width
    return [name] if width == 1 else [f"{name}.{lane}" for lane in "xyzw"[:width]]
