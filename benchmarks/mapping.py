"""`model.map` over many images, and the bounds that it works under. Times are for one item."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

import fusewright as fw
from benchmarks.harness import Contender
from benchmarks.workloads import Workload

ITEMS = 10_000
BATCH = 64
_DISTINCT = 256  # Together, more than a processor's cache holds.


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def mapped(workload: Workload, device: str) -> Contender:
    model, [x] = fw.load(workload.path, device, "fp16"), workload.inputs()
    distinct = [x.copy() for _ in range(_DISTINCT)]
    items = [distinct[n % _DISTINCT] for n in range(ITEMS)]
    *_, last = model.map(items[: 4 * BATCH], BATCH)
    return Contender(
        {"host": lambda: _seconds(lambda: sum(1 for _ in model.map(items, BATCH))) / ITEMS},
        list(last.values()),
    )


def slower_bound(workload: Workload, device: str) -> Contender:
    """Of computing on resident batches, and of copying them in from NumPy."""
    model, [x] = fw.load(workload.path, device, "fp16"), workload.inputs()
    next(model.map([x] * BATCH, BATCH))
    [batcher] = model.batchers.values()
    hosts = [np.concatenate([x] * batcher.size) for _ in range(_DISTINCT // BATCH)]
    resident = fw.to_device(hosts[0], device)

    def each(work: Callable[[np.ndarray], object]) -> float:
        seconds = _seconds(lambda: ([work(host) for host in hosts], model.synchronize()))
        return seconds / len(hosts) / batcher.size

    def compute(_: np.ndarray) -> None:
        batcher.model.run([resident])

    return Contender({"host": lambda: max(each(compute), each(resident.write))})
