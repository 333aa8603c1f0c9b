"""Units: one fused group, or a chain of them, that a single schedule turns into kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusewright.compiler.fusion import Fusion, Group
from fusewright.core.dtypes import DType
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Unit:
    fusion: Fusion
    storage: dict[Tensor, DType]
    groups: Sequence[Group]

    @cached_property
    def members(self) -> list[Tensor]:
        return [tensor for group in self.groups for tensor in group.members]

    @cached_property
    def writes(self) -> list[Tensor]:
        """A link between stages leaves the kernel only if something else needs it."""
        fusion = self.fusion
        links = [
            link
            for group in self.groups[:-1]
            for link in fusion.writes(group)
            if link in fusion.results or any(g not in self.groups for g in fusion.readers[link])
        ]
        return links + fusion.writes(self.groups[-1])

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Everything it touches, in an order that depends only on its structure."""
        operands = [tensor for group in self.groups for tensor in self.fusion.operands(group)]
        return list(dict.fromkeys([*self.members, *self.fusion.inlined(operands), *self.writes]))

    @cached_property
    def reads(self) -> list[Tensor]:
        own = {*self.members, *self.writes}
        return [tensor for tensor in self.tensors if tensor in self.storage and tensor not in own]

    @cached_property
    def computed(self) -> list[Tensor]:
        outside = set(self.reads)
        return [tensor for tensor in self.tensors if tensor not in outside and tensor.data is None]

    @cached_property
    def operators(self) -> tuple[str, ...]:
        ordered = sorted(self.computed, key=lambda tensor: tensor.depth)
        return tuple(dict.fromkeys(name for tensor in ordered for name in tensor.origins if name))

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """Equal for units that differ only in their constants' values, so need one kernel."""
        position = {tensor: index for index, tensor in enumerate(self.tensors)}
        computed = set(self.computed)

        def describe(tensor: Tensor) -> tuple[Any, ...]:
            what: Any = None
            if tensor.data is not None:
                what = tensor.data.tobytes() if tensor.data.size <= 1 else type(tensor.op).__name__
            elif tensor in computed:
                what = (tensor.op, *(position.get(source) for source in tensor.inputs))
                if isinstance(tensor.op, p.Concat):
                    what += tuple(repr(part.shape) for part in tensor.inputs)
            return what, repr(tensor.shape), tensor.dtype, str(self.storage.get(tensor))

        parts = [
            (position[member], position[concat], index)
            for group in self.groups
            for member, carried in group.parts.items()
            for concat, index in carried
        ]
        sizes = tuple(len(group.members) for group in self.groups)
        written = tuple(position[tensor] for tensor in self.writes)
        return sizes, tuple(parts), written, *map(describe, self.tensors)
