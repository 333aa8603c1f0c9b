"""Data movement that a sliding window can do for nothing: padding, and space-to-batch."""

from __future__ import annotations

from dataclasses import replace

from fusewright.core.extent import Extent, same, same_shape
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import identity
from fusewright.graph.rewrites.engine import Rewriter
from fusewright.graph.tensor import Tensor


def offsets(tensor: Tensor) -> list[int] | None:
    """Where a slice or a constant pad starts in its source, along each axis."""
    op = tensor.op
    if not isinstance(op, p.Reindex) or len(tensor.inputs) > 1:
        return None
    if tensor.inputs[0].ndim != tensor.ndim:
        return None
    shifts = [a - b for a, b in zip(op.formula.results, op.formula.parameters, strict=True)]
    return [shift.data for shift in shifts] if all(s.op == "const" for s in shifts) else None


def fold_padding(rewriter: Rewriter) -> None:
    rewriter.apply(_fold_padding)


def _fold_padding(tensor: Tensor) -> Tensor | None:
    op = tensor.op
    if not isinstance(op, p.Conv | p.Pool):
        return None
    padded, *others = tensor.inputs
    order = list(range(padded.ndim))
    if isinstance(padded.op, p.Transpose):
        order, [padded] = list(padded.op.order), padded.inputs
    if (starts := offsets(padded)) is None or not isinstance(padded.op, p.Reindex):
        return None
    # A zero is a value like any other to a maximum, whose own padding takes no part.
    fill = op.fill if isinstance(op, p.Conv) else identity(op.kind, padded.dtype)
    x = ops.transpose(padded.inputs[0], order)
    before = [-starts[axis] for axis in order]
    after = [padded.shape[a] - n - b for a, n, b in zip(order, x.shape, before, strict=True)]
    if padded.op.fill != fill or not all(same(w[a], 0) for w in (before, after) for a in (0, -1)):
        return None
    if any(width < 0 for width in (*before, *after)) or same(x.size, 0):
        return None
    widths = tuple(own + more for own, more in zip(op.window.before, before[1:-1], strict=True))
    folded = replace(op, window=replace(op.window, before=widths))
    return ops.build(folded, [x, *others], tensor.shape, tensor.dtype)


def recognise_dilation(rewriter: Rewriter) -> None:
    """A convolution after space-to-batch is a dilated one before it. The rearrangement then meets
    the model's batch-to-space, and they cancel."""
    if rewriter.contains(p.Transpose):
        rewriter.apply(_dilate)


def _dilate(tensor: Tensor) -> Tensor | None:
    op = tensor.op
    if not isinstance(op, p.Conv) or not isinstance(tensor.inputs[0].op, p.Reshape):
        return None
    batched, weights = tensor.inputs
    [view], rank = batched.inputs, tensor.ndim - 2
    order = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), 2 * rank + 1)
    if view.op != p.Transpose(order) or set(op.window.stride) != {1}:
        return None
    blocks, batch = [int(n) for n in view.shape[:rank]], view.shape[rank]
    if not same_shape(view.shape[rank + 1 :], batched.shape[1:]):
        return None

    def spread(cells: Tensor) -> list[Extent]:
        return [n * block for n, block in zip(cells.shape[1:-1], blocks, strict=True)]

    window = replace(
        op.window,
        dilation=tuple(d * block for d, block in zip(op.window.dilation, blocks, strict=True)),
        before=tuple(n * block for n, block in zip(op.window.before, blocks, strict=True)),
    )
    x = ops.reshape(view.inputs[0], [batch, *spread(batched), batched.shape[-1]])
    shape = [batch, *spread(tensor), tensor.shape[-1]]
    dilated = ops.build(replace(op, window=window), [x, weights], shape, tensor.dtype)
    split = [n for pair in zip(tensor.shape[1:-1], blocks, strict=True) for n in pair]
    return ops.reshape(
        ops.transpose(ops.reshape(dilated, [batch, *split, shape[-1]]), order), tensor.shape
    )
