"""PyTorch exports `x[..., a:b] = y` as a scatter that lists every element's position.

As a choice between two views it needs no sort and no table, and fuses with its neighbours.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from fusewright.core.dtypes import HostArray
from fusewright.frontends.onnx.operators.movement import along
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import evaluate
from fusewright.graph.tensor import Tensor
from fusewright.lang.values import Value


def assigned_slice(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    """None unless the indices are known, and list a slice of `x` in order."""
    if not _is_known(indices) or not indices.size or not indices.ndim:
        return None
    depth = int(indices.shape[-1])
    named, rest = x.shape[:depth], x.shape[depth:]
    if depth > x.ndim or updates.shape != (*indices.shape[:-1], *rest):
        return None
    sizes = [n for n in named if isinstance(n, int)]
    spans = _spans(evaluate([indices], {})[0], sizes) if len(sizes) == depth else None
    if spans is None:
        return None
    block = updates.reshape(*map(len, spans), *rest)
    chosen = [
        along(ops.constant(np.isin(np.arange(size), span)), axis, x.ndim)
        for axis, (span, size) in enumerate(zip(spans, sizes, strict=True))
        if len(span) < size
    ]
    if not chosen:
        return block

    def source(at: list[Value]) -> list[Value]:
        within = [(i - span.start) // span.step for i, span in zip(at, spans, strict=False)]
        return [*within, *at[depth:]]

    placed = ops.reindex(block, x.shape, source, fill=0)
    return ops.where(reduce(lambda a, b: a & b, chosen), placed, x)


def _is_known(tensor: Tensor) -> bool:
    """Whether it follows from constants alone. Large results of those are not folded."""
    seen, waiting = {tensor}, [tensor]
    while waiting:
        each = waiting.pop()
        steps = each.op.formula.steps if isinstance(each.op, p.Map | p.Reindex) else ()
        varies = not isinstance(each.size, int) or any(step.op == "extent" for step in steps)
        if varies or not isinstance(each.op, (p.Constant, *p.LIGHT)):
            return False
        waiting += [source for source in each.inputs if source not in seen]
        seen.update(each.inputs)
    return True


def _spans(indices: HostArray, sizes: Sequence[int]) -> list[range] | None:
    """The rising ranges, one for each axis, whose product the indices are."""
    columns = indices.reshape(-1, len(sizes)).T
    spans = []
    for column, size in zip(columns, sizes, strict=True):
        first, last = int(column[0]), int(column[-1])
        step = int(column[np.argmax(column != first)]) - first or 1
        if not 0 <= first <= last < size or step < 0:
            return None
        spans.append(range(first, last + 1, step))
    counts = [len(span) for span in spans]
    if np.prod(counts, dtype=object) != columns.shape[1]:
        return None
    grids = np.meshgrid(*spans, indexing="ij", sparse=True)
    pairs = zip(columns, grids, strict=True)
    return spans if all((column.reshape(counts) == grid).all() for column, grid in pairs) else None
