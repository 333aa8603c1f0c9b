"""Sweeps: how threads cover a tensor that is walked along some of its axes.

Each choice of the other coordinates is a *line*, and a team of threads walks it. The innermost axis
is cut into vectors, or *cells*. If it is walked, a cell's lanes belong to one line and neighbouring
threads form a team. If not, each lane has a line of its own and neighbours take neighbouring lines.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd, hypot, log2
from typing import TypeAlias

from fusewright.core.dtypes import DType, register_dtype
from fusewright.core.extent import (
    Extent,
    Shape,
    Symbolic,
    ceil_div,
    hint,
    known_factor,
    product,
    same,
)
from fusewright.core.target import Target
from fusewright.kernels.interface import Schedule, Site
from fusewright.lang import maths, reductions
from fusewright.lang.indexing import unflatten
from fusewright.lang.values import TRUE, Operand, Value, as_value, const, iota
from fusewright.lang.writer import Writer

Place: TypeAlias = tuple[list[Value], Value]  # Coordinates, and the mask of those in range.

_HELD_ELEMENTS = 48  # Per thread: a line this short stays in registers.
_HELD_VECTORS = 8  # The same on a CPU.
_UNROLL = 4
_CANDIDATES = 4


@dataclass(frozen=True)
class Sweep:
    target: Target
    shape: Shape
    axes: tuple[int, ...]
    width: int
    team: int
    teams: int  # In a workgroup.
    span: int = 0  # If set, each line is cut into parts of this many cells, with a team for each.

    @cached_property
    def vector_axis(self) -> int:
        return innermost_axis(self.shape)

    @property
    def along_lanes(self) -> bool:
        return self.vector_axis in self.axes

    @cached_property
    def cells(self) -> Shape:
        shape = list(self.shape)
        shape[self.vector_axis] = ceil_div(shape[self.vector_axis], self.width)
        return tuple(shape)

    @cached_property
    def lines(self) -> Extent:
        return product(n for axis, n in enumerate(self.cells) if axis not in self.axes)

    @cached_property
    def length(self) -> Extent:
        return product(self.cells[axis] for axis in self.axes)

    @property
    def parts(self) -> Extent:
        return ceil_div(self.length, self.span) if self.span else 1

    @cached_property
    def steps(self) -> Extent:
        """Cells per thread."""
        return ceil_div(self.span or self.length, self.team)

    @property
    def is_held(self) -> bool:
        most = _HELD_VECTORS if self.target.is_serial else min(_HELD_ELEMENTS // self.width, 16)
        return not isinstance(self.steps, Symbolic) and self.steps <= most

    @property
    def rounds(self) -> Extent:
        """Loop iterations in one walk."""
        return 1 if self.is_held else ceil_div(self.steps, _UNROLL)

    @property
    def stride(self) -> int:
        """Between the thread ids of a team."""
        return 1 if self.along_lanes else self.teams

    @property
    def name(self) -> str:
        return f"{self.teams}x{self.team}x{self.width}" + (f"/{self.span}" if self.span else "")

    def fits_loops(self, walks: int) -> bool:
        limit = self.target.max_loop_iterations
        return not limit or bool(walks * (self.rounds + 2) < limit)

    def microseconds(self, itemsize: int, walks: int = 1, work: float = 1.0) -> float:
        """`work` is the arithmetic per element over all walks, in units of one addition."""
        rates = self.target.rates
        groups = max(hint(ceil_div(self.lines, self.teams) * self.parts), 1)
        steps = hint(self.steps)
        traffic = hint(product(self.shape)) * itemsize * min(walks, 1.5) / rates.bytes_per_us
        if self.target.is_serial:
            busy = groups * (0.01 * walks + steps * 0.0006 * (walks + work))
            return rates.dispatch_us + (busy + traffic * rates.units) / min(groups, rates.units)
        neighbours = self.team if self.along_lanes else self.teams
        traffic /= min(neighbours * self.width * itemsize / 64, 1) * min(
            4 * groups / rates.units, 1
        )
        shuffled = min(self.team, max(self.target.subgroup_size // self.stride, 1))
        exchange = 0.01 * log2(shuffled) + 0.01 * log2(self.team // shuffled)
        if self.team > shuffled:  # Every thread reads the partial results back.
            values = min(self.team // shuffled, 16) * (1 if self.along_lanes else self.width)
            exchange += 1.5e-5 * values * self.team * self.teams
        loads = 1 if self.is_held else walks * hint(self.rounds)
        issued = 0.002 * steps * self.width * (2 + work)
        latency = 0.2 * loads + issued + walks * exchange
        waves = groups * max(self.team * self.teams, 32) / (rates.units * 1024)
        crowding = 0.15 * issued * ceil(groups / rates.units) * self.team * self.teams / 128
        return rates.dispatch_us + latency * max(waves, 1) + hypot(traffic, crowding)


def innermost_axis(shape: Shape) -> int:
    return max((axis for axis, extent in enumerate(shape) if not same(extent, 1)), default=0)


def power_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def vector_width(target: Target, extent: Extent, storage: DType) -> int:
    """The widest cell for an axis: it divides the extent, unless the target masks lanes."""
    if target.free_vector_access:
        lanes = max(target.vector_bytes // register_dtype(storage).itemsize, 1)
        return lanes if isinstance(extent, Symbolic) else min(lanes, power_above(extent))
    return gcd(known_factor(extent), min(target.vector_bytes // storage.itemsize, 8))


def sweeps(
    target: Target, shape: Shape, axes: tuple[int, ...], storage: DType, state_bytes: int
) -> Iterator[Sweep]:
    """Each sensible size of team. `state_bytes` is what a thread exchanges per lane, in total."""
    width = vector_width(target, shape[innermost_axis(shape)], storage)
    alone = Sweep(target, shape, axes, width, 1, 1)
    if target.is_serial:
        yield alone
        return
    lines = power_above(hint(alone.lines))
    most = min(target.max_threads, 512)
    lanes = 1 if alone.along_lanes else width
    while reductions.shared_slots(most) * lanes * state_bytes > target.max_shared_bytes:
        most //= 2
    team = 1
    while team <= min(power_above(hint(alone.length)), most):
        for size in sorted({min(64, most), min(128, most), most}):
            teams = max(min(size // team, lines), target.subgroup_size // team, 1)
            if size >= team and (size <= 128 or team >= 32):
                yield Sweep(target, shape, axes, width, team, teams)
        team *= 2


def cheapest(candidates: Iterable[Schedule]) -> list[Schedule]:
    unique = {schedule.name: schedule for schedule in candidates}
    return sorted(unique.values(), key=lambda schedule: schedule.microseconds)[:_CANDIDATES]


class Walker:
    """One thread's share of a sweep, in a kernel that this begins."""

    def __init__(self, site: Site, name: str, sweep: Sweep) -> None:
        self.sweep = sweep
        groups = ceil_div(sweep.lines, sweep.teams)
        size = sweep.team * sweep.teams
        is_small = size > 1 and hint(groups * sweep.parts) * size <= 512 * sweep.target.rates.units
        self.k: Writer = site.kernel(name, size, 512 if is_small else 0)
        self.part, group = unflatten(self.k.workgroups(groups * sweep.parts), (sweep.parts, groups))
        thread = self.k.thread_id()
        self.member = thread // sweep.stride % sweep.team
        line = (
            group * sweep.teams + thread // (sweep.team if sweep.along_lanes else 1) % sweep.teams
        )
        # Spare teams repeat the last line, so that only their stores need a mask.
        self.owns_line = TRUE
        if not same(groups * sweep.teams, sweep.lines):
            self.owns_line = line < sweep.lines
            line = maths.minimum(line, maths.maximum(sweep.lines - 1, 0))
        self._kept = [axis for axis in range(len(sweep.shape)) if axis not in sweep.axes]
        self._line = unflatten(line, [sweep.cells[axis] for axis in self._kept])

    def at(self, cell: Operand, inside: bool = False) -> Place:
        """A cell of this thread's line. `inside` promises that all of it is within the line."""
        sweep = self.sweep
        walked = unflatten(cell, [sweep.cells[axis] for axis in sweep.axes])
        by_axis = dict(zip([*self._kept, *sweep.axes], [*self._line, *walked], strict=True))
        coords = [by_axis[axis] for axis in range(len(sweep.shape))]
        axis, extent = sweep.vector_axis, sweep.shape[sweep.vector_axis]
        coords[axis] = coords[axis] * sweep.width + iota(sweep.width)
        mask = TRUE if inside else as_value(cell) < sweep.length
        if known_factor(extent) % sweep.width and not (inside and sweep.axes == (axis,)):
            mask = mask & (coords[axis] < extent)
        return coords, mask

    def result(self) -> Place:
        """Where the line's reduction goes, and whether this thread stores it."""
        sweep = self.sweep
        coords, mask = self.at(0, inside=True)
        for axis in sweep.axes:
            coords[axis] = self.part if axis == sweep.axes[0] else const(0)
        return coords, self.owns_line & (self.member == 0) & (sweep.along_lanes or mask)

    def batches(self) -> Iterator[list[Place]]:
        """This thread's cells, a few at a time, so that their loads are in flight together.

        The caller's loop body may be traced inside a device loop: accumulate in variables.
        """
        k, sweep = self.k, self.sweep
        first = self.part * sweep.span + self.member
        if sweep.is_held:
            yield [self.at(first + step * sweep.team) for step in range(int(sweep.steps))]
        elif sweep.target.is_serial and not sweep.span:
            ragged = sweep.axes == (sweep.vector_axis,)
            whole = sweep.shape[sweep.vector_axis] // sweep.width if ragged else sweep.length
            done = whole // _UNROLL * _UNROLL
            with k.loop(whole // _UNROLL, unroll=1) as i:
                yield [self.at(i * _UNROLL + step, inside=True) for step in range(_UNROLL)]
            if not same(done, sweep.length):
                with k.loop(sweep.length - done, unroll=1) as i:
                    yield [self.at(i + done)]
        else:
            with k.loop(sweep.rounds, unroll=1) as i:
                yield [self.at(first + (i * _UNROLL + j) * sweep.team) for j in range(_UNROLL)]

    def finish(
        self, state: reductions.State, combine: reductions.CombineStates
    ) -> reductions.State:
        """Combine what each lane and member has gathered into the result for the line."""
        while self.sweep.along_lanes and (half := state[0].width // 2):
            state = combine([x[:half] for x in state], [x[half:] for x in state])
        return reductions.team_reduce_states(
            self.k, state, combine, self.sweep.team, self.sweep.stride
        )
