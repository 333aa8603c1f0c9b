"""Estimates in cycles, for a core that starts two multiply-adds and two loads in each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import prod

from fusewright.core.extent import hint
from fusewright.kernels.serial.boxes import run_axis
from fusewright.kernels.serial.channelwise import UNROLLED_TAPS
from fusewright.kernels.serial.dense import arithmetic
from fusewright.kernels.serial.dots import line_of
from fusewright.kernels.serial.layout import Chain, Layout
from fusewright.kernels.serial.stages import Step, may_wrap

CYCLES_PER_US = 3000
_LATENCY = 4
_L1_BYTES = 24 << 10  # The parts of the caches that one kernel can count on.
_L2_BYTES = 512 << 10
_L2_BYTES_PER_CYCLE = 48
_FAR_BYTES_PER_CYCLE = 14
_CODE_CYCLES = 0.004  # Favours the shorter of two equally fast loops.


@dataclass(frozen=True)
class Work:
    """A stage, apart from its tiling."""

    kind: str
    registers: int
    rows: int  # Taps of all axes but the last.
    taps: int  # Of the last axis.
    stride: int
    dilation: int
    steps: int  # Of depth.
    is_masked: bool  # Its first and last positions' loads have conditions.
    weight_bytes: int  # Of one vector of weights.
    prologue: int
    epilogue: int
    needs_panel: bool
    outputs: int  # Of a `dots` stage, whose steps are whole vectors.


def describe(chain: Chain, n: int) -> Work:
    layer, width = chain.layers[n], chain.channels[n].width
    window = layer.window if layer.kind != "copy" else None
    taps, stride, dilation = (
        (window.size[-1], window.stride[-1], window.dilation[-1]) if window else (1, 1, 1)
    )
    steps, weight_bytes = 1, 4 * width * (layer.weights is not None)
    if layer.kind == "dense":
        how = arithmetic(layer, chain.target)
        steps, weight_bytes = (
            -(-hint(layer.depth) // how.depth),
            width * how.depth * how.weights.itemsize,
        )
    rows, outputs = layer.taps // taps if window else 1, 0
    if chain.by_dots and n + 1 == len(chain.layers):
        pitch = -(-hint(layer.depth) // how.depth) * how.depth
        joined, _ = line_of(hint(layer.depth), taps, dilation, pitch if pitch % 64 else None)
        lanes, outputs = chain.target.vector_bytes // 4, hint(layer.channels)
        taps, steps, weight_bytes = taps // joined, -(-steps * joined // lanes), 4 * lanes * outputs
    is_padded = n > 0 and chain.layers[n - 1].kind == "copy"
    return Work(
        layer.kind, chain.target.vector_registers, rows, taps, stride,
        dilation, steps, window is not None and hint(window.before[-1]) > 0 and not is_padded,
        weight_bytes, layer.around.prologue_cost * (n == 0),
        layer.around.epilogue_cost + layer.around.epilogue_loads // 2,
        layer.kind == "dense" and not layer.has_packed_weights, outputs,
    )  # fmt: skip


def _tile_cycles(work: Work, run: int, across: int) -> float:
    sums = run * across
    finish = sums * (1 + 0.4 * work.epilogue) + 10
    if work.kind == "copy":
        return sums * (1.5 + 0.5 * work.prologue) + 2
    if work.outputs:
        step = (
            max(run * work.outputs / 2, run + work.outputs / 2, _LATENCY) + work.prologue * run / 2
        )
        return work.rows * work.taps * (work.steps * step + 2) + 4 * run * work.outputs + finish
    if work.kind == "dense":
        loads = run + across + 4 * work.is_masked
        step = max(sums / 2, loads / 2, _LATENCY) + 0.12 * loads + 0.6 * work.prologue * run
        if work.rows * work.taps * work.steps * across * work.weight_bytes > _L1_BYTES:
            step = max(step, 1.5 * across * work.weight_bytes / _L2_BYTES_PER_CYCLE) + 0.1 * across
        return work.rows * work.taps * (work.steps * step + 3) + finish
    inputs = run * work.taps
    if work.taps <= UNROLLED_TAPS:
        inputs = min(inputs, (run - 1) * work.stride + (work.taps - 1) * work.dilation + 1)
    loads = across * (inputs * (1 + work.prologue) + work.taps * bool(work.weight_bytes))
    row = max(sums * work.taps / 2, loads * 0.7, work.taps * _LATENCY * 0.7) + 0.15 * loads + 4
    return work.rows * row + finish


def _tiles(work: Work) -> list[tuple[int, int]]:
    """The register tiles that fit."""
    if work.kind == "copy":
        return [(1, across) for across in (1, 2, 3, 4)]
    if work.outputs:
        return [(run, 1) for run in range(1, 9) if (run + 1) * work.outputs + 2 <= work.registers]
    per_vector = (
        1 if work.kind == "dense" else min(work.taps, UNROLLED_TAPS) * bool(work.weight_bytes)
    )
    return [
        (run, across)
        for across in (1, 2, 3, 4, 5, 6, 8)
        for run in range(1, 17)
        if (run + per_vector) * across + 2 <= work.registers
        and (across <= 4 or run <= 4)
        and (work.kind == "dense" or across == 1 or run * across <= 8)
    ]


@cache
def _best_tile(
    work: Work, least: int, most: int, vectors: int, is_strip: bool
) -> tuple[float, int, int]:
    """Cycles for one line of positions, the run, and the vectors across."""

    def cycles(run: int, across: int) -> float:
        whole, rest = divmod(vectors, across)
        each = whole * _tile_cycles(work, run, across) + (rest and _tile_cycles(work, run, rest))
        return (
            -(-most // run)
            * each
            * (1 + _CODE_CYCLES * (run * (across + rest) / 4 + 4 * bool(rest)))
        )

    return min(
        (cycles(run, across), run, across)
        for run, across in _tiles(work)
        if run <= (least or most) and across <= vectors and not (is_strip and vectors % across)
    )


def estimate(
    layout: Layout, works: tuple[Work, ...], moved: int
) -> tuple[float, list[Step]] | None:
    """Microseconds and each stage's step; None if the tiles would not stay in cache."""
    chain, rates = layout.chain, layout.chain.target.rates
    *outer, groups, strips = map(hint, layout.counts)
    boxes = prod(outer)
    tiles = [layout.tile_elements(n) * link.dtype.itemsize for n, link in enumerate(chain.links)]
    if sum(tiles) > min(_L2_BYTES * 2, chain.target.max_shared_bytes) and len(works) > 1:
        return None
    first = chain.layers[0]
    reads = hint(first.x.size) * first.x.dtype.itemsize / max(boxes * groups, 1)
    inputs = [reads, *tiles]
    is_cut = strips > 1 or not isinstance(chain.channels[-1].vectors, int)
    cycles, weights, steps = 30.0, 0, []
    for n, (work, sizes) in enumerate(zip(works, layout.sizes, strict=True)):
        axis, vectors = run_axis(sizes, may_wrap(chain.layers[n])), layout.vectors(n)
        least, most = (
            prod(getattr(size, end) for size in sizes[axis:]) for end in ("least", "most")
        )
        line, run, across = _best_tile(
            work, least, most, vectors, is_cut and n >= chain.first_sliced
        )
        lines = prod(size.most for size in sizes[:axis])
        own = vectors * work.rows * work.taps * work.steps * work.weight_bytes
        by_columns = work.kind == "dense" and (
            work.needs_panel or own > max(_L1_BYTES, min(inputs[n], 4 * _L1_BYTES))
        )
        if by_columns and max(inputs[n], own * across / vectors) > _L2_BYTES:
            line *= 1.3
        is_long = work.epilogue > 8 or work.rows * work.taps * work.steps >= 256
        steps.append(Step(run, across, by_columns, is_long))
        cycles, weights = cycles + lines * line, weights + own
    cycles += 2 * sum(size for size in tiles if size > _L1_BYTES) / _L2_BYTES_PER_CYCLE / 2
    is_crowded = sum(tiles) + weights * strips * groups + 2 * reads > _L2_BYTES * 1.5
    workgroups = max(boxes * groups * strips, 1)
    cores = min(rates.units, workgroups)
    # Each core fetches the weights once if they stay in its cache, and else for every box.
    fetches = (
        workgroups if is_crowded else max(min(cores * strips * groups, workgroups), strips * groups)
    )
    rereads = (
        reads * (strips - 1) * boxes * groups * (chain.first_sliced > 0 or first.kind == "dense")
    )
    far = (moved + 0.3 * rereads + 0.5 * weights * fetches) / _FAR_BYTES_PER_CYCLE
    far += workgroups * max(sum(tiles) - _L2_BYTES, 0) * 2 / _FAR_BYTES_PER_CYCLE
    far += 0.15 * weights * workgroups / _L2_BYTES_PER_CYCLE
    each = cycles + far / workgroups
    rounds = -(-workgroups // rates.units) + 0.1 * (rates.units > 1)
    return rates.dispatch_us + rounds * each / CYCLES_PER_US, steps
