"""Which tensors live in textures, on targets that ask for them.

Kernels are traced for buffers. A tensor moves to a texture if it fits one and every kernel that
touches it can use one; those kernels are then printed again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusewright.compiler.memory import Lifetime
from fusewright.core.dtypes import DType
from fusewright.core.program import Buffer, Kernel, Texture
from fusewright.core.target import Target
from fusewright.dialects import Printed
from fusewright.graph.tensor import Tensor
from fusewright.lang.ir import Function
from fusewright.lang.textures import obstacle, texture_bytes, texture_for


@dataclass
class Variants:
    """A traced kernel, which can be printed with textures in place of some of its buffers."""

    function: Function
    printed: Printed
    emit: Callable[[Function], Printed]
    _kernels: dict[tuple[Texture | None, ...], Kernel] = field(default_factory=dict)

    def kernel(self, textures: Sequence[Texture | None]) -> Kernel:
        """`textures` has an entry for each parameter."""
        key, plain = tuple(textures), self.printed
        if not any(key):
            return plain.kernel
        if key not in self._kernels:
            for memory, parameter, texture in zip(
                plain.memories, plain.kernel.parameters, key, strict=True
            ):
                memory.texture = texture and replace(texture, sampled=not parameter.writes)
            printed = self.emit(self.function)
            for memory in plain.memories:
                memory.texture = None
            by_memory = dict(zip(printed.memories, printed.kernel.parameters, strict=True))
            parameters = tuple(by_memory[memory] for memory in plain.memories)
            self._kernels[key] = replace(printed.kernel, parameters=parameters)
        return self._kernels[key]


def choose_textures(
    launches: Sequence[tuple[Variants, Sequence[Tensor | None]]],
    candidates: Mapping[Tensor, DType],
    target: Target,
) -> dict[Tensor, Texture]:
    """A launch lists the tensor behind each parameter; `candidates` gives their stored dtypes."""
    if not target.texture_storage:
        return {}
    chosen = {
        tensor: texture
        for tensor, dtype in candidates.items()
        if isinstance(tensor.size, int)
        and (texture := texture_for(target.texture_storage, dtype, tensor.size, target))
    }
    for variants, tensors in launches:
        room = target.max_textures
        for memory, tensor in zip(variants.printed.memories, tensors, strict=True):
            if tensor in chosen:
                if room and not obstacle(variants.function, memory, chosen[tensor]):
                    room -= 1
                else:
                    del chosen[tensor]
    return chosen


def share_textures(
    textures: Mapping[Tensor, Texture], lifetimes: Mapping[Tensor, Lifetime]
) -> Iterator[tuple[Buffer, list[Tensor]]]:
    """Each texture to allocate, and the tensors that take turns in it."""
    turns: dict[Texture, list[list[Tensor]]] = defaultdict(list)
    for tensor in sorted(textures, key=lambda tensor: lifetimes[tensor].first):
        alike = turns[textures[tensor]]
        free = [users for users in alike if lifetimes[users[-1]].last < lifetimes[tensor].first]
        if free:
            free[0].append(tensor)
        else:
            alike.append([tensor])
    shared = [(texture, users) for texture, alike in turns.items() for users in alike]
    for number, (texture, users) in enumerate(shared):
        yield Buffer(f"texture{number}", "scratch", texture_bytes(texture), texture=texture), users
