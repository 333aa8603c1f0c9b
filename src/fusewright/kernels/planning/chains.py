"""Candidate chain plans for a GPU: every sensible tile, each with its best division of labour."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import log2, prod
from typing import TypeAlias

from fusewright.core.extent import hint
from fusewright.kernels import cost
from fusewright.kernels.geometry import (
    ChainPlan,
    Geometry,
    tile_bytes,
    tile_dtype,
)  # fmt: skip
from fusewright.kernels.interface import Context
from fusewright.kernels.layers import Layer, staging
from fusewright.kernels.planning.share import Profile, Share, profile
from fusewright.kernels.planning.stages import best_stage
from fusewright.kernels.planning.tiles import ranked_geometries

_OFFERED = 12
# Tiles are first ranked by a rough estimate, and only the best are worked out in full.
_SHORTLIST = 5
_THOROUGH_SHORTLIST = 14
_WORKING_REGISTERS = 72  # What prefetching leaves to the stages.

Estimate: TypeAlias = tuple[float, ChainPlan, cost.Work]


def plans(layers: tuple[Layer, ...], context: Context) -> list[tuple[float, ChainPlan]]:
    found = sorted(estimates(layers, context), key=lambda estimate: estimate[0])
    return [(time, plan) for time, plan, _ in found[:_OFFERED]]


def estimates(layers: tuple[Layer, ...], context: Context) -> Iterator[Estimate]:
    target, first = context.target, layers[0]
    if len(layers) > 1 and not target.fast_shared:
        return
    variants = [layers]
    is_reused = first.taps > 1 or first.around.prologue_cost > 0
    if first.kind == "dense" and first.can_chain and is_reused and target.fast_shared:
        variants.append((staging(first), *layers))
    for variant in variants:
        profiles = profiles_of(variant, context)
        left = _THOROUGH_SHORTLIST if context.is_tuning else _SHORTLIST
        for cycles, geometry in ranked_geometries(variant, profiles, target.rates.units):
            is_hopeless = target.rates.dispatch_us + cycles / cost.clock(target) > context.to_beat
            if not left or (is_hopeless and not context.is_tuning):
                break
            shared = tile_bytes(geometry, context)
            if shared <= target.max_shared_bytes:
                left -= 1
                for threads in _thread_counts(geometry, profiles, context):
                    yield _estimate(geometry, profiles, threads, shared, context)


def profiles_of(layers: Sequence[Layer], context: Context) -> list[Profile]:
    held = [None, *(tile_dtype(layer, context) for layer in layers[:-1])]
    return [profile(layer, dtype, context) for layer, dtype in zip(layers, held, strict=True)]


def _thread_counts(geometry: Geometry, profiles: Sequence[Profile], context: Context) -> list[int]:
    """The few sizes that give each thread a sensible amount to do."""
    target = context.target
    work = max(
        prod(size) * channels * stage.taps * stage.depth / (24 if stage.atoms else 2)
        for stage, (size, channels) in zip(profiles, geometry.extents, strict=True)
    )
    crowd = -(-geometry.workgroups // target.rates.units)
    ideal = min(work / (4 if crowd == 1 else 12 * min(crowd, 4)), 360)
    sizes = [n for n in (32, 64, 128, 256, 512) if n <= target.max_threads] or [target.max_threads]
    return sorted(sizes, key=lambda n: abs(log2(n / ideal)))[: 3 if context.is_tuning else 2]


def _estimate(
    geometry: Geometry, profiles: Sequence[Profile], threads: int, shared: int, context: Context
) -> Estimate:
    target = context.target
    crowd = -(-geometry.workgroups // target.rates.units)
    # A crowded multiprocessor hides latency by itself, and needs its registers for that.
    spare = cost.most_registers(threads * crowd) - _WORKING_REGISTERS
    budget = left = 4 * min(spare, 160) if spare >= 16 else 0
    room = min((target.max_shared_bytes - shared) // len(profiles), 48 << 10) // 1024 * 1024
    steps = []
    for stage, (size, channels) in zip(profiles, geometry.extents, strict=True):
        steps.append(best_stage(Share(stage, size, channels, threads, left, room), min(crowd, 8)))
        left -= steps[-1][2]
    work = chain_work([step[1:] for step in steps], shared)
    weights = sum(hint(x.weights.nbytes) for x in geometry.layers if x.weights is not None)
    moved = context.moved_bytes + weights
    time = cost.microseconds(work, threads, geometry.workgroups, moved, target)
    prefetch = min(budget - left + 32, budget)  # With a little for what the estimate missed.
    return time, ChainPlan(geometry, threads, tuple(step[0] for step in steps), prefetch), work


def chain_work(stages: Sequence[tuple[cost.Work, int]], shared: int) -> cost.Work:
    """From each stage's work and prefetched bytes, which hold registers until they are used."""
    total = cost.Work(*map(sum, zip(*(work for work, _ in stages), strict=True)))
    waiting = registers = 0.0
    for work, used in reversed(stages):
        registers = max(registers, work.registers + waiting + used / 4)
        waiting += used / 4
    return total._replace(
        barriers=total.barriers + len(stages) - 1, registers=registers, shared=total.shared + shared
    )
