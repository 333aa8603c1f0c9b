"""Tensors that hold shapes, so that a model's shape arithmetic folds into extents.

An `ExtentTensor` is an ordinary tensor that kernels can read, which also carries its elements as
expressions. `combine` and `move` work on the expressions, and give None where they cannot. Anything
else sees the ordinary tensor, so a missing rule costs only the reuse of kernels: `Tensor.known`
then pins the extents.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.core.dtypes import I64, DType, HostArray
from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, Symbolic, hint
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.lang.values import Value, cast, select

MOST_ELEMENTS = 64
LARGEST_FACTOR = 1 << 12  # Keeps float products with an extent exact.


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
    # Kernels compute extents in 32 bits, so a larger one is pinned.
    array.flat[:] = [n if -(1 << 31) < n < 1 << 31 else int(n) for n in array.flat]
    if any(isinstance(element, Symbolic) for element in array.flat):
        return ExtentTensor(array, dtype, divisor)
    return ops.constant(array if divisor == 1 else array / divisor, dtype)


def extents(tensor: Tensor) -> list[Extent]:
    """The elements of an integer tensor that is needed while tracing."""
    if hint(tensor.size) > 1 << 16:
        raise ModelError(f"{tensor} is too large for a list of sizes or axes")
    if isinstance(tensor, ExtentTensor) and tensor.divisor == 1:
        return list(tensor.elements.flat)
    return [int(element) for element in tensor.known().flat]


def extent(tensor: Tensor) -> Extent:
    [only] = extents(tensor)
    return only


def integers(tensor: Tensor) -> list[int]:
    return [int(element) for element in extents(tensor)]


def truncating_divide(a: Extent, b: Extent) -> Extent:
    if b == 0:
        return 0
    size = (-a if a < 0 else a) // (-b if b < 0 else b)
    return -size if (a < 0) != (b < 0) else size


def whole_elements(tensor: Tensor) -> HostArray | None:
    """The elements as an object array of extents, if they are few, known and whole."""
    if isinstance(tensor, ExtentTensor):
        return tensor.elements if tensor.divisor == 1 else None
    data = tensor.data
    if data is None or data.size > MOST_ELEMENTS:
        return None
    if data.dtype.kind == "f" and not ((abs(data) < LARGEST_FACTOR) & (data == data.round())).all():
        return None
    return data.astype(I64).astype(object)


def combine(function: Callable[..., Any], tensors: Sequence[Tensor], dtype: DType) -> Tensor | None:
    """A Python function of extents, mapped over the broadcast tensors."""
    arrays: list[Any] = [whole_elements(tensor) for tensor in tensors]
    if any(array is None for array in arrays) or np.broadcast(*arrays).size > MOST_ELEMENTS:
        return None
    return from_extents(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype)


def move(
    function: Callable[[list[Tensor]], Sequence[Tensor]], tensors: Sequence[Tensor]
) -> list[Tensor] | None:
    """The results of a function that only rearranges the tensors' elements.

    It is run on the elements' positions in a table, where its results are then looked up.
    """
    table: list[Extent] = []
    positions = []
    for tensor in tensors:
        elements = whole_elements(tensor)
        if elements is None:
            return None
        numbers = len(table) + np.arange(elements.size)
        positions.append(ops.constant(numbers.reshape(elements.shape)))
        table.extend(elements.flat)
    results: list[Any] = [result.data for result in function(positions)]
    if any(result is None or result.size > MOST_ELEMENTS for result in results):
        return None
    return [from_extents(np.array(table, object)[result], tensors[0].dtype) for result in results]
