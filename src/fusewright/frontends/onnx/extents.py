"""A model's shape arithmetic, folded into extents.

`Shape` of a tensor with run-time extents gives an `ExtentTensor`: an ordinary tensor that kernels
can read, which also carries its elements as expressions. Operators with a rule here work on the
expressions. Any other operator sees the ordinary tensor, so a missing rule costs only the reuse of
kernels: `Tensor.known` then pins the extents.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from fusewright.core.dtypes import BOOL, F32, F64, I32, I64, DType, HostArray
from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, Symbolic, ceil_div, product
from fusewright.frontends.onnx.files import DTYPES
from fusewright.frontends.onnx.registry import Node, call_lowering
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.lang.values import Value, cast, select

_MOST_ELEMENTS = 64
_LARGEST_FACTOR = 1 << 12


class ExtentTensor(Tensor):
    """The contents are `elements / divisor`. Only a float tensor has a divisor other than 1."""

    __slots__ = ("divisor", "elements")

    def __init__(self, elements: HostArray, dtype: DType, divisor: int) -> None:
        def pick(position: Value) -> Value:
            *others, value = (cast(element, dtype) for element in elements.flat)
            for number, other in enumerate(others):
                value = select(position == number, other, value)
            return value if divisor == 1 else value / divisor

        plain = ops.elementwise(pick, ops.reshape(ops.arange(elements.size), elements.shape))
        super().__init__(plain.op, plain.inputs, plain.shape, plain.dtype)
        self.elements, self.divisor = elements, divisor


def from_extents(elements: Any, dtype: DType = I64, divisor: int = 1) -> Tensor:
    array = np.array(elements, object)
    if any(isinstance(element, Symbolic) for element in array.flat):
        return ExtentTensor(array, dtype, divisor)
    return ops.constant(array if divisor == 1 else array / divisor, dtype)


def extents(tensor: Tensor) -> list[Extent]:
    """The elements of an integer tensor that is needed while tracing."""
    if tensor.size > 1 << 16:
        raise ModelError(f"{tensor} is too large for a list of sizes or axes")
    if isinstance(tensor, ExtentTensor) and tensor.divisor == 1:
        return list(tensor.elements.flat)
    return [int(element) for element in tensor.known().flat]


def extent(tensor: Tensor) -> Extent:
    [only] = extents(tensor)
    return only


def integers(tensor: Tensor) -> list[int]:
    return [int(element) for element in extents(tensor)]


def _truncating_divide(a: Extent, b: Extent) -> Extent:
    if b == 0:
        return 0
    size = (-a if a < 0 else a) // (-b if b < 0 else b)
    return -size if (a < 0) != (b < 0) else size


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: -a if a < 0 else a,
    "Min": lambda *parts: min(parts),
    "Max": lambda *parts: max(parts),
    "Sum": lambda *parts: reduce(operator.add, parts),
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
# Operators that only move the elements of their first input; Concat moves those of all.
_MOVEMENTS = frozenset({
    "Concat", "Expand", "Flatten", "Gather", "GatherElements", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip


def fold(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor] | None:
    """The node's results as expressions, or None where no rule applies."""
    given = [tensor for tensor in inputs if tensor is not None]
    if node.domain or not any(isinstance(tensor, ExtentTensor) for tensor in given):
        return None
    if node.kind in _MOVEMENTS:
        return _move(node, inputs)
    first = given[0]
    if isinstance(first, ExtentTensor) and (result := _scale_or_round(node, first, given[1:])):
        return result
    arrays: list[Any] = [_whole_elements(tensor) for tensor in given]
    if any(array is None for array in arrays):
        return None
    dtype = given[-1].dtype
    function = _ARITHMETIC.get(node.kind)
    if node.kind in _COMPARISONS:
        function, dtype = _COMPARISONS[node.kind], BOOL
    elif node.kind == "Div" and dtype.kind == "i":
        function = _truncating_divide
    elif node.kind == "Mod" and not node.attributes.get("fmod") and np.all(arrays[1] != 0):
        function = operator.mod
    elif (
        node.kind == "ReduceProd"
        and first.ndim == 1
        and "noop_with_empty_axes" not in (name for name, value in node.attributes.items() if value)
    ):
        total = product(arrays[0].flat)
        return [from_extents([total] if node.attributes.get("keepdims", 1) else total, first.dtype)]
    if function is None or np.broadcast(*arrays).size > _MOST_ELEMENTS:
        return None
    return [from_extents(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype)]


def _whole_elements(tensor: Tensor) -> HostArray | None:
    if isinstance(tensor, ExtentTensor):
        return tensor.elements if tensor.divisor == 1 else None
    data = tensor.data
    if data is None or data.size > _MOST_ELEMENTS:
        return None
    if data.dtype.kind == "f" and not ((abs(data) < _LARGEST_FACTOR) & (data == data // 1)).all():
        return None
    return data.astype(I64).astype(object)


def _move(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor] | None:
    """Run the operator itself on the elements' positions in a table, and look the results up."""
    moved: Sequence[Any] = inputs if node.kind == "Concat" else inputs[:1]
    table: list[Extent] = []
    positions: list[Tensor | None] = []
    for tensor in moved:
        elements = _whole_elements(tensor)
        if elements is None:
            return None
        positions.append(
            ops.constant(len(table) + np.arange(elements.size).reshape(elements.shape))
        )
        table.extend(elements.flat)
    results: list[Any] = [t.data for t in call_lowering(node, [*positions, *inputs[len(moved) :]])]
    if any(result is None or result.size > _MOST_ELEMENTS for result in results):
        return None
    return [from_extents(np.array(table, object)[result], moved[0].dtype) for result in results]


def _scale_or_round(node: Node, x: ExtentTensor, others: Sequence[Tensor]) -> list[Tensor] | None:
    """Casts, and the float arithmetic with which exporters scale an image's size."""
    if node.kind in ("Cast", "CastLike"):
        dtype = others[0].dtype if others else DTYPES[node.attributes["to"]]
        if dtype in (I32, I64):
            whole = np.frompyfunc(_truncating_divide, 2, 1)(x.elements, x.divisor)
            return [from_extents(whole, dtype)]
        return [from_extents(x.elements, dtype, x.divisor)] if dtype in (F32, F64) else None
    if node.kind in ("Floor", "Ceil"):
        rounded = operator.floordiv if node.kind == "Floor" else ceil_div
        return [from_extents(np.frompyfunc(rounded, 2, 1)(x.elements, x.divisor), x.dtype)]
    if node.kind not in ("Mul", "Div") or x.dtype.kind != "f":
        return None
    data = others[0].data
    if data is None or data.size > _MOST_ELEMENTS or not (np.isfinite(data) & (data > 0)).all():
        return None
    power = 1 if node.kind == "Mul" else -1
    factors = [Fraction(float(number)) ** power for number in data.flat]
    common = math.lcm(*(factor.denominator for factor in factors))
    scaled = [int(factor * common) for factor in factors]
    if max(common * x.divisor, *scaled) > _LARGEST_FACTOR:
        return None
    elements = x.elements * np.array(scaled, object).reshape(data.shape)
    return [from_extents(elements, x.dtype, common * x.divisor)]
