"""A large first convolution, over an image of few channels, reads a regrouped copy of it.

Three channels make every load a narrow one. With the pixels of each row of a window side by side,
and padded to whole chunks, the convolution reads chunks like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from fusewright.core.dtypes import F32
from fusewright.core.extent import hint
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.rewrites.engine import Rewriter
from fusewright.graph.tensor import Graph, Tensor, topological_order
from fusewright.lang.values import Value, select

_CHUNK = 8
# Below these, the copy costs more than it saves.
_FEWEST_TAPS, _FEWEST_PRODUCTS = 36, 50_000_000
_MOST_GROWTH = 4


class _Regrouped(p.Window):
    """Marks a convolution's window as one over a regrouped image."""


def regroup_stems(graph: Graph) -> Graph:
    if not any(map(_is_stem, topological_order(graph.results))):
        return graph
    rewriter = Rewriter(graph)
    rewriter.apply(lambda tensor: _regrouped(tensor) if _is_stem(tensor) else None)
    return rewriter.finish()


def regrouped_images(order: Sequence[Tensor]) -> list[Tensor]:
    """The copies, which must be stored to be of any use."""
    return [
        tensor.inputs[0]
        for tensor in order
        if isinstance(tensor.op, p.Conv) and isinstance(tensor.op.window, _Regrouped)
    ]


def _is_stem(tensor: Tensor) -> bool:
    op = tensor.op
    if not isinstance(op, p.Conv) or tensor.dtype != F32 or op.groups > 1 or op.fill:
        return False
    weights = tensor.inputs[1].data
    if weights is None or weights.shape[-1] >= _CHUNK:
        return False
    channels, taps = weights.shape[-1], prod(op.window.size)
    growth = _padded(op.window.size[-1] * channels) / (op.window.stride[-1] * channels)
    is_large = taps >= _FEWEST_TAPS and hint(tensor.size) * taps * channels >= _FEWEST_PRODUCTS
    return is_large and growth <= _MOST_GROWTH


def _padded(count: int) -> int:
    return -(-count // _CHUNK) * _CHUNK


def _regrouped(conv: Tensor) -> Tensor:
    assert isinstance(conv.op, p.Conv)
    (x, weights), window = conv.inputs, conv.op.window
    *outer, size, channels = weights.known().shape
    used = size * channels

    def source(at: list[Value]) -> list[Value]:
        *position, column, lane = at
        pixel = column * window.stride[-1] + lane // channels * window.dilation[-1]
        return [*position, pixel - window.before[-1], select(lane < used, lane % channels, -1)]

    image = ops.reindex(x, (*x.shape[:-2], conv.shape[-2], _padded(used)), source, fill=0)
    filters = np.zeros((*outer, 1, _padded(used)), weights.dtype)
    filters[..., :used] = weights.known().reshape(*outer, 1, used)
    taps, stride, dilation = ((*n[:-1], 1) for n in (window.size, window.stride, window.dilation))
    narrower = _Regrouped(taps, stride, dilation, (*window.before[:-1], 0))
    return Tensor(p.Conv(narrower), [image, ops.constant(filters)], conv.shape, conv.dtype)
