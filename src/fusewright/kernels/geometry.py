"""The geometry of a chain: given the last stage's tile, what each earlier stage has to compute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TypeAlias

from fusewright.core.dtypes import DType
from fusewright.core.extent import Extent, Shape, ceil_div, hint, product, same_shape
from fusewright.kernels.interface import Context
from fusewright.kernels.layers import Layer
from fusewright.kernels.norm_stage import NormPlan
from fusewright.kernels.product import ProductPlan
from fusewright.kernels.window import WindowPlan

StagePlan: TypeAlias = ProductPlan | WindowPlan | NormPlan


@dataclass(frozen=True)
class Geometry:
    """`spaces` holds each stage's outer extents as they are tiled: its own, or all in one axis."""

    layers: tuple[Layer, ...]
    spaces: tuple[Shape, ...]
    tile: tuple[int, ...]
    columns: int

    @cached_property
    def whole(self) -> tuple[bool, ...]:
        return whole_axes(self.spaces, self.tile)

    @cached_property
    def counts(self) -> tuple[Extent, ...]:
        """Workgroups along each outer axis, then the groups of channels and the strips in each."""
        last = self.layers[-1]
        groups = last.groups if last.kind == "dense" else 1
        outer = (ceil_div(n, size) for n, size in zip(self.spaces[-1], self.tile, strict=True))
        return *outer, groups, ceil_div(last.channels // groups, self.columns)

    @cached_property
    def workgroups(self) -> int:
        return prod(map(hint, self.counts))

    @cached_property
    def extents(self) -> tuple[tuple[tuple[int, ...], int], ...]:
        """Each stage's box and channels."""
        boxes = stage_boxes(self.layers, self.spaces, self.tile)
        return tuple(zip(boxes, stage_channels(self.layers, self.columns), strict=True))


def whole_axes(spaces: Sequence[Shape], tile: tuple[int, ...]) -> tuple[bool, ...]:
    """The axes that one tile covers. These need no halo."""
    return tuple(
        all(isinstance(extent, int) for extent in extents) and size >= extents[-1]
        for size, *extents in zip(tile, *spaces, strict=True)
    )


def stage_boxes(
    layers: Sequence[Layer], spaces: Sequence[Shape], tile: tuple[int, ...]
) -> list[tuple[int, ...]]:
    whole, size, boxes = whole_axes(spaces, tile), tile, []
    for layer, space in zip(reversed(layers), reversed(spaces), strict=True):
        axes = zip(space, size, whole, strict=True)
        size = tuple(hint(extent) if is_whole else n for extent, n, is_whole in axes)
        boxes.append(size)
        if layer.window is not None and len(boxes) < len(layers):
            steps = zip(size, layer.window.stride, layer.window.span, strict=True)
            size = tuple((count - 1) * stride + span for count, stride, span in steps)
    return boxes[::-1]


def stage_channels(layers: Sequence[Layer], columns: int) -> list[int]:
    channels = [columns]
    for layer in layers[:0:-1]:
        channels.append(hint(layer.depth) if layer.kind == "dense" else channels[-1])
    return channels[::-1]


@dataclass(frozen=True)
class ChainPlan:
    geometry: Geometry
    threads: int
    stages: tuple[StagePlan, ...]
    prefetch: int = 0

    def __str__(self) -> str:
        tile = "x".join(map(str, (*self.geometry.tile, self.geometry.columns)))
        layers = zip(self.geometry.layers, self.stages, strict=True)
        stages = "; ".join(f"{layer.kind} {plan}" for layer, plan in layers)
        return f"tile {tile}, {self.threads} threads, prefetch {self.prefetch}: {stages}"


def flat_spaces(layers: Sequence[Layer]) -> tuple[Shape, ...] | None:
    """Positions as one axis, which wastes least. Only the first stage can then have a window."""
    if any(layer.window is not None for layer in layers[1:]) or layers[0].is_batched:
        return None
    return ((product(layers[-1].outer),),) * len(layers)


def box_spaces(layers: Sequence[Layer]) -> tuple[Shape, ...] | None:
    """Positions on their own axes. A stage without a window adopts its neighbour's."""
    space = next((layer.x.shape[:-1] for layer in layers if layer.window), layers[0].outer)
    spaces = []
    for layer in layers:
        if layer.window is not None:
            if not same_shape(space, layer.x.shape[:-1]):
                return None
            space = layer.outer
        spaces.append(space)
    return tuple(spaces)


def tile_dtype(layer: Layer, context: Context) -> DType:
    """How a stage's result is held for the next one."""
    return context.storage(layer.result if layer.around.link is None else layer.around.link)


def tile_pitch(channels: int, dtype: DType, context: Context) -> int:
    """Elements between rows. Two rows' worth of fragments should cover all 32 banks."""
    nbytes = channels * dtype.itemsize
    if nbytes <= 64:
        return channels if nbytes < 16 else -(-nbytes // 16) * 16 // dtype.itemsize
    if context.target.atoms:
        return (-(-(nbytes - 64) // 128) * 128 + 64) // dtype.itemsize
    return (-(-nbytes // 16) | 1) * 16 // dtype.itemsize


def tile_bytes(geometry: Geometry, context: Context) -> int:
    total = 0
    for layer, (size, channels) in zip(geometry.layers[:-1], geometry.extents, strict=False):
        dtype = tile_dtype(layer, context)
        total += -(-prod(size) * tile_pitch(channels, dtype, context) * dtype.itemsize // 64) * 64
    return total
