"""The dense stage: a convolution or matrix product whose operands go straight into registers.

A worker, which is a subgroup or a single thread as the atom has it, owns a tile of atoms. Where a
region has fewer tiles than workers, several share one and split k.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusewright.core.dtypes import HostArray
from fusewright.core.extent import Extent, ceil_div
from fusewright.graph import primitives as p
from fusewright.kernels.fragments import Fragments, multiply, split_terms
from fusewright.kernels.interface import Site
from fusewright.kernels.layers import Layer, Nibbles
from fusewright.kernels.tiling import Partials, Stage, batches, spread
from fusewright.lang import maths
from fusewright.lang.indexing import unflatten
from fusewright.lang.values import Value, const, iota, join, splat
from fusewright.lang.writer import Writer

# (tile of columns, chunk, lane) gives, for each atom across, its fragment for each step.
Weights = Callable[[Value, Value, Value], list[list[Value]]]


@dataclass(frozen=True)
class ProductPlan:
    fragments: Fragments
    down: int  # Atoms in a worker's tile, beside `fragments.across`.
    workers: tuple[int, int, int]  # Along k, rows and columns.
    batch: int  # Chunks of k in one pass of the loop.
    unrolled: bool  # Whether a worker's tiles are unrolled too.

    def __str__(self) -> str:
        fragments = self.fragments
        tile = f"{self.down * fragments.atom.m}x{fragments.columns}x{fragments.chunk}"
        workers = "x".join(map(str, self.workers))
        unrolled = " unrolled" * self.unrolled
        return f"{fragments.atom.name} {tile} by {workers} batch {self.batch}{unrolled}"

    def passes(self, depth: Extent) -> Extent:
        return ceil_div(depth, self.fragments.chunk * self.workers[0])


def product(k: Writer, stage: Stage, layer: Layer, weights: Weights, plan: ProductPlan) -> None:
    fragments, region = plan.fragments, stage.region
    atom = fragments.atom
    split, down, across = plan.workers
    lane = k.thread_id() % atom.lanes
    part, first_row, first_column = unflatten(
        k.thread_id() // atom.lanes, (split + 1, down, across)
    )
    partials = Partials(k, stage, split, fragments.width, atom.accumulator) if split > 1 else None
    height = plan.down * atom.m
    row_tiles, column_tiles = -(-region.rows // height), -(-region.channels // fragments.columns)
    for tile in spread(k, first_column, across, column_tiles, plan.unrolled):
        load = partial(weights, maths.minimum(tile, column_tiles - 1))
        for row_tile in spread(k, first_row, down, row_tiles, plan.unrolled):
            top = row_tile * height
            sums = _sums(k, stage, layer, load, plan, top, maths.minimum(part, split - 1), lane)
            with k.batched_stores():
                for i, row_sums in enumerate(sums):
                    for row, columns, value in fragments.results(lane, row_sums):
                        place = top + i * atom.m + row, tile * fragments.columns + columns
                        if partials is None:
                            stage.emit(*place, value, part < split)
                        else:
                            partials.store(part, *place, value, part < split)
    if partials is not None:
        partials.finish(operator.add)


def _sums(
    k: Writer,
    stage: Stage,
    layer: Layer,
    weights: Callable[[Value, Value], list[list[Value]]],
    plan: ProductPlan,
    top: Value,
    part: Value,
    lane: Value,
) -> list[list[Value]]:
    fragments, atom = plan.fragments, plan.fragments.atom
    zero = splat(const(0, atom.accumulator), atom.c.elements)
    sums = [[k.variable(zero) for _ in range(fragments.across)] for _ in range(plan.down)]
    window = layer.window.size if layer.window else ()
    assert layer.weights is not None
    exact_x, exact_weights = (t.dtype.itemsize < 4 for t in (layer.x, layer.weights))

    def left(i: int, tap: Value, start: Value) -> list[Value]:
        def load(row: Value, offset: Value) -> Value:
            index = start + offset
            position = stage.region.position(top + i * atom.m + row)
            if not is_flat:
                return stage.fetch(position, unflatten(tap, window), index, index < layer.depth)
            taps = unflatten(index // layer.depth, window)
            return stage.fetch(
                position, taps, index % layer.depth, index < layer.taps * layer.depth
            )

        return fragments.left(lane, load)

    stride = fragments.chunk * plan.workers[0]
    # Taps get a loop of their own where no chunk straddles two of them.
    is_flat = layer.taps > 1 and (
        layer.depth % stride != 0 or plan.batch > int(layer.depth) // stride
    )
    passes = plan.passes(layer.depth * (layer.taps if is_flat else 1))
    with k.loop(1 if is_flat else layer.taps, unroll=1) as tap:
        for numbers in batches(k, passes, plan.batch):
            chunks = [number * plan.workers[0] + part for number in numbers]
            # Every load comes before the first product, so that all are in flight at once.
            operands = [
                (
                    weights(tap * passes * plan.workers[0] + chunk, lane),
                    [left(i, tap, chunk * fragments.chunk) for i in range(plan.down)],
                )
                for chunk in chunks
            ]
            for right, rows in operands:
                terms = [[split_terms(atom, b, exact_weights) for b in steps] for steps in right]
                for row_sums, steps in zip(sums, rows, strict=True):
                    for step, a in enumerate(steps):
                        a_terms = split_terms(atom, a, exact_x)
                        for total, b in zip(row_sums, terms, strict=True):
                            total.value = multiply(k, atom, a_terms, b[step], total.value)
    return [[total.value for total in row_sums] for row_sums in sums]


def weights_of(
    site: Site, k: Writer, layer: Layer, stage: Stage, plan: ProductPlan, group: Value, strip: Value
) -> Weights:
    """The layer's weights, for the `strip`th run of `region.channels` columns in a group."""
    make = _packed_weights if layer.has_packed_weights else _run_time_weights
    return make(site, k, layer, stage, plan, group, strip)


def _packed_weights(
    site: Site, k: Writer, layer: Layer, stage: Stage, plan: ProductPlan, group: Value, strip: Value
) -> Weights:
    assert layer.weights is not None
    fragments, lanes = plan.fragments, plan.fragments.atom.lanes
    depth, columns = int(layer.taps * layer.depth), int(layer.channels) // layer.groups
    chunks = int(plan.passes(depth)) * plan.workers[0]
    strips = -(-columns // stage.region.channels)
    tiles = -(-stage.region.channels // fragments.columns)
    # Neighbouring threads own neighbouring tiles, and should read neighbouring words.
    tiles_inside = lanes == 1
    is_nibbles = isinstance(layer.weights.op, Nibbles)

    def pack(data: HostArray) -> HostArray:
        by_column = data.T if isinstance(layer.result.op, p.MatMul) else data
        grouped = by_column.reshape(layer.groups, columns, depth)
        padded = _padded(grouped, (layer.groups, strips * stage.region.channels, depth))
        split = padded.reshape(layer.groups * strips, stage.region.channels, depth)
        whole = _padded(split, (len(split), tiles * fragments.columns, chunks * fragments.chunk))
        ordered = fragments.packed(whole.swapaxes(1, 2))
        if is_nibbles:
            low, high = np.split(ordered, 2, -1)
            ordered = low & 15 | high << 4
        return np.ascontiguousarray(np.moveaxis(ordered, 1, 4) if tiles_inside else ordered)

    array = site.packed(layer.weights, pack)
    loads = fragments.loads
    width = fragments.atom.b.elements * fragments.steps // loads
    panel = (group * strips + strip) * tiles * chunks * loads * fragments.across

    def load(tile: Value, chunk: Value, lane: Value) -> list[list[Value]]:
        def vector(number: int, j: int) -> Value:
            within = (chunk * loads + number) * fragments.across + j
            if tiles_inside:
                start = panel + within * tiles + tile
            else:
                start = (panel + tile * chunks * loads * fragments.across + within) * lanes + lane
            if not is_nibbles:
                return array.load(start * width + iota(width))
            pairs = array.load(start * (width // 2) + iota(width // 2))
            return join([(pairs << 28) >> 28, pairs >> 4])

        return [
            [step for number in range(loads) for step in fragments.by_step(vector(number, j))]
            for j in range(fragments.across)
        ]

    return load


def _padded(data: HostArray, shape: Sequence[int]) -> HostArray:
    widths = [(0, want - have) for want, have in zip(shape, data.shape, strict=True)]
    return np.pad(data, widths) if np.any(widths) else data


def _run_time_weights(
    site: Site, k: Writer, layer: Layer, stage: Stage, plan: ProductPlan, group: Value, strip: Value
) -> Weights:
    assert layer.weights is not None
    fragments, region, source = plan.fragments, stage.region, site.source(layer.weights)

    def load(tile: Value, chunk: Value, lane: Value) -> list[list[Value]]:
        def element(offset: Value, column: Value) -> Value:
            index = chunk * fragments.chunk + offset
            channel = region.channel + tile * fragments.columns + column
            valid = (index < layer.taps * layer.depth) & (channel < region.channel_end)
            if isinstance(layer.result.op, p.Conv):
                return source.load((channel, *unflatten(index, source.shape[1:])), valid, 0)
            batch = region.origin[:-1] if layer.is_batched else ()
            return source.load((*batch, index, channel), valid, 0)

        return [fragments.right(lane, j, element) for j in range(fragments.across)]

    return load
