"""The ways to cut a problem into tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from fusewright.core.dtypes import F32
from fusewright.core.target import Target
from fusewright.kernels.cost import REGISTER_FILE
from fusewright.kernels.pipelined.problem import Problem
from fusewright.lang.atoms import Atom


@dataclass(frozen=True)
class Tiling:
    atom: Atom
    rows: int
    columns: int
    down: int  # Subgroups along the rows; with a one-thread atom, threads.
    across: int
    row_bytes: int
    stages: int
    lag: int
    split: int
    is_deferred: bool  # It uses tile products.

    @property
    def name(self) -> str:
        engine = "tiles" if self.is_deferred else self.atom.name
        return (
            f"pipelined {engine} {self.rows}x{self.columns}x{self.depth} by {self.down}x"
            f"{self.across} stages {self.stages} lag {self.lag} split {self.split}"
        )

    @property
    def depth(self) -> int:
        return self.row_bytes // self.atom.operand.itemsize

    @property
    def threads(self) -> int:
        return self.down * self.across * self.atom.lanes

    @property
    def sums(self) -> int:
        """For each thread."""
        return self.rows * self.columns // self.threads

    @property
    def share(self) -> int:
        """The rows that one workgroup of a cluster finishes."""
        return -(-self.rows // self.split)

    @property
    def registers(self) -> int:
        """For each thread, roughly."""
        return self.sums + (32 if self.is_deferred else 48 + self.sums // 2)

    def residents(self, target: Target) -> int:
        """Workgroups that a multiprocessor holds at once."""
        by_registers = REGISTER_FILE // (self.threads * self.registers)
        by_shared = (max(target.max_shared_bytes, 64 << 10) + 1024) // (self.shared_bytes + 1024)
        return max(min(2048 // self.threads, by_registers, by_shared), 1)

    def spare_registers(self, problem: Problem, target: Target) -> int:
        """What a thread can use besides, and still leave room for enough other threads."""
        wanted = min(self.residents(target), -(-self.workgroups(problem) // target.rates.units))
        crowd = max(min(wanted * self.threads, 768 if self.sums <= 32 else 512), self.threads, 256)
        return min(REGISTER_FILE // crowd - self.registers, 72) * problem.is_copied

    @property
    def shared_bytes(self) -> int:
        partials = 4 * self.split * self.share * self.columns + 16 if self.split > 1 else 0
        return self.stages * (self.rows + self.columns) * self.row_bytes + partials

    def steps(self, problem: Problem) -> int:
        return -(-problem.sizes[3] // (self.depth * self.split))

    def workgroups(self, problem: Problem) -> int:
        batch, rows, columns, _ = problem.sizes
        return batch * -(-rows // self.rows) * -(-columns // self.columns) * self.split


# (rows, columns, down, across)
_TEAM_SHAPES = [
    (rows, columns, rows // 16, 1)
    for rows in (64, 128, 192, 256)
    for columns in (16, 32, 48, 64, 96, 128, 160, 192, 256)
    if rows * columns <= 128 * 256
]
_SUBGROUP_SHAPES = [
    (16, 32, 1, 2), (32, 32, 2, 2), (32, 64, 2, 2), (64, 16, 4, 1), (64, 32, 4, 1), (64, 64, 2, 2),
    (128, 16, 4, 1), (128, 32, 4, 1), (128, 64, 4, 2), (128, 64, 2, 2), (128, 128, 2, 4),
]  # fmt: skip
_THREAD_SHAPES = [
    (32, 32, 16, 8), (64, 16, 32, 4), (64, 32, 16, 8), (128, 32, 16, 8), (64, 64, 8, 16),
    (64, 64, 16, 16), (128, 64, 16, 16), (128, 128, 16, 16),
]  # fmt: skip


def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    atom, (batch, rows, columns, depth) = problem.atom, problem.sizes
    # Full float32 accuracy needs its operands split, which happens in registers.
    is_deferred = target.tile_products and atom.lanes > 1 and atom.operand != F32
    shapes = _TEAM_SHAPES if is_deferred else _SUBGROUP_SHAPES if atom.lanes > 1 else _THREAD_SHAPES
    depth_bytes, units = depth * atom.operand.itemsize, target.rates.units
    row_bytes = _row_bytes(depth_bytes, atom, is_deferred)
    for high, wide, down, across in shapes:
        tiles = batch * -(-rows // high) * -(-columns // wide)
        is_wasteful = -(-columns // wide) * wide > 1.35 * columns + 8 or high > max(1.5 * rows, 64)
        is_crumbled = tiles > 16 * units and wide < min(columns, 64)
        if is_wasteful or is_crumbled or down * across * atom.lanes > target.max_threads:
            continue
        can_split = isinstance(problem.depth, int) and high * wide <= 128 * 96
        most = (
            min(target.max_cluster, (1 if is_deferred else 2) * units // tiles) if can_split else 1
        )
        for split, steps in _splits(depth_bytes / row_bytes, high, most):
            if steps > target.max_loop_iterations // 2 > 0:
                continue
            for stages in _ring_sizes(problem, target, steps, tiles * split):
                lag = int(is_deferred and steps > 1 and (stages >= 4 or stages == steps))
                tiling = Tiling(
                    atom, high, wide, down, across, row_bytes, stages, lag, split, is_deferred
                )
                if tiling.shared_bytes <= target.max_shared_bytes:
                    yield tiling


def _splits(depth: float, rows: int, most: int) -> Iterator[tuple[int, int]]:
    """(workgroups that share k, steps of each), where `depth` steps cover all of k."""
    yield 1, ceil(depth)
    for split in (2, 3, 4, 6, 8):
        steps = ceil(depth / split)
        all_have_rows = (split - 1) * -(-rows // split) < rows
        if split <= most and steps >= 2 and all_have_rows and split * steps < 1.2 * depth:
            yield split, steps


def _row_bytes(depth_bytes: int, atom: Atom, is_deferred: bool) -> int:
    if atom.lanes == 1:
        return 32 if depth_bytes <= 32 or atom.operand.itemsize == 1 else 64
    if depth_bytes <= 32 and is_deferred:
        return 32
    return 64 if depth_bytes < 512 and -depth_bytes % 128 >= 64 else 128


def _ring_sizes(problem: Problem, target: Target, steps: int, workgroups: int) -> list[int]:
    """Deep rings serve kernels with few workgroups, which latency limits."""
    is_brief = workgroups <= 2 * target.rates.units
    sizes = [2] if not target.async_copy else [3, 4, 6, 9, 12] if is_brief else [2, 3, 4]
    return sorted({min(size, steps) for size in sizes}) if isinstance(problem.depth, int) else sizes
