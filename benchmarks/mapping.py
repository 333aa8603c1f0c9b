"""`model.map` beside its bounds: `python -m benchmarks.mapping MODEL [--device cuda]`."""

import argparse
import time
from collections.abc import Callable
from math import prod

import numpy as np

import fusewright as fw
from fusewright.samples import random_array

_DISTINCT_BYTES = 150 << 20  # More than a processor's cache holds.


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model with one input")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()

    model = fw.load(options.model, options.device, options.precision)
    [spec] = model.inputs
    shape = tuple(extent if isinstance(extent, int) else 1 for extent in spec.shape)
    count = min(max(_DISTINCT_BYTES // (prod(shape) * spec.dtype.itemsize), options.batch), 1000)
    distinct = list(random_array((count, *shape), spec.dtype))
    items = [distinct[i % count] for i in range(options.items)]

    first = next(model.map(items[: options.batch], options.batch))
    [batcher] = model.batchers.values()
    host = np.concatenate(items[: batcher.size])
    resident = fw.to_device(host, model.device)
    assert all(np.isfinite(array).all() for array in first.values())

    def compute() -> None:
        for _ in range(10):
            batcher.model.run([resident])
        model.synchronize()

    def copy() -> None:
        resident.write(host)
        model.synchronize()

    mapped = best_seconds(lambda: sum(1 for _ in model.map(items, options.batch)), 2) / len(items)
    bounds = {
        "resident": best_seconds(compute, 5) / 10 / batcher.size,
        "copy from NumPy": best_seconds(copy, 5) / batcher.size,
    }
    for name, seconds in {"map": mapped, **bounds}.items():
        print(f"{name}: {seconds * 1e6:.1f} µs an item, {items[0].nbytes / seconds / 1e9:.1f} GB/s")
    print(f"map reaches {max(bounds.values()) / mapped:.0%} of the slower bound")


if __name__ == "__main__":
    main()
