"""Sequences that exist only while tracing, as exporters use them for a list of tensors."""

from collections.abc import Sequence

import numpy as np

from fusewright.core.dtypes import I64
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.core.extent import Extent, hint
from fusewright.frontends.onnx.registry import Flag, lowers
from fusewright.graph import ops
from fusewright.graph.shapes import extent, extents
from fusewright.graph.tensor import Tensor

MAX_ITEMS = 4096


class TensorList(Tensor):
    """To anything else this is an empty tensor."""

    __slots__ = ("items",)

    def __init__(self, items: Sequence[Tensor]) -> None:
        empty = ops.constant(np.empty(0, np.float32))
        super().__init__(empty.op, (), empty.shape, empty.dtype)
        self.items = list(items)


def _items(sequence: Tensor) -> list[Tensor]:
    if not isinstance(sequence, TensorList):
        raise UnsupportedError("a sequence cannot cross a host step")
    return list(sequence.items)


@lowers("OptionalHasElement")
def has_element(x: Tensor | None = None) -> Tensor:
    return ops.constant(x is not None)


@lowers("OptionalGetElement")
def get_element(x: Tensor) -> Tensor:
    return x


@lowers("SequenceConstruct", "SequenceEmpty")
def construct(*items: Tensor, dtype: int = 1) -> Tensor:
    return TensorList(items)


@lowers("SequenceLength")
def length(sequence: Tensor) -> Tensor:
    return ops.constant(len(_items(sequence)), I64)


@lowers("SequenceAt")
def at(sequence: Tensor, position: Tensor) -> Tensor:
    return _items(sequence)[extent(position)]


@lowers("SequenceInsert")
def insert(sequence: Tensor, item: Tensor, position: Tensor | None = None) -> Tensor:
    items = _items(sequence)
    place = len(items) if position is None else int(extent(position))
    if abs(place) > len(items):
        raise ModelError(f"position {place} is outside a sequence of {len(items)}")
    items.insert(place, item)
    return TensorList(items)


@lowers("SequenceErase")
def erase(sequence: Tensor, position: Tensor | None = None) -> Tensor:
    items = _items(sequence)
    del items[-1 if position is None else extent(position)]
    return TensorList(items)


@lowers("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: Flag = 1
) -> Tensor:
    sizes: list[Extent] = [1] if split is None else extents(split)
    if split is None or not split.ndim:
        whole, rest = x.shape[axis] // sizes[0], x.shape[axis] % sizes[0]
        if hint(whole) > MAX_ITEMS:
            raise UnsupportedError(f"a sequence of more than {MAX_ITEMS} tensors")
        sizes = sizes * int(whole) + ([rest] if rest else [])
    parts = ops.split(x, sizes, axis)
    drop = split is None and not keepdims
    return TensorList([ops.squeeze(part, axis) if drop else part for part in parts])


@lowers("ConcatFromSequence")
def concat_from_sequence(sequence: Tensor, *, axis: int, new_axis: Flag = 0) -> Tensor:
    return (ops.stack if new_axis else ops.concatenate)(_items(sequence), axis)
