"""The normalising stage of a chain, which saves a layer norm its own kernel.

A team of threads holds each row in registers. Every workgroup that needs a row normalises it again,
so this pays where rows are short or a workgroup has most of their columns to itself.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log2, prod
from typing import TYPE_CHECKING

from fusewright.core.dtypes import F32
from fusewright.core.extent import hint
from fusewright.graph import primitives as p
from fusewright.kernels.cost import Work
from fusewright.kernels.interface import Context
from fusewright.kernels.layers import Layer
from fusewright.kernels.tiling import Stage, spread
from fusewright.lang import maths
from fusewright.lang.reductions import shared_slots, team_reduce_states
from fusewright.lang.values import Value, cast, iota, select, splat
from fusewright.lang.writer import Writer

if TYPE_CHECKING:
    from fusewright.kernels.planning.share import Profile

_MOST_CHANNELS = 2048
_HELD = 96  # Elements in a thread's registers.


@dataclass(frozen=True)
class NormPlan:
    width: int
    team: int
    batch: int  # Rows that a team holds at once.

    def __str__(self) -> str:
        return f"{self.width} wide by {self.team} batch {self.batch}"


def is_worth_staging(layer: Layer, chain: Sequence[Layer], context: Context) -> bool:
    """Alone, a norm has its own template. On a CPU that costs next to nothing."""
    return (
        len(chain) > 1 and not context.target.is_serial and hint(layer.channels) <= _MOST_CHANNELS
    )


def norm(k: Writer, stage: Stage, layer: Layer, plan: NormPlan) -> None:
    op, region = layer.result.op, stage.region
    assert isinstance(op, p.Normalize)
    teams, channels = k.size // plan.team, region.channels
    member, team = k.thread_id() % plan.team, k.thread_id() // plan.team
    cells = spread(k, member, plan.team, channels // plan.width, unrolled=True)
    columns = [cell * plan.width + iota(plan.width) for cell in cells]

    def means(rows: Sequence[Sequence[Value]]) -> list[Value]:
        sums = [maths.fold_lanes(operator.add, maths.fold(operator.add, row)) for row in rows]
        totals = team_reduce_states(k, sums, lambda a, b: list(map(operator.add, a, b)), plan.team)
        return [total * (1 / channels) for total in totals]

    def load(row: Value, column: Value) -> Value:
        value = stage.fetch(region.position(row), (), column, column < channels)
        return splat(cast(value, F32), plan.width)

    def squares(values: Sequence[Value]) -> list[Value]:
        kept = [select(c < channels, x, 0.0) for c, x in zip(columns, values, strict=True)]
        total = kept[0] * kept[0]
        for x in kept[1:]:
            total = maths.fma(x, x, total)
        return [total]

    step = teams * plan.batch
    for first in spread(k, team, step, region.rows, unrolled=region.rows <= step):
        rows = [first + i * teams for i in range(plan.batch)]
        held = [[load(row, column) for column in columns] for row in rows]
        if op.center:
            held = [[x - mean for x in row] for row, mean in zip(held, means(held), strict=True)]
        variances = means([squares(row) for row in held])
        with k.batched_stores():
            for row, values, variance in zip(rows, held, variances, strict=True):
                scale = maths.rsqrt(variance + op.epsilon)
                for column, x in zip(columns, values, strict=True):
                    stage.emit(row, column, x * scale, True)


def norm_options(
    stage: Profile, size: tuple[int, ...], channels: int, threads: int, budget: int, room: int
) -> Iterator[tuple[NormPlan, Work, int]]:
    rows = prod(size)
    width = min(16 // stage.input_bytes, stage.alignment, 8)
    for team in (1 << bit for bit in range(threads.bit_length())):
        cells, teams = -(-channels // (width * team)), threads // team
        each = cells * width
        if team < threads and (
            each > _HELD or team * width * stage.input_bytes < min(channels, 64)
        ):
            continue
        exchanges = team > max(stage.subgroup, 1)
        batch = max(min(-(-rows // teams), _HELD // each, 8), 1)
        if exchanges:
            batch = max(min(batch, room // (8 * shared_slots(threads))), 1)
        rounds = -(-rows // (teams * batch))
        batch = -(-rows // (teams * rounds))
        arithmetic = 4.5 + (stage.input_bytes < 4) + stage.prologue_cost + stage.epilogue_cost
        per_row = each * arithmetic + cells * (6 + 2 * stage.epilogue_loads) + 4 * log2(team) + 20
        moves = rows * channels * (stage.input_bytes * (1 if stage.is_held else 2) + 2) / 128
        work = Work(
            # A shuffle takes as long as several instructions.
            instructions=rounds * (batch * per_row + 16 * log2(team)),
            trips=0 if stage.is_held else rounds,
            barriers=exchanges * rounds * (2 if rounds == 1 else 4),
            registers=24 + batch * each,
            wavefronts=moves + rows * log2(team) * team / 16,
            fetched=0 if stage.is_held else rows * channels * stage.input_bytes,
            shared=exchanges * batch * 8 * shared_slots(threads),
        )
        wanted = batch * each * stage.input_bytes * (not stage.is_held)
        wanted += each * 4 * min(stage.epilogue_loads, 2)
        yield NormPlan(width, team, batch), work, min(wanted, budget) if rounds == 1 else 0
