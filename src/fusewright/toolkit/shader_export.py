"""A shader as source text for other people's host code, with the table of how to bind it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, NamedTuple

from fusewright.core.dtypes import F16
from fusewright.core.errors import KernelError
from fusewright.core.program import Kernel, Scalar
from fusewright.core.target import Target
from fusewright.dialects.metal import Interface
from fusewright.frontends.shader.describe import choice
from fusewright.frontends.shader.snippet import Snippet, components
from fusewright.frontends.shader.translate import exported
from fusewright.kernels.custom import make_portable
from fusewright.runtimes.base import pack_scalars

_DIALECTS = {
    "cuda": "cuda", "metal": "metal", "opencl": "opencl", "webgpu": "wgsl", "wgsl": "wgsl",
    "gles": "glsl", "glsl": "glsl", "cpu": "c", "c": "c",
}  # fmt: skip
_ENTRIES = {"metal": "ComputeFunction", "opencl": "main_function"}


class Slot(NamedTuple):
    """`kind` is "buffer", "uniforms", or a kind of texture such as "texture_2d_array"."""

    name: str
    kind: str
    index: int  # type: ignore[assignment]
    access: str


@dataclass(frozen=True)
class Export:
    """`kernel` has the same facts in the form that Fusewright's own runtimes load."""

    source: str = field(repr=False)
    entry: str
    workgroup: tuple[int, int, int]
    bindings: tuple[Slot, ...]
    scalars: tuple[Scalar, ...]
    scalar_bytes: int
    kernel: Kernel = field(repr=False)
    values: Callable[..., Mapping[str, Any]] = field(repr=False)

    def pack(self, *shapes: tuple[int, ...]) -> bytes:
        """The block of scalars, from the shader's present parameters and its inputs' shapes."""
        values = self.values(*shapes)
        if absent := [scalar.name for scalar in self.scalars if scalar.name not in values]:
            raise KernelError(f"{', '.join(absent)} depend on the inputs: pass their shapes")
        return pack_scalars(self.kernel, [values[scalar.name] for scalar in self.scalars])


def export(
    snippet: Snippet, target: str | Target, values: Callable[..., Mapping[str, Any]], **metal: Any
) -> Export:
    name = target.dialect if isinstance(target, Target) else target
    name = choice("target", name, _DIALECTS)
    dialect = import_module(f"fusewright.dialects.{name}")
    chosen = target if isinstance(target, Target) else dialect.TARGET
    if metal and name != "metal":
        raise KernelError(f"only Metal takes the options {', '.join(metal)}")
    function = make_portable(exported(snippet, chosen), chosen)
    options = [_interface(snippet, **metal)] if name == "metal" else []
    printer = dialect.PRINTER(function, chosen, {}, *options)
    printer.name = _ENTRIES.get(name, printer.name)
    printed = printer.print()
    kernel = printed.kernel
    slots = [
        Slot(
            memory.name,
            f"texture_{memory.texture.kind}" if memory.texture else "buffer",
            parameter.slot,
            "read" if memory.space != "output" else "read_write" if parameter.reads else "write",
        )
        for memory, parameter in zip(printed.memories, kernel.parameters, strict=True)
    ]
    if options and kernel.scalars:
        slots.append(Slot("U", "uniforms", printer.uniform_slot, "read"))
    pairs = zip(kernel.scalars, printed.scalars, strict=True)
    scalars = tuple(replace(scalar, name=str(value.data)) for scalar, value in pairs)
    return Export(
        kernel.source, kernel.name, kernel.workgroup, tuple(slots), scalars, kernel.scalar_bytes,
        kernel, values,
    )  # fmt: skip


def _interface(
    snippet: Snippet,
    binding: str = "direct",
    scalars: str = "vec4",
    first_buffer: int = 0,
    first_texture: int = 0,
    **others: Any,
) -> Interface:
    for name in others:
        choice(
            "option", name, dict.fromkeys(("binding", "scalars", "first_buffer", "first_texture"))
        )
    if not all(
        isinstance(first, int) and 0 <= first < 128 for first in (first_buffer, first_texture)
    ):
        raise KernelError("the first buffer and texture indices must be from 0 to 127")
    halves = [n for n, parameter in snippet.parameters.items() if parameter.type.dtype == F16]
    return Interface(
        choice("binding mode", binding, {mode: mode for mode in ("direct", "argument_buffer")}),
        choice("scalar layout", scalars, {layout: layout for layout in ("vec4", "fields")}),
        first_buffer,
        first_texture,
        keeps_scalars=True,
        halves=frozenset(p for name in halves for p in components(name, snippet.parameters[name])),
        constant_space=frozenset(
            f"{n}_buffer" for n, r in snippet.resources.items() if r.constant_space
        ),
    )
