"""A model's custom operators, as the user defines them: by a function, a kernel or a shader."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.core.errors import InputError, KernelError
from fusewright.graph.tensor import Tensor


def lowering(
    implementation: Any, attributes: Mapping[str, Any]
) -> Callable[[Sequence[Tensor | None]], list[Tensor]]:
    """The implementation gets the node's inputs, and those attributes that it has names for."""
    if not callable(implementation):
        found = type(implementation).__name__
        raise InputError(f"a custom operator is a function, a kernel or a shader, not a {found}")
    if hasattr(implementation, "as_operator"):
        function, options = implementation.as_operator(attributes), {}
    else:
        function, options = implementation, accepted(implementation, attributes)

    def lower(inputs: Sequence[Tensor | None]) -> list[Tensor]:
        results = function(*inputs, **options)
        results = list(results) if isinstance(results, tuple | list) else [results]
        if not all(isinstance(result, Tensor) for result in results):
            raise KernelError("a custom operator must return tensors that `fw.ops` made")
        return results

    return lower


def accepted(function: Callable[..., Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return dict(attributes)
    named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY or p.default is not p.empty}
    return {name: value for name, value in attributes.items() if name in named}
