"""The best way for a workgroup's threads to divide one stage."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from fusewright.kernels import cost
from fusewright.kernels.geometry import StagePlan
from fusewright.kernels.norm_stage import norm_options
from fusewright.kernels.planning import products, windows
from fusewright.kernels.planning.share import Share


@lru_cache(maxsize=1 << 15)
def best_stage(share: Share, crowd: int) -> tuple[StagePlan, cost.Work, int]:
    """The plan, its work, and how much of the prefetch budget it takes.

    `crowd` is the number of workgroups that each multiprocessor gets.
    """
    found: Iterable[tuple[StagePlan, cost.Work, int]]
    if share.stage.kind == "norm":
        found = norm_options(*share)
    else:
        found = (products if share.stage.kind == "dense" else windows).options(share)

    def cycles(option: tuple[StagePlan, cost.Work, int]) -> float:
        _, work, used = option
        held = work._replace(registers=work.registers + used // 4)
        return cost.busy_cycles(held, share.threads, crowd, 0)

    return min(found, key=cycles)
