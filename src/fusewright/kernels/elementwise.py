"""The kernel of a group that has no anchor: it only visits each element."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from fusewright.core.extent import Extent, Symbolic, ceil_div, hint, known_factor, product, same
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site
from fusewright.lang.indexing import unflatten
from fusewright.lang.values import Value, iota


def elementwise_schedules(
    first: Tensor, context: Context, is_dense: bool, itemsize: int, cost: int, moved: int
) -> Iterator[Schedule]:
    """`is_dense`: every operand has the result's layout, so rows do not matter."""
    target, rates, size = context.target, context.target.rates, hint(first.size)
    microseconds = rates.dispatch_us + max(
        moved / rates.bytes_per_us, 4 * (cost + 2) * size / rates.flops_per_us
    )
    last = first.shape[-1] if first.ndim else 1
    threads = min(target.max_threads, 256 if size >> 16 else 128)
    width = min(target.vector_bytes // itemsize, 8)
    # Small tensors finish sooner on more threads, as long as each still stores whole words.
    while (
        width > 1
        and width * itemsize > 4
        and size < rates.units * threads * width * (1 + cost // 16)
    ):
        width //= 2
    row = (
        last if isinstance(first.size, Symbolic) and known_factor(last) % width == 0 else first.size
    )
    for rank, repeats in enumerate((2, 1, 4) if size >> 22 and is_dense else (1,)):
        build = partial(_visit, first, row, width, threads, repeats)
        yield Schedule(f"{width} wide, {repeats} a thread", microseconds + rank * 1e-3, build)


def _visit(first: Tensor, row: Extent, width: int, threads: int, repeats: int, site: Site) -> None:
    """Vectors do not cross the ends of rows, which are `row` elements long."""
    k = site.kernel("elementwise", threads)
    is_flat = same(row, first.size)
    per_row = ceil_div(row, width)
    count = per_row if is_flat else product(first.shape[:-1]) * per_row
    workgroup = k.workgroups(ceil_div(count, threads * repeats))
    start = workgroup * threads * repeats + k.thread_id()

    def column(vector: Value) -> Value:
        return (vector if is_flat else vector % per_row) * width

    def finish(vector: Value, mask: Value) -> None:
        along = column(vector) + iota(width)
        if is_flat:
            coords = unflatten(along, first.shape)
        else:
            coords = (*unflatten(vector // per_row, first.shape[:-1]), along)
        site.finish_element(first, coords, None, mask)

    with k.batched_stores():
        for vector in (start + number * threads for number in range(repeats)):
            finish(vector, (vector < count) & (column(vector) + width <= row))
    if known_factor(row) % width:  # Only a flat row is ragged here. The first threads end it.
        with k.when((workgroup == 0) & (k.thread_id() < row % width)):
            last = unflatten(k.thread_id() + row // width * width, first.shape)
            site.finish_element(first, last, None, True)
