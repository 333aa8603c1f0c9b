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
_SPILLING = 3.0  # How many times slower a kernel gets when its registers do not fit.


class Work(NamedTuple):
    """The first four count for one thread, the others for a workgroup."""

    instructions: float = 0
    trips: float = 0  # Loads from memory that wait for one another.
    barriers: float = 0
    registers: float = 0
    products: float = 0  # Of the matrix atom.
    wavefronts: float = 0  # Cycles of the path to shared memory and the first cache.
    fetched: float = 0  # Bytes to and from the second cache.
    prefetched: float = 0  # The same, while the previous kernel still runs.
    shared: float = 0  # Bytes.


@dataclass
class Cycles:
    instruction: float = 0.6
    trip: float = 200
    barrier: float = 20
    issue: float = 0.4  # For each instruction of a subgroup, on a multiprocessor.
    product: float = 3.0
    wavefront: float = 1.0
    byte: float = 0.03
    early_byte: float = 0.005
    workgroup: float = 10
    memory: float = 1.0  # The share of the memory's time that nothing hides.
    start: float = 10


CYCLES = Cycles()


def most_registers(threads: int) -> int:
    return min(REGISTER_FILE // threads, 255)


def busy_cycles(work: Work, threads: int, crowd: int, shared_capacity: int) -> float:
    """For `crowd` workgroups on one multiprocessor. A capacity of 0 leaves shared memory out."""
    c = CYCLES
    resident = min(_RESIDENT_THREADS // threads, REGISTER_FILE // int(threads * work.registers), 32)
    if shared_capacity:
        resident = min(resident, shared_capacity // (int(work.shared) + 1024))
    waves = max(crowd / max(resident, 1), 1)
    latency = work.instructions * c.instruction + work.trips * c.trip + work.barriers * c.barrier
    throughput = hypot(
        work.instructions * threads / 32 * c.issue + c.workgroup,
        work.products * c.product,
        work.wavefronts * c.wavefront,
        work.fetched * c.byte + work.prefetched * (c.early_byte if waves == 1 else c.byte),
    )
    total = latency * waves + throughput * crowd
    return total * _SPILLING if work.registers > most_registers(threads) else total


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
