"""Checking a caller's arrays against what a model declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.arrays import Array, device_of, to_device, to_host
from fusewright.core.dtypes import HostArray
from fusewright.core.errors import InputError
from fusewright.core.specs import TensorSpec


def listing(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"'{spec.name}' {spec.describe()}" for spec in specs) or "none"


def in_order(
    specs: Sequence[TensorSpec], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    later = [spec.name for spec in specs[len(positional) :]]
    for name in named:
        if name not in later:
            known = any(spec.name == name for spec in specs)
            problem = "is given twice" if known else "is not an input"
            raise InputError(f"'{name}' {problem}; the model takes {listing(specs)}")
    if absent := [spec for spec in specs[len(positional) :] if spec.name not in named]:
        raise InputError(f"missing inputs: {listing(absent)}")
    return [*positional, *(named[name] for name in later)]


def checked_inputs(specs: Sequence[TensorSpec], inputs: Sequence[Any]) -> list[HostArray | Array]:
    if len(inputs) != len(specs):
        raise InputError(f"got {len(inputs)} inputs, but the model takes {listing(specs)}")
    return list(map(_checked, specs, inputs))


def _checked(spec: TensorSpec, given: Any) -> HostArray | Array:
    try:
        place = device_of(given)
        array = to_device(given, place) if place else to_host(given)
    except InputError as error:
        raise InputError(f"input '{spec.name}': {error}") from None
    if isinstance(array, np.ndarray) and not hasattr(given, "dtype"):
        array = adopt_dtype(array, spec)
    if array.dtype != spec.dtype or not spec.accepts(array.shape):
        advice = f"; convert it with .astype('{spec.dtype}')" if spec.accepts(array.shape) else ""
        found = f"{array.dtype}{list(array.shape)}"
        raise InputError(f"input '{spec.name}' must be {spec.describe()}, not {found}{advice}")
    if array.size >= 2**31:
        raise InputError(f"input '{spec.name}' is past the limit of 2^31 - 1 elements")
    return array


def adopt_dtype(array: HostArray, spec: TensorSpec) -> HostArray:
    """Python numbers have no dtype of their own, so they take the model's if it can hold them."""
    with np.errstate(all="ignore"):
        converted = array.real.astype(spec.dtype)
    rounded = spec.dtype.kind == "f" and np.array_equal(np.isinf(converted), np.isinf(array))
    exact = np.array_equal(converted, array)
    return converted if exact or (rounded and array.dtype.kind != "c") else array


def checked_outputs(
    specs: Sequence[TensorSpec], out: Any, inputs: Sequence[Any], device: str
) -> list[Array | None]:
    """`out` is one array, a sequence, or a mapping from some of the outputs' names."""
    if isinstance(out, Mapping):
        if unknown := [name for name in out if all(spec.name != name for spec in specs)]:
            raise InputError(f"out= names {unknown}, but the outputs are {listing(specs)}")
        given = [out.get(spec.name) for spec in specs]
    else:
        given = list(out) if isinstance(out, list | tuple) else [out]
    if len(given) != len(specs):
        raise InputError(f"out= has {len(given)} arrays, but the outputs are {listing(specs)}")
    if any(array is not None and device_of(array) != device for array in given):
        raise InputError(f"out= takes arrays on {device}, such as fw.to_device gives")
    identities = [id(array) for array in given if array is not None]
    if len(set(identities)) < len(identities) or any(id(x) in identities for x in inputs):
        raise InputError("each array in out= must differ from the others and from the inputs")
    return [None if array is None else to_device(array, device) for array in given]
