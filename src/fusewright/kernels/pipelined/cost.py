"""How long a tiling takes.

The time is a sum of three parts: each wave's chain of latencies, the busiest unit of a
multiprocessor, and memory. The constants are cycles unless noted. They are fitted together to
measurements on Hopper cards, where the parts overlap, so each is below its physical value.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.core.dtypes import F32
from fusewright.core.target import Target
from fusewright.kernels.pipelined.problem import Problem
from fusewright.kernels.pipelined.tilings import Tiling


@dataclass(frozen=True)
class Constants:
    trip: float = 24.3
    refill_trip: float = 661
    step: float = 8.8
    atom_step: float = 269
    drain: float = 135  # At each step whose product must finish before the next begins.
    cluster: float = 686
    partial: float = 30.9  # For each sum that a thread sends to its cluster.
    instruction: float = 0.0452  # In one thread's sequence.
    issue: float = 0.374  # For each instruction of a subgroup, on a multiprocessor.
    workgroup: float = 31.8
    # In instructions.
    copy: float = 0.662
    window: float = 12.4
    element: float = 6.65
    result: float = 9
    side: float = 0.211
    epilogue: float = 1.21  # For each that the fuser counts.
    # Shares of the hardware's best time.
    tile_product: float = 0.408
    atom: float = 1.12
    thread: float = 0.871
    memory: float = 0.517
    # For a byte, on one multiprocessor.
    shared_byte: float = 0.00148
    byte: float = 0.0104
    issued_byte: float = 0.004
    crowded_byte: float = 0.0084  # While all of them fetch.
    result_byte: float = 0.00589
    # Shares.
    early: float = 0.0532  # Of the cost of weights that are fetched ahead.
    cached: float = 0.358  # Of memory traffic, when it fits the second cache.
    tail: float = 0.673  # Of the idle part of the last round.
    wave_tail: float = 1.11
    # The powers in two soft maxima.
    own: float = 2.9
    parts: float = 1.26


CONSTANTS = Constants()
_CACHE_BYTES = 32 << 20


def microseconds(
    problem: Problem, tiling: Tiling, target: Target, c: Constants = CONSTANTS
) -> float:
    rates, around = target.rates, problem.layer.around
    clock = rates.flops_per_us / (rates.units * 256)
    steps, workgroups = tiling.steps(problem), tiling.workgroups(problem)
    product, instructions = _step(problem, tiling, target, clock, c)
    per_result = c.result + c.epilogue * around.epilogue_cost + c.side * around.epilogue_loads
    finish = tiling.sums / tiling.split * per_result

    # A cluster lies within one group of multiprocessors, and the groups do not divide evenly.
    share = workgroups / (rates.units * {1: 1, 2: 1, 3: 0.91}.get(tiling.split, 0.85))
    crowd = share + c.tail * (-share % 1) if share > 1 else 1
    waves = share / tiling.residents(target)
    waves = waves + c.wave_tail * (-waves % 1) if waves > 1 else 1
    is_early = target.dependent_launch and share <= 1 and problem.layer.has_packed_weights
    ahead = tiling.stages - 1 - tiling.lag if steps > tiling.stages else steps
    left, right = tiling.rows * tiling.row_bytes, tiling.columns * tiling.row_bytes
    fetched = steps * (left + right) - is_early * (1 - c.early) * (tiling.kept or ahead) * right

    pause = c.step + c.drain * (not tiling.lag) if tiling.is_deferred else c.atom_step
    computing = steps * (pause + _soft_max(c.own, product, instructions * c.instruction))
    in_flight = ahead if target.async_copy and problem.is_copied else 1
    waiting = c.refill_trip * (steps - ahead) / in_flight
    latency = c.trip + _soft_max(c.own, computing, waiting, fetched * c.byte)
    # A thread starts on its first product only once it has issued the copies that run ahead.
    latency += c.issued_byte * ahead * left
    latency += finish * c.instruction + (tiling.split > 1) * (c.cluster + c.partial * tiling.sums)
    busiest = _soft_max(
        c.parts,
        steps * product,
        (fetched * c.crowded_byte + problem.moved / workgroups * c.result_byte) * min(share, 1),
        (steps * instructions + finish) * tiling.threads / 32 * c.issue + c.workgroup,
    )
    batch, _, columns, depth = problem.sizes
    weights = batch * columns * depth * problem.weights.dtype.itemsize
    moved = problem.moved - (1 - c.cached) * min(problem.moved, _CACHE_BYTES)
    memory = (moved + weights * c.cached) / rates.bytes_per_us
    busy = (latency * waves + busiest * crowd) / clock
    return rates.dispatch_us + max(busy + c.memory * memory, memory)


def _step(
    problem: Problem, tiling: Tiling, target: Target, clock: float, c: Constants
) -> tuple[float, float]:
    """One step's cycles of matrix units or shared memory, and its instructions for a thread."""
    rates, atom, threads = target.rates, tiling.atom, tiling.threads
    left, right = tiling.rows * tiling.row_bytes, tiling.columns * tiling.row_bytes
    per_chunk = c.copy + c.window * (problem.layer.window is not None)
    if not (target.async_copy and problem.is_copied):
        per_element = c.element + max(problem.layer.around.prologue_cost, 0)
        per_chunk = (per_chunk / problem.run + per_element) * problem.chunk
    instructions = (left * per_chunk + right * c.copy) / (16 * threads)
    products = tiling.rows * tiling.columns * tiling.depth
    best = products * atom.operand.itemsize * rates.units * clock / rates.matrix_flops_per_us
    read: float = left * tiling.across + right * tiling.down
    if tiling.is_deferred:
        matrix, read = c.tile_product * best, left + right * tiling.down / 4
    elif atom.lanes > 1:
        terms = 3 if atom.operand == F32 else 1
        matrix = c.atom * terms * best
        instructions += read / threads * (1 if terms > 1 else 0.2)
        instructions += terms * tiling.sums / 4 * tiling.row_bytes / 32
    else:
        matrix, read = 0, read / 4  # Neighbouring threads read the same words.
        emulation = 1 if atom.k == 1 or target.packed_dot else 8
        instructions += c.thread * emulation * products / (atom.k * threads)
    return max(matrix, (read + left + right) * c.shared_byte), instructions


def _soft_max(power: float, *times: float) -> float:
    return float(sum([time**power for time in times]) ** (1 / power))
