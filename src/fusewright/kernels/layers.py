"""Layers: the anchors that can be stages of one kernel, described alike.

Each maps [*outer, channels] to [*outer, channels]. A dense layer mixes channels; a channelwise one
keeps them apart. Either may look through a window over the outer axes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal

from fusewright.core.extent import Extent, Shape, Symbolic, same, same_shape
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import identity
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Surroundings


class Nibbles(p.Constant):
    """Int8 weights that fit four bits. A dense stage stores two in a byte."""


@dataclass(frozen=True, eq=False)
class Layer:
    kind: Literal["dense", "depthwise", "sum", "max", "copy", "norm"]
    x: Tensor
    result: Tensor
    weights: Tensor | None = None
    window: p.Window | None = None  # Over every outer axis. None: each position reads itself.
    groups: int = 1
    fill: Any = 0
    around: Surroundings = field(default_factory=Surroundings)

    @property
    def outer(self) -> Shape:
        return self.result.shape[:-1]

    @property
    def channels(self) -> Extent:
        return self.result.shape[-1]

    @cached_property
    def taps(self) -> int:
        return prod(self.window.size) if self.window else 1

    @cached_property
    def depth(self) -> Extent:
        """The input channels behind one output channel."""
        return self.x.shape[-1] // self.groups if self.kind == "dense" else 1

    @property
    def is_batched(self) -> bool:
        """Each matrix of the batch has its own right-hand side."""
        return isinstance(self.result.op, p.MatMul) and self.result.inputs[1].ndim > 2

    @property
    def has_packed_weights(self) -> bool:
        return self.weights is not None and self.weights.data is not None and not self.is_batched

    @property
    def can_chain(self) -> bool:
        if isinstance(self.channels, Symbolic) or isinstance(self.x.shape[-1], Symbolic):
            return False
        if self.kind == "dense":
            return self.groups == 1 and self.has_packed_weights
        return self.channels == self.x.shape[-1]


def as_layer(anchor: Tensor, around: Surroundings | None = None) -> Layer | None:
    op, around = anchor.op, around or Surroundings()
    match op:
        case p.MatMul():
            return Layer("dense", anchor.inputs[0], anchor, anchor.inputs[1], around=around)
        case p.Conv():
            x, weights = anchor.inputs
            is_depthwise = op.groups > 1 and same(weights.shape[-1], 1)
            window = _outer_window(op.window, anchor)
            kind: Any = "depthwise" if is_depthwise else "dense"
            return Layer(kind, x, anchor, weights, window, op.groups, op.fill, around)
        case p.Normalize() if anchor.ndim > 1 and anchor.dtype.itemsize <= 4:
            return Layer("norm", anchor.inputs[0], anchor, around=around)
        case p.Pool():
            return _pooling(anchor, op.kind, op.window, around)
        case p.Reduce(kind="sum" | "max") if anchor.ndim > 2:
            size = anchor.inputs[0].shape[1:-1]
            spatial = tuple(axis for axis, extent in enumerate(size, 1) if not same(extent, 1))
            fixed = [extent for extent in size if isinstance(extent, int)]
            if op.axes == spatial and len(fixed) == len(size):
                ones = (1,) * len(size)
                return _pooling(
                    anchor,
                    op.kind,
                    p.Window(tuple(fixed), tuple(fixed), ones, (0,) * len(size)),
                    around,
                )
    return None


def _pooling(anchor: Tensor, kind: Any, window: p.Window, around: Surroundings) -> Layer:
    x = anchor.inputs[0]
    return Layer(
        kind, x, anchor, None, _outer_window(window, anchor), 1, identity(kind, x.dtype), around
    )


def _outer_window(window: p.Window, anchor: Tensor) -> p.Window | None:
    is_trivial = {*window.size, *window.stride} == {1} and all(same(n, 0) for n in window.before)
    if is_trivial and same_shape(anchor.shape[:-1], anchor.inputs[0].shape[:-1]):
        return None
    return p.Window(
        (1, *window.size), (1, *window.stride), (1, *window.dilation), (0, *window.before)
    )


def staging(layer: Layer) -> Layer:
    """A stage that copies the layer's input to shared memory, prologue and padding included."""
    return Layer(
        "copy", layer.x, layer.x, around=Surroundings(prologue_cost=layer.around.prologue_cost)
    )
