"""Activations whose results will be rounded to half precision may be computed as coarsely."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from fusewright.core.dtypes import F32
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor, placeholder
from fusewright.lang.values import apply


def roughened(tensor: Tensor) -> Tensor:
    """SiLU and GELU as the operations that a device may approximate. Anything else as it is."""
    if _is(tensor, ops.multiply, 2):
        for x, gate in (tensor.inputs, tensor.inputs[::-1]):
            if _is(gate, ops.sigmoid, 1) and gate.inputs[0] is x:
                return _rough("rough_silu", x, (*gate.origins, *tensor.absorbed))
    for function, name in ((ops.silu, "rough_silu"), (ops.gelu, "rough_gelu")):
        if _is(tensor, function, 1):
            return _rough(name, tensor.inputs[0], tensor.absorbed)
    return tensor


def _rough(name: str, x: Tensor, absorbed: tuple[str, ...]) -> Tensor:
    result = ops.elementwise(lambda value: apply(name, value), x)
    result.absorbed = absorbed
    return result


def _is(tensor: Tensor, function: Callable[..., Tensor], arity: int) -> bool:
    return isinstance(tensor.op, p.Map) and tensor.op == _primitive(function, arity)


@cache
def _primitive(function: Callable[..., Tensor], arity: int) -> p.Primitive:
    return function(*(placeholder("", (2,), F32) for _ in range(arity))).op
