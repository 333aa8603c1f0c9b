"""How long a tiling takes.

A workgroup alone is a chain of latencies. Several on a multiprocessor hide each other's, until
the matrix units, the path to the second cache, instruction issue or memory is full. The constants
are cycles unless named otherwise, fitted to measurements on Hopper cards.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.core.dtypes import F32
from fusewright.core.target import Target
from fusewright.kernels.pipelined.problem import Problem
from fusewright.kernels.pipelined.tilings import Tiling


@dataclass(frozen=True)
class Constants:
    start: float = 25.7
    trip: float = 42.9
    refill_trip: float = 934
    step: float = 15.3
    drain: float = 98.5
    cluster: float = 800
    partial: float = 5  # For each sum that a thread sends to its cluster.
    instruction: float = 0.513  # In one thread's sequence.
    issue: float = 0.478  # For each instruction of a subgroup, on a multiprocessor.
    copy: float = 2.06  # Instructions, as are the next three.
    window: float = 7.81
    element: float = 4.95
    result: float = 7.65
    tile_product: float = 0.317  # Times the hardware's best, as are the next three.
    atom: float = 1.01
    thread: float = 0.62
    memory: float = 0.64
    shared_byte: float = 0.00179
    byte: float = 0.00452
    early: float = 0.42  # What remains of the cost of weights that are fetched ahead.
    stored_byte: float = 0.00101
    cached: float = 0.125  # The share of memory traffic that remains when it fits the second cache.
    workgroup: float = 18.4
    tail: float = 0.912
    sharpness: float = 1.18  # Of the maximum over limits.


CONSTANTS = Constants()
_CACHE_BYTES = 24 << 20


def microseconds(
    problem: Problem, tiling: Tiling, target: Target, c: Constants = CONSTANTS
) -> float:
    rates, atom, around = target.rates, tiling.atom, problem.layer.around
    clock = rates.flops_per_us / (rates.units * 256)
    steps, threads = tiling.steps(problem), tiling.threads
    batch, _, columns, depth = problem.sizes
    workgroups = tiling.workgroups(problem)
    is_copied = target.async_copy and problem.is_copied

    # One step of one workgroup.
    left_bytes, right_bytes = tiling.rows * tiling.row_bytes, tiling.columns * tiling.row_bytes
    flops = 2 * tiling.rows * tiling.columns * tiling.depth
    matrix_rate = rates.matrix_flops_per_us / (rates.units * clock) * 2 / atom.operand.itemsize
    read_bytes = left_bytes * tiling.across + right_bytes * tiling.down
    per_chunk = c.copy + c.window * (problem.layer.window is not None)
    if not is_copied:
        per_element = c.element + max(around.prologue_cost, 0)
        per_chunk = per_chunk * problem.chunk / problem.run + per_element * problem.chunk
    instructions = (left_bytes * per_chunk + right_bytes * c.copy) / (16 * threads)
    if tiling.is_deferred:
        product, read_bytes = (
            c.tile_product * flops / matrix_rate,
            left_bytes + right_bytes * tiling.down / 4,
        )
    elif atom.lanes > 1:
        terms = 3 if atom.operand == F32 else 1
        product = c.atom * terms * flops / matrix_rate
        instructions += read_bytes / threads * (1 if terms > 1 else 0.2)
        instructions += terms * tiling.sums / 4 * tiling.row_bytes / 32
    else:
        product, read_bytes = 0, read_bytes / 4  # Neighbouring threads read the same words.
        instructions += (
            c.thread
            * flops
            / (2 * atom.k * threads)
            * (1 if atom.k == 1 or target.packed_dot else 8)
        )
    product = max(product, (read_bytes + left_bytes + right_bytes) * c.shared_byte)

    results = tiling.sums / tiling.split
    finish = results * (c.result + around.epilogue_cost + around.epilogue_loads)
    resident = tiling.residents(target)
    share = workgroups / rates.units
    crowd = share + c.tail * (-share % 1) if share > 1 else 1
    waves = max(crowd / resident, 1)
    is_early = target.dependent_launch and share <= 1 and problem.layer.has_packed_weights
    ahead = min(tiling.stages - 1 - tiling.lag if steps > tiling.stages else steps, steps)
    fetched = steps * (left_bytes + right_bytes) - is_early * (1 - c.early) * ahead * right_bytes
    written = problem.moved / workgroups

    def limit(*times: float) -> float:
        return float(sum(time**c.sharpness for time in times) ** (1 / c.sharpness))

    own_step = c.step + c.drain * (not tiling.lag) + limit(product, instructions * c.instruction)
    waits = c.refill_trip * (steps - ahead) / (ahead if is_copied else 1)
    latency = c.trip + limit(steps * own_step, waits, fetched * c.byte) + finish * c.instruction
    if tiling.split > 1:
        latency += c.cluster + c.partial * tiling.sums
    busiest = limit(
        steps * product,
        fetched * c.byte + written * c.stored_byte,
        (steps * instructions + finish) * threads / 32 * c.issue + c.workgroup,
    )
    moved = problem.moved * (c.cached if problem.moved < _CACHE_BYTES else 1)
    moved += batch * columns * depth * problem.weights.dtype.itemsize * (c.early if is_early else 1)
    memory = c.memory * moved / rates.bytes_per_us * clock
    return rates.dispatch_us + (c.start + limit(latency * waves, busiest * crowd, memory)) / clock
