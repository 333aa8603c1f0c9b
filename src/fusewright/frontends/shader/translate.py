"""From a snippet to kernel IR, and to the kernel that other people's host code binds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fusewright.core.dtypes import I32, DType, register_dtype
from fusewright.core.program import Texture
from fusewright.core.target import Target
from fusewright.frontends.shader.dollar import DollarTranslator
from fusewright.frontends.shader.errors import ShaderError
from fusewright.frontends.shader.frame import Frame, native_threads, sizes_of
from fusewright.frontends.shader.selectors import SelectorTranslator
from fusewright.frontends.shader.snippet import STORAGES, Resource, Snippet, components
from fusewright.frontends.shader.storage import Axes, Grid, Sliced, Texels
from fusewright.lang.affine import INDEX_MAX
from fusewright.lang.arrays import Array
from fusewright.lang.ir import Function
from fusewright.lang.values import Value, leaf
from fusewright.lang.writer import Writer

# What an object's name ends with in the binding table, by its kind of texture.
_MEMBERS = {
    None: "buffer", "2d": "image2d", "2d_array": "image2d_array", "3d": "image3d",
    "buffer": "image_buffer",
}  # fmt: skip


@contextmanager
def depth_checked() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ShaderError("the shader nests too deeply, or an expression is too long") from None


def translate(frame: Frame) -> None:
    with depth_checked():
        is_dollar = frame.snippet.language == "dollar"
        (DollarTranslator if is_dollar else SelectorTranslator)(frame).translate()
    frame.k.locate = None


class Uniforms:
    """Scalar arguments by name. Each exists from its first mention."""

    def __init__(self, snippet: Snippet) -> None:
        self.sizes = set(snippet.size_names)
        self.leaves: dict[str, Value] = {}

    def __call__(self, name: str, dtype: DType) -> Value:
        if name not in self.leaves:
            self.leaves[name] = leaf(
                name, dtype, bounds=(0, INDEX_MAX) if name in self.sizes else None
            )
        return self.leaves[name]

    def finish(self, k: Writer, header: str) -> Function:
        scalars = [self.leaves[name] for name in sorted(self.leaves)]
        return replace(k.finish([header]), scalars=scalars)


def argument(k: Writer, name: str, dtype: DType, space: Any) -> Array:
    """A buffer whose size is known only at run time."""
    array = k.buffer(name, dtype, INDEX_MAX // dtype.itemsize, space)
    array.memory.name = name
    return array


def texture_of(resource: Resource, size: tuple[int, int, int]) -> Texture:
    kind = STORAGES[resource.storage]
    return Texture(kind, resource.dtype, size, resource.sampled, resource.normalized)


def exported(snippet: Snippet, target: Target) -> Function:
    """Tensors lie in slices of four channels, every resource has a slot, and nothing is checked."""
    k, uniforms = Writer("shader", target, snippet.grouping or (8, 4, 1)), Uniforms(snippet)
    roles = ["input", "output", "object", "parameter"]
    grids: dict[str, Grid] = {}
    for resource in sorted(
        snippet.resources.values(),
        key=lambda r: (r.storage == "buffer", roles.index(r.role), "" if r.is_tensor else r.name),
    ):
        kind = STORAGES[resource.storage] if target.texture_limits else None
        space = "output" if resource.writable else "input"
        array = argument(k, f"{resource.name}_{_MEMBERS[kind]}", resource.dtype, space)
        array.memory.always_bound = True
        common = resource, sizes_of(snippet, resource.name, Axes(), uniforms), Axes(), False
        if kind is not None:
            array.memory.texture = texture_of(resource, (1, 1, 1))
        grids[resource.name] = Texels(*common, k, array.memory) if kind else Sliced(*common, array)
    if snippet.language == "dollar":
        for name, parameter in snippet.parameters.items():
            if parameter.length is None and name not in snippet.inlined:
                for part in components(name, parameter):
                    uniforms(part, register_dtype(parameter.type.dtype))
        for axis in "xyz":
            uniforms(f"workload_{axis}", I32)
    translate(Frame(k, snippet, uniforms, grids, native_threads(k)))
    function = uniforms.finish(k, "Exported shader")
    return replace(function, relaxed=snippet.language == "dollar" and snippet.precision != "F32")
