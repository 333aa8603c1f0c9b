"""An operator is a function whose signature is its schema.

Positional parameters are the node's inputs, and keyword-only ones its attributes, whose annotations
are checked when the file is read. An attribute that later opsets turned into an input arrives as a
constant in that input's place. A keyword-only `node` receives the `Node`. Input dtypes are checked
against the standard's schema, and results are cast to the dtypes that it prescribes.
"""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import onnx

from fusewright.core.dtypes import DType, HostArray
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.files import DTYPES, type_name
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor

Flag: TypeAlias = Literal[0, 1]
Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Tensors: TypeAlias = Sequence[Tensor]
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
# Makes an operator's `run_on_host`, from its node and those of its inputs that are constants.
HOST_STEPS: dict[tuple[str, str], Callable[[Node, Sequence[HostArray | None]], Any]] = {}
LOWERINGS: dict[tuple[str, str], Callable[..., Any]] = {}

_TYPE_NAMES = {dtype: f"tensor({type_name(code)})" for code, dtype in DTYPES.items()}
_NAMED_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}


@dataclass(frozen=True, eq=False)
class Node:
    domain: str
    kind: str
    opset: int
    attributes: Mapping[str, Any]
    wanted: tuple[bool, ...]  # Whether each output is named.
    identity: tuple[str, ...] = ()  # Its outputs' names, which no other node has.
    widened: bool = False  # Whether an input is stored in a narrower type than its tensor has.

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]


class UseDefinition(Exception):
    """Raised by a lowering that leaves a rare case to the standard's own function."""


def lowers(*kinds: str, domain: str = "") -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update({(domain, kind): function for kind in kinds})
        return function

    return register


def hosts(*kinds: str, domain: str = "") -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        HOST_STEPS.update({(domain, kind): function for kind in kinds})
        return function

    return register


@lru_cache(maxsize=4096)
def standard_schema(domain: str, kind: str, opset: int) -> Any:
    """Or the newest, since ONNX Runtime takes some operators in opsets from before they came."""
    if onnx.defs.has(kind, opset, domain):
        return onnx.defs.get_schema(kind, opset, domain)
    return onnx.defs.get_schema(kind, domain) if onnx.defs.has(kind, domain) else None


@dataclass(frozen=True)
class _Signature:
    inputs: tuple[str, ...]
    required: frozenset[str]
    variadic: bool
    attributes: Mapping[str, Any]


@cache
def _signature(function: Callable[..., Any]) -> _Signature:
    parameters = inspect.signature(function).parameters.values()
    hints = typing.get_type_hints(function)
    return _Signature(
        tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD),
        frozenset(
            p.name
            for p in parameters
            if p.default is p.empty
            and p.kind is not p.VAR_POSITIONAL
            and types.NoneType not in typing.get_args(hints.get(p.name))
        ),
        any(p.kind is p.VAR_POSITIONAL for p in parameters),
        {p.name: hints[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY},
    )


def _conforms(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, option) for option in arguments)
    if origin is Literal:
        return isinstance(value, int | str) and value in arguments
    if origin is Sequence:
        return isinstance(value, list) and all(_conforms(item, arguments[0]) for item in value)
    if origin is None:
        return isinstance(value, hint)
    return isinstance(value, np.ndarray)


def check_node(node: Node, present: Sequence[bool]) -> None:
    """Raise unless the node's inputs and attributes fit its lowering."""
    signature = _signature(LOWERINGS[node.domain, node.kind])
    if any(present[len(signature.inputs) :]) and not signature.variadic:
        raise UnsupportedError(f"more than {len(signature.inputs)} inputs")
    for name, value in node.attributes.items():
        hint = int | float | Ints | Floats if name in signature.inputs else None
        hint = hint or signature.attributes.get(name)
        if hint is None:
            raise UnsupportedError(f"the attribute {name!r}")
        if not _conforms(value, hint):
            raise UnsupportedError(f"{name} = {repr(value)[:40]}")
    given = {name for name, there in zip(signature.inputs, present, strict=False) if there}
    if lacking := signature.required - given - {"node", *node.attributes}:
        raise ModelError(f"lacks {', '.join(sorted(lacking))}")


def call_lowering(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    function = LOWERINGS[node.domain, node.kind]
    signature = _signature(function)
    count = len(signature.inputs)
    arguments = [*inputs, *[None] * (count - len(inputs))][: None if signature.variadic else count]
    keywords: dict[str, Any] = {"node": node} if "node" in signature.attributes else {}
    for name, value in node.attributes.items():
        if name in signature.inputs:
            real = np.asarray(value).dtype.kind == "f" and value != []
            arguments[signature.inputs.index(name)] = ops.constant(value, "f4" if real else "i8")
        else:
            keywords[name] = value
    results = function(*arguments, **keywords)
    return [results] if isinstance(results, Tensor) else list(results)


@lru_cache(maxsize=4096)
def result_dtypes(
    domain: str, kind: str, opset: int, inputs: tuple[DType | None, ...]
) -> tuple[DType | None, ...]:
    """Check the inputs' dtypes, and give those of the outputs that follow from them."""
    schema = standard_schema(domain, kind, opset)
    if schema is None or not schema.inputs or kind == "If":  # Its later inputs are captured.
        return ()
    bound: dict[str, DType] = {}
    for position, dtype in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if dtype is None or not formal.is_homogeneous or formal.types.isdisjoint(_NAMED_TYPES):
            continue
        if _TYPE_NAMES[dtype] not in formal.types:
            raise ModelError(f"input {formal.name} cannot be {dtype}")
        if bound.setdefault(formal.type_str, dtype) != dtype:
            raise ModelError(f"input {formal.name} is {dtype}, not {bound[formal.type_str]}")
    return tuple(
        _NAMED_TYPES.get(min(formal.types))
        if len(formal.types) == 1
        else bound.get(formal.type_str)
        for formal in schema.outputs
    )
