"""The cost model for GPUs: a kernel's time from what one thread and one workgroup of it do.

A kernel with few workgroups is a chain of latencies. One with many is limited by the busiest part
of a multiprocessor, or by memory. The constants are cycles, fitted to measurements on Hopper; other
GPUs differ in their rates more than in these proportions.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import hypot
from typing import NamedTuple

from fusewright.core.target import Target

REGISTER_FILE = 65536
_RESIDENT_THREADS = 2048


class Work(NamedTuple):
    """The first five count for one thread, the others for a workgroup."""

    instructions: float = 0
    trips: float = 0  # Loads from memory that wait for one another.
    barriers: float = 0
    registers: float = 0
    stalls: float = 0  # Products of the matrix atom, each weighted by how long it is waited for.
    products: float = 0  # Of the matrix atom.
    wavefronts: float = 0  # Cycles of the path to shared memory and the first cache.
    fetched: float = 0  # Bytes to and from the second cache.
    prefetched: float = 0  # The same, while the previous kernel still runs.
    shared: float = 0  # Bytes.


@dataclass(frozen=True)
class Cycles:
    # Latency, along one thread.
    start: float = 8.6
    instruction: float = 0.83
    stall: float = 5.7
    trip: float = 450
    barrier: float = 18
    # Throughput, of one multiprocessor.
    workgroup: float = 9.3
    subgroup: float = 1
    issue: float = 0.39  # For each instruction of a subgroup.
    product: float = 2.4
    wavefront: float = 0.86
    byte: float = 0.016
    early_byte: float = 0.0043
    # Plain factors.
    memory: float = 1.8  # A kernel's time in memory, over that of a copy.
    packing: float = 0.89  # Compilers need fewer registers than are counted.
    spill: float = 2  # Slowdown, for each share of registers over the limit.
    overlap: float = 1.3  # The norm that adds latency to throughput: 1 for none hidden.


CYCLES = Cycles()


def most_registers(threads: int) -> int:
    return min(REGISTER_FILE // threads, 255)


def busy_cycles(work: Work, threads: int, crowd: int, shared_capacity: int) -> float:
    """For `crowd` workgroups on one multiprocessor. A capacity of 0 leaves shared memory out."""
    c = CYCLES
    registers = work.registers * c.packing
    resident = min(_RESIDENT_THREADS / threads, REGISTER_FILE / (threads * registers), 32)
    if shared_capacity:
        resident = min(resident, shared_capacity // (int(work.shared) + 1024))
    waves = max(crowd / max(resident, 1), 1)
    latency = work.instructions * c.instruction + work.stalls * c.stall + work.barriers * c.barrier
    latency += (work.trips - (waves == 1) * min(work.trips, 0.7)) * c.trip
    throughput = hypot(
        work.instructions * threads / 32 * c.issue + c.workgroup + c.subgroup * threads / 32,
        work.products * c.product,
        work.wavefronts * c.wavefront,
        work.fetched * c.byte + work.prefetched * (c.early_byte if waves == 1 else c.byte),
    )
    total: float = ((latency * waves) ** c.overlap + (throughput * crowd) ** c.overlap) ** (
        1 / c.overlap
    )
    return total * (1 + c.spill * max(registers / most_registers(threads) - 1, 0))


def clock(target: Target) -> float:
    """Cycles in a microsecond, of a multiprocessor with 128 multiply-add lanes."""
    return target.rates.flops_per_us / (target.rates.units * 256)


def microseconds(work: Work, threads: int, workgroups: int, moved: float, target: Target) -> float:
    rates = target.rates
    crowd = -(-workgroups // rates.units)
    busy = busy_cycles(work, threads, crowd, max(target.max_shared_bytes, 64 << 10)) + CYCLES.start
    return rates.dispatch_us + hypot(
        busy / clock(target), CYCLES.memory * moved / rates.bytes_per_us
    )
