"""The cost model for GPUs: a kernel's time from what one thread and one workgroup of it do.

A kernel with few workgroups is a chain of latencies. One with many is limited by the busiest part
of a multiprocessor, or by memory. The constants are cycles, fitted to measurements on an H100;
other GPUs differ in their rates more than in these proportions.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import hypot
from typing import NamedTuple

from fusewright.core.target import Target

REGISTER_FILE = 65536
_RESIDENT_THREADS = 2048


class Work(NamedTuple):
    """The first four count for one thread, the others for a workgroup."""

    instructions: float = 0
    trips: float = 0  # Loads from memory that wait for one another.
    barriers: float = 0
    registers: float = 0
    products: float = 0  # Of the matrix atom.
    wavefronts: float = 0  # Cycles of the path to shared memory and the first cache.
    fetched: float = 0  # Bytes from the second cache.
    prefetched: float = 0  # The same, while the previous kernel still runs.
    shared: float = 0  # Bytes.


def together(stages: list[Work]) -> Work:
    total = Work(*map(sum, zip(*stages, strict=True)))
    return total._replace(registers=max(stage.registers for stage in stages))


@dataclass
class Cycles:
    start: float = 700
    instruction: float = 2.5
    trip: float = 500
    barrier: float = 100
    issue: float = 0.3  # For each instruction of a subgroup, on a multiprocessor.
    product: float = 2.0
    wavefront: float = 1.0
    byte: float = 1 / 40
    early_byte: float = 1 / 80
    workgroup: float = 30
    blend: float = 0.5  # How much of the smaller limits adds to the largest.


CYCLES = Cycles()


def busy_cycles(work: Work, threads: int, crowd: float, waves: float) -> float:
    """For `crowd` workgroups on a multiprocessor, in `waves` that follow one another."""
    c = CYCLES
    latency = work.instructions * c.instruction + work.trips * c.trip + work.barriers * c.barrier
    throughput = hypot(
        work.instructions * threads / 32 * c.issue + c.workgroup,
        work.products * c.product,
        work.wavefronts * c.wavefront,
        work.fetched * c.byte + work.prefetched * (c.early_byte if waves == 1 else c.byte),
    )
    slower, faster = sorted((latency * waves, throughput * crowd), reverse=True)
    return slower + c.blend * faster


def microseconds(work: Work, threads: int, workgroups: int, moved: float, target: Target) -> float:
    rates = target.rates
    resident = min(
        _RESIDENT_THREADS // threads,
        REGISTER_FILE // (threads * int(work.registers)),
        max(target.max_shared_bytes, 64 << 10) // (int(work.shared) + 1024),
        32,
    )
    crowd = -(-workgroups // rates.units)
    waves = max(crowd / max(resident, 1), 1)
    clock = rates.flops_per_us / (rates.units * 256)
    busy = (CYCLES.start + busy_cycles(work, threads, crowd, waves)) / clock
    return rates.dispatch_us + hypot(busy, moved / rates.bytes_per_us)
