"""Dataclasses as JSON, driven by their annotations. The cache and exports share this form.

Decoding checks every value against its annotation and runs no code from the document.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from fusewright.core import extent
from fusewright.core.dtypes import HostArray

T = TypeVar("T")

_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefdFD"}


def encode(value: Any, store: Callable[[HostArray], Any] = np.ndarray.tolist) -> Any:
    """`store` puts an array elsewhere and returns a reference to it."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [encode(item, store) for item in value]
    if is_dataclass(value):
        return {field.name: encode(getattr(value, field.name), store) for field in fields(value)}
    if isinstance(value, Mapping):
        return {name: encode(item, store) for name, item in value.items()}
    if isinstance(value, extent.Symbolic):
        return extent.to_json(value)
    if isinstance(value, np.dtype):
        return value.name
    return store(value) if isinstance(value, np.ndarray) else value.item()


def decode(
    kind: type[T],
    document: Any,
    fetch: Callable[[Any], HostArray] = np.asarray,
    hints: Mapping[str, int] | None = None,
) -> T:
    """The inverse of `encode`. `hints` names the symbols that extents may use."""

    def read(kind: Any, value: Any) -> Any:
        if kind is type(value):
            return value
        if is_dataclass(kind):
            made: Any = kind
            members = _members(made)
            return made(**{name: read(members[name], item) for name, item in value.items()})
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            if type(value) in arguments:
                return value
            if extent.Symbolic in arguments:
                return extent.from_json(value, hints or {})
            return read(next(option for option in arguments if option is not NoneType), value)
        if origin is tuple and isinstance(value, list):
            kinds = arguments[:1] * len(value) if ... in arguments else arguments
            return tuple(read(*pair) for pair in zip(kinds, value, strict=True))
        if origin in (dict, Mapping):
            return {name: read(arguments[1], item) for name, item in value.items()}
        if origin is Literal and value in arguments:
            return value
        if origin is np.dtype:
            return _DTYPES[value]
        if kind is float and type(value) is int:
            return float(value)
        if kind == HostArray:
            return fetch(value)
        raise ValueError(f"expected {getattr(kind, '__name__', kind)}, found {value!r:.40}")

    result: T = read(kind, document)
    return result


@cache
def _members(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)
