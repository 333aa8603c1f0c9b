"""Textures as storage for linear memory, so that no template knows about them.

Texel `t` of a texture of size (W, H, D) lies at (t % W, t // W % H, t // (W * H)) and holds
elements `4 * t` to `4 * t + 3`. `lower_textures` turns accesses to such memory into:

    texel_load    result: four lanes of `texel_dtype`    operands: x, y, z, mask
    texel_store                                          operands: x, y, z, mask, four lanes
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from fusewright.core.dtypes import F32, I32, U32, DType, register_dtype
from fusewright.core.errors import KernelError
from fusewright.core.extent import ceil_div
from fusewright.core.program import Texture
from fusewright.core.target import Target
from fusewright.lang import affine
from fusewright.lang.ir import Function, Memory, Statement, all_statements
from fusewright.lang.values import (
    Value,
    bitcast,
    cast,
    const,
    join,
    leaf,
    rebuild,
    select,
    splat,
    walk,
)

_ROW_TEXELS = 256  # Texture caches hold squares, so rows are kept short.


def texel_dtype(texture: Texture) -> DType:
    """The type of the lanes that the hardware converts texels to and from."""
    return F32 if texture.normalized else {"f": F32, "i": I32, "u": U32}[texture.dtype.kind]


def fits(texture: Texture, target: Target) -> bool:
    limits = dict(target.texture_limits).get(texture.kind, (0, 0, 0))
    has_format = texture.dtype.itemsize <= (1 if texture.normalized else 4)
    return has_format and all(0 < n <= most for n, most in zip(texture.size, limits, strict=True))


def texture_for(kind: Any, dtype: DType, elements: int, target: Target) -> Texture | None:
    """A texture with room for the elements, or None if the target has none so large."""
    widest, tallest, deepest = dict(target.texture_limits).get(kind, (1, 1, 1))
    texels = max(ceil_div(elements, 4), 1)
    width = texels if kind == "buffer" else min(_ROW_TEXELS, widest, texels)
    while ceil_div(texels, width) > tallest * deepest and 2 * width <= widest:
        width *= 2
    rows = ceil_div(texels, width)
    height = rows if kind == "2d" else min(rows, tallest, max(16, ceil_div(rows, deepest)))
    texture = Texture(kind, dtype, (int(width), int(height), int(ceil_div(rows, height))))
    return texture if dtype.kind != "b" and fits(texture, target) else None


def texture_bytes(texture: Texture) -> int:
    return prod(texture.size) * 4 * texture.dtype.itemsize


def obstacle(function: Function, memory: Memory, texture: Texture) -> str | None:
    """Why this kernel needs the memory to be a buffer instead, if it does."""
    accesses = [s for s in all_statements(function.body) if s.subject is memory]
    kinds = {access.op.removeprefix("texel_") for access in accesses}
    if not kinds <= {"load", "store"}:
        return "only loads and stores reach a texture"
    if len(kinds) == 2:
        return "a kernel may read a texture or write it, but not both"
    if "store" in kinds and texture.sampled:
        return "a sampled texture is read-only"
    for access in (access for access in accesses if access.op in kinds):
        value = (access.results or access.operands)[-1]
        if not _is_native(texture, value.dtype) and texture.dtype.itemsize != 4:
            return f"its texels hold {texture.dtype}, not {value.dtype}"
        if access.op == "store" and value.width % _per_texel(texture, value.dtype):
            return "a store must cover whole texels"
    return None


def lower_textures(function: Function) -> Function:
    textured = {memory: memory.texture for memory in function.memories if memory.texture}
    for memory, texture in textured.items():
        if reason := obstacle(function, memory, texture):
            raise KernelError(f"'{memory.name}' cannot be a texture: {reason}")
    return replace(function, body=_Lowering().block(function.body)) if textured else function


def _is_native(texture: Texture, dtype: DType) -> bool:
    """Whether an element is a lane. Otherwise the texel's bits are reinterpreted."""
    return dtype == texture.dtype or (texture.normalized and dtype.kind == "f")


def _per_texel(texture: Texture, dtype: DType) -> int:
    return 4 if _is_native(texture, dtype) else 16 // dtype.itemsize


def _coordinates(texture: Texture, texel: Value) -> tuple[Value, Value, Value]:
    width, height, depth = texture.size
    if height * depth == 1:
        return texel, const(0), const(0)
    x, row = affine.remainder(texel, const(width)), affine.divide(texel, const(width))
    if depth == 1:
        return x, row, const(0)
    return x, affine.remainder(row, const(height)), affine.divide(row, const(height))


class _Lowering:
    def __init__(self) -> None:
        self.new: dict[Value, Value] = {}
        self.count = 0

    def value(self, root: Value) -> Value:
        new = self.new
        for x in walk([root]) if root not in new else ():
            if x not in new:
                changed = any(new[arg] is not arg for arg in x.args)
                new[x] = splat(rebuild(x, [new[a] for a in x.args]), x.width) if changed else x
        return new[root]

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        lowered: list[Statement] = []
        for old in body:
            operands = tuple(map(self.value, old.operands))
            statement = replace(old, operands=operands, bodies=tuple(map(self.block, old.bodies)))
            if old.op in ("load", "store") and (texture := old.subject.texture):
                lowered += (self._load if old.op == "load" else self._store)(statement, texture)
            else:
                lowered.append(statement)
        return lowered

    def _load(self, load: Statement, texture: Texture) -> list[Statement]:
        [result], (index, mask, fill) = load.results, load.operands
        dtype, width = result.dtype, result.width
        step = _per_texel(texture, dtype)
        first, fetches = affine.divide(index, const(step)), []
        for number in range(max(width // step, 1)):
            self.count += 1
            texel = leaf(f"texel{self.count}", texel_dtype(texture), 4, scope=result.scope)
            where = (*_coordinates(texture, first + number), mask)
            fetches.append(Statement("texel_load", (texel,), where, load.subject))
        lanes = join([fetch.results[0] for fetch in fetches])
        is_native = _is_native(texture, dtype)
        lanes = lanes if is_native else bitcast(lanes, dtype)
        lanes = cast(lanes, register_dtype(dtype))
        chosen, offset = lanes[:width], affine.remainder(index, const(step))
        for start in range(width, step, width):
            chosen = select(offset == start, lanes[start : start + width], chosen)
        chosen = splat(select(mask, chosen, cast(fill, chosen.dtype)), width)
        # The lanes are exact already, so widening them need not round first.
        self.new[cast(result, chosen.dtype)], self.new[result] = chosen, cast(chosen, dtype)
        return fetches

    def _store(self, store: Statement, texture: Texture) -> list[Statement]:
        index, mask, value = store.operands
        step, register = _per_texel(texture, value.dtype), texel_dtype(texture)
        # Widening rounds to the stored type, which some drivers would do by truncating.
        lanes = (cast if _is_native(texture, value.dtype) else bitcast)(value, register)
        first = affine.divide(index, const(step))
        return [
            Statement(
                "texel_store",
                (),
                (*_coordinates(texture, first + at // 4), mask, splat(lanes[at : at + 4], 4)),
                store.subject,
            )
            for at in range(0, lanes.width, 4)
        ]
