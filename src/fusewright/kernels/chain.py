"""Chains: one or more layers in one kernel, with their links in shared memory.

A workgroup computes one tile of the last layer, and of each earlier layer what that tile needs,
halo included. An inverted residual block, a bottleneck or a squeeze-and-excite thus runs without
its wide tensors ever reaching memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from fusewright.core.dtypes import register_dtype
from fusewright.core.extent import product as extent_product
from fusewright.kernels import serial
from fusewright.kernels.geometry import ChainPlan, Geometry, tile_dtype, tile_pitch
from fusewright.kernels.interface import Context, Schedule, Site, Source
from fusewright.kernels.layers import Layer
from fusewright.kernels.norm_stage import NormPlan, is_worth_staging, norm
from fusewright.kernels.planning.chains import plans
from fusewright.kernels.product import ProductPlan, product, weights_of
from fusewright.kernels.tiling import Region, Stage
from fusewright.kernels.window import window
from fusewright.lang import maths
from fusewright.lang.arrays import Array
from fusewright.lang.indexing import Coords, flatten, inside, reshape_coords, unflatten
from fusewright.lang.values import TRUE, Operand, Value, cast, const, select


def chain_schedules(layers: tuple[Layer, ...], context: Context) -> Iterator[Schedule]:
    norms = [layer for layer in layers if layer.kind == "norm"]
    if not all(is_worth_staging(layer, layers, context) for layer in norms):
        return
    if len(layers) > 1 and not _can_chain(layers):
        return
    if context.target.is_serial:
        yield from serial.schedules(layers, context, context.moved_bytes)
        return
    for microseconds, plan in plans(layers, context):
        yield Schedule(str(plan), microseconds, partial(build_chain, plan, context))


def _can_chain(layers: Sequence[Layer]) -> bool:
    for position, layer in enumerate(layers):
        later = layers[position + 1 :]
        if layer.around.is_reread and not (
            any(other.kind == "dense" for other in later) and all(map(_keeps_positions, later))
        ):
            return False
        if layer.around.is_stored and not all(map(_partitions_input, later)):
            return False
    return all(layer.can_chain for layer in layers)


def _keeps_positions(layer: Layer) -> bool:
    """Whether the input region of a tile includes the tile's own positions."""
    return layer.window is None or all(
        stride == 1 and 0 <= before < span
        for stride, before, span in zip(
            layer.window.stride, layer.window.before, layer.window.span, strict=True
        )
    )


def _partitions_input(layer: Layer) -> bool:
    """Whether tiles, scaled by the stride, cover the input and lie inside their input regions."""
    if layer.window is None:
        return True
    window = layer.window
    axes = zip(window.stride, window.before, window.span, layer.outer, layer.x.shape, strict=False)
    return all(
        0 <= before <= span - stride and outputs * stride >= extent
        for stride, before, span, outputs, extent in axes
    )


@dataclass(frozen=True)
class _Tile:
    array: Array
    region: Region
    pitch: int

    @cached_property
    def _start(self) -> Value:
        return flatten((*self.region.origin, self.region.channel), (*self.region.size, self.pitch))

    def load(self, position: Coords, channel: Operand, mask: Operand, fill: Operand) -> Value:
        index = flatten((*position, channel), (*self.region.size, self.pitch)) - self._start
        return self.array.load(index, mask, fill)


def build_chain(plan: ChainPlan, context: Context, site: Site) -> None:
    geometry = plan.geometry
    k = site.kernel("_".join(layer.kind for layer in geometry.layers), plan.threads, plan.prefetch)
    *tile, group, strip = unflatten(k.workgroups(extent_product(geometry.counts)), geometry.counts)
    held = None
    regions = _regions(geometry, tile, group, strip)
    for position, (layer, region) in enumerate(zip(geometry.layers, regions, strict=True)):
        if held is None:
            fetch = partial(_fetch_input, site.source(layer.x), layer, region, group)
        else:
            fetch = partial(_fetch_held, held, layer, geometry.whole)
        following = geometry.layers[position + 1] if position + 1 < len(regions) else None
        if following is not None:
            dtype = tile_dtype(layer, context)
            pitch = tile_pitch(region.channels, dtype, context)
            held = _Tile(k.shared(f"tile{position}", dtype, region.rows * pitch), region, pitch)
            if layer.around.link is not None:
                site.keep(layer.around.link, partial(_read_link, held, layer))
        is_sliced = not any(later.kind == "dense" for later in geometry.layers[position + 1 :])
        owns = partial(_owns, geometry, position, tile, TRUE if is_sliced else strip == 0)
        stage = Stage(region, fetch, partial(_emit, site, layer, region, following, held, owns))
        step = plan.stages[position]
        if isinstance(step, ProductPlan):
            weights = weights_of(
                site, k, layer, stage, step, group, strip if is_sliced else const(0)
            )
            product(k, stage, layer, weights, step)
        elif isinstance(step, NormPlan):
            norm(k, stage, layer, step)
        else:
            window(k, site, stage, layer, step)
        if following is not None:
            k.barrier()
            assert held is not None
            k.seal(held.array)


def _regions(geometry: Geometry, tile: Sequence[Value], group: Value, strip: Value) -> list[Region]:
    last = geometry.layers[-1]
    per_group = last.channels // geometry.counts[-2]
    origin = [index * size for index, size in zip(tile, geometry.tile, strict=True)]
    channel, end = group * per_group + strip * geometry.columns, (group + 1) * per_group
    regions = []
    stages = zip(geometry.layers, geometry.spaces, geometry.extents, strict=True)
    for layer, space, (size, channels) in reversed(list(stages)):
        origin = [
            const(0) if whole else at for at, whole in zip(origin, geometry.whole, strict=True)
        ]
        regions.append(Region(space, tuple(origin), size, channel, channels, end))
        if layer.window is not None and len(regions) < len(geometry.layers):
            origin = layer.window.at(origin, [0] * len(origin))
        if layer.kind == "dense":
            channel, end = const(0), cast(layer.depth, channel.dtype)
    return regions[::-1]


def _fetch_input(
    source: Source,
    layer: Layer,
    region: Region,
    group: Value,
    position: Coords,
    tap: Coords,
    channel: Value,
    mask: Operand,
) -> Value:
    if layer.kind == "dense":
        channel = channel + group * layer.depth
    if layer.window is None:  # Positions outside are dropped later, so any valid one will do.
        position = [maths.clamp(at, 0, n - 1) for at, n in zip(position, region.space, strict=True)]
    coords: Coords = reshape_coords(position, region.space, layer.outer)
    if layer.window is not None:
        coords = layer.window.at(coords, tap)
        mask = inside(coords, source.shape[:-1]) & mask
    return source.load((*coords, channel), mask, layer.fill)


def _fetch_held(
    tile: _Tile,
    layer: Layer,
    whole: Sequence[bool],
    position: Coords,
    tap: Coords,
    channel: Value,
    mask: Operand,
) -> Value:
    if layer.window is not None:
        position = layer.window.at(position, tap)
        for at, extent, is_whole in zip(position, tile.region.size, whole, strict=True):
            mask = (inside([at], [extent]) if is_whole else TRUE) & mask
    return tile.load(position, channel, mask, layer.fill)


def _read_link(
    tile: _Tile, layer: Layer, coords: Coords, mask: Value, fill: Operand | None
) -> Value:
    assert layer.around.link is not None
    position = reshape_coords(coords[:-1], layer.around.link.shape[:-1], tile.region.space)
    return tile.load(position, coords[-1], mask, 0 if fill is None else fill)


def _owns(
    geometry: Geometry, stage: int, tile: Sequence[Value], owns_channels: Value, position: Coords
) -> Value:
    """Several workgroups may compute an element of an earlier stage, but only one stores it."""
    owned = owns_channels
    for axis, (at, index, size) in enumerate(zip(position, tile, geometry.tile, strict=True)):
        for later in geometry.layers[stage + 1 :]:
            size *= later.window.stride[axis] if later.window else 1
        if not geometry.whole[axis]:
            owned = owned & inside([-index * size + at], [size])
    return owned


def _emit(
    site: Site,
    layer: Layer,
    region: Region,
    following: Layer | None,
    tile: _Tile | None,
    owns: Callable[[Coords], Value],
    row: Value,
    column: Value,
    value: Value,
    mask: Operand,
) -> None:
    position, channel = region.position(row), region.channel + column
    owned = (row < region.rows) & (column < region.channels) & (channel < region.channel_end) & mask
    in_tensor = inside(position, region.space)
    if layer.kind != "copy":
        coords = (*reshape_coords(position, region.space, layer.outer), channel)
        results = site.finish_element(layer.result, coords, value, owned & in_tensor)
        if (link := layer.around.link) is not None:
            value = results[link]
            if layer.around.is_stored:
                index = flatten(coords, layer.result.shape)
                site.array(link, writes=True).store(
                    index, value, owned & in_tensor & owns(position)
                )
    if following is not None and tile is not None:
        if following.window is not None:
            value = select(in_tensor, value, cast(following.fill, register_dtype(value.dtype)))
        tile.array.store(row * tile.pitch + column, value, owned)
