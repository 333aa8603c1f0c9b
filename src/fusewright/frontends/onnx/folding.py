"""The rules by which ONNX operators work on tensors that hold shapes. See `graph.shapes`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from fusewright.core.dtypes import BOOL, F32, F64, I32, I64
from fusewright.core.extent import ceil_div, product
from fusewright.frontends.onnx.files import DTYPES
from fusewright.frontends.onnx.registry import Node, call_lowering
from fusewright.graph import shapes
from fusewright.graph.shapes import ExtentTensor, from_extents
from fusewright.graph.tensor import Tensor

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
_DIVISIONS: dict[str, Callable[..., Any]] = {
    "Div": shapes.truncating_divide,
    "Mod": lambda a, b: a % b if b else a,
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
        count = len(given) if node.kind == "Concat" else 1
        return shapes.move(lambda x: call_lowering(node, [*x, *inputs[count:]]), given[:count])
    result = None
    if isinstance(given[0], ExtentTensor):
        result = _of_one(node, given[0], given[1:])
    result = _elementwise(node, given) if result is None else result
    return None if result is None else [result]


def _elementwise(node: Node, given: Sequence[Tensor]) -> Tensor | None:
    dtype = given[-1].dtype
    if node.kind in _COMPARISONS:
        return shapes.combine(_COMPARISONS[node.kind], given, BOOL)
    if node.kind in _ARITHMETIC:
        return shapes.combine(_ARITHMETIC[node.kind], given, dtype)
    if node.kind in _DIVISIONS and dtype.kind == "i" and not node.attributes.get("fmod"):
        return shapes.combine(_DIVISIONS[node.kind], given, dtype)
    return None


def _of_one(node: Node, x: ExtentTensor, others: Sequence[Tensor]) -> Tensor | None:
    """Casts, a shape's product, and the float arithmetic that scales an image's size."""
    match node.kind:
        case "Cast" | "CastLike":
            dtype = others[0].dtype if others else DTYPES[node.attributes["to"]]
            if dtype in (I32, I64):
                whole = np.frompyfunc(shapes.truncating_divide, 2, 1)(x.elements, x.divisor)
                return from_extents(whole, dtype)
            return from_extents(x.elements, dtype, x.divisor) if dtype in (F32, F64) else None
        case "Floor" | "Ceil":
            rounded = operator.floordiv if node.kind == "Floor" else ceil_div
            return from_extents(np.frompyfunc(rounded, 2, 1)(x.elements, x.divisor), x.dtype)
        case "ReduceProd" if x.ndim == x.divisor == 1:
            if not node.attributes.get("noop_with_empty_axes"):
                total = product(x.elements.flat)
                keep = node.attributes.get("keepdims", 1)
                return from_extents([total] if keep else total, x.dtype)
        case "Mul" | "Div" if x.dtype.kind == "f":
            return _scaled(x, others[0], 1 if node.kind == "Mul" else -1)
    return None


def _scaled(x: ExtentTensor, by: Tensor, power: int) -> Tensor | None:
    data = by.data
    if data is None or data.size not in (1, x.size) or not (np.isfinite(data) & (data > 0)).all():
        return None
    factors = [Fraction(float(number)) ** power for number in data.flat]
    common = math.lcm(*(factor.denominator for factor in factors))
    scaled = [int(factor * common) for factor in factors]
    divisor = common * x.divisor
    # Dividing by anything but a power of two rounds, and only one rounding is known to be harmless.
    if max(divisor, *scaled) > shapes.LARGEST_FACTOR or x.divisor & (x.divisor - 1):
        return None
    return from_extents(x.elements * np.array(scaled, object).reshape(data.shape), x.dtype, divisor)
