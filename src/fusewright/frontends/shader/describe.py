"""Checks what the user declares about a shader, and gathers it into a `Snippet`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.core.dtypes import BOOL, F16, F32, HALF_MAX, I32, U8, U32, DType, HostArray
from fusewright.core.errors import KernelError
from fusewright.frontends.shader.errors import unknown
from fusewright.frontends.shader.snippet import (
    STORAGES,
    Parameter,
    Resource,
    Snippet,
    components,
    mentioned,
)
from fusewright.frontends.shader.tokens import Node, parse
from fusewright.frontends.shader.translate import depth_checked
from fusewright.frontends.shader.types import Type

MAX_TENSORS = 32

_PRECISIONS = {"fp32": "F32", "fp16": "F32_F16", "F32": "F32", "F32_F16": "F32_F16", "F16": "F16"}
_ACCESSES = {"read": (True, False), "write": (False, True), "read_write": (True, True)}
_MODES = {"auto": True, "definitions": False, "only_definitions": False}


@dataclass(frozen=True)
class Object:
    """An object with options. Without `data` it is a reference, which `Shader.set` attaches.

    The data's last axis is an element's lanes, unless `lanes=1` says that it has no such axis.
    `dtype` and `rank` default to the data's. `normalized` integers read as 0..1 or -1..1.
    """

    data: Any = None
    access: str = "read"
    storage: str | None = None
    dtype: Any = None
    rank: int | None = None
    lanes: int | None = None
    normalized: bool = False
    address_space: str = "device"


def choice(kind: str, given: Any, options: Mapping[str, Any]) -> Any:
    if not isinstance(given, str) or given not in options:
        raise KernelError(unknown(kind, str(given), options))
    return options[given]


def numbers(name: str, value: Any) -> tuple[Parameter, HostArray]:
    """A value's type, and its numbers with a row for each element."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.array(None)
    is_vector = array.ndim == 1 and 2 <= array.size <= 4
    if (
        array.dtype.kind not in "biuf"
        or array.ndim > 2
        or (array.ndim == 2 and not 0 < array.shape[1] <= 4)
    ):
        raise KernelError(f"wrong type: '{name}' must be a number, a vector, or an array of either")
    dtype = F16 if array.dtype == F16 else {"f": F32, "u": U32}.get(array.dtype.kind, I32)
    width = array.size if is_vector else array.shape[1] if array.ndim == 2 else 1
    rows = _converted(name, array, dtype).reshape(-1, width)
    return Parameter(Type(dtype, width), None if is_vector or not array.ndim else len(rows)), rows


def _converted(name: str, array: HostArray, dtype: DType) -> HostArray:
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    exact = np.isinf(converted) == np.isinf(array) if dtype.kind == "f" else converted == array
    if not np.all(exact):
        raise KernelError(f"'{name}' has a value that {dtype} cannot hold")
    return converted


def updated(name: str, parameter: Parameter, value: Any) -> HostArray:
    """A parameter's new numbers, which must be of its own kind and shape."""
    found, _ = numbers(name, value)
    wanted = parameter.type
    is_float = wanted.dtype.kind == "f"
    if (found.type.dtype.kind == "f", found.type.width, found.length) != (
        is_float,
        wanted.width,
        parameter.length,
    ):
        have, want = (f"{p.type}{f'[{p.length}]' if p.length else ''}" for p in (found, parameter))
        raise KernelError(f"wrong type: no {have} parameter is named '{name}'; it is a {want}")
    return _converted(name, np.asarray(value), wanted.dtype).reshape(-1, wanted.width)


def object_data(resource: Resource, data: Any) -> HostArray:
    """A private copy, in the stored dtype, with the lanes as its last axis."""
    array = np.asarray(data)
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f") != (resource.dtype.kind == "f"):
        raise KernelError(
            f"wrong type: '{resource.name}' holds {resource.dtype}, not {array.dtype}"
        )
    if resource.lanes == 1 and array.ndim == resource.rank:
        array = array[..., None]
    array = array[None] if array.ndim == 1 else array
    if array.ndim != resource.rank + 1 or array.shape[-1] != resource.lanes or not array.size:
        wanted = ", ".join([*("z", "y", "x")[-resource.rank :], str(resource.lanes)])
        raise KernelError(
            f"'{resource.name}' must be a non-empty array of shape ({wanted}), not {array.shape}"
        )
    return _converted(resource.name, array, resource.dtype)


def _stored(name: str, dtype: Any) -> DType:
    try:
        given = np.dtype(dtype)
    except TypeError:
        raise KernelError(f"wrong type: {dtype!r}, for '{name}', is not a dtype") from None
    if given.kind not in "biuf":
        raise KernelError(f"wrong type: '{name}' cannot hold {given}")
    return U8 if given == BOOL else np.dtype(f"{given.kind}{min(given.itemsize, 4)}")


@dataclass(frozen=True)
class Declarations:
    """The options of `Shader` that shape its text's meaning."""

    parameters: Mapping[str, Any]
    objects: Mapping[str, Any]
    inputs: int | Sequence[str] | None
    outputs: int | Sequence[str] | None
    inline: bool
    shared: Mapping[str, Any]
    storage: str
    sampler_textures: bool
    precision: str
    input_mode: str
    output_mode: str | None
    dtypes: Mapping[str, Any]
    axes: str | None
    workgroup: tuple[int, int, int] | None


def describe(source: str, given: Declarations) -> tuple[Snippet, dict[str, HostArray]]:
    """The snippet, and the contents of its parameters and objects."""
    with depth_checked():
        unit = parse(source)
        words = mentioned(unit)
    language = _language(unit, words)
    precision = choice("precision", given.precision, _PRECISIONS)
    choice("storage", given.storage, {**STORAGES, "texture": None})
    inputs = _tensor_names(given.inputs, "input", language, unit, words)
    outputs = _tensor_names(given.outputs, "output", language, unit, words)
    _check_names(inputs + outputs + [*given.objects])
    _check_names([*given.parameters, *given.shared])
    for name in given.dtypes:
        if name not in inputs + outputs:
            raise KernelError(unknown("tensor", str(name), inputs + outputs))

    resources, contents, parameters = {}, {}, {}
    for name in inputs + outputs:
        # The `$` language leaves a graph's own tensors as buffers, and never narrows them.
        plain = language == "dollar"
        dtype = _stored(name, given.dtypes.get(name, F32 if plain or precision == "F32" else F16))
        storage = (
            "buffer" if plain else "texture_2d" if given.storage == "texture" else given.storage
        )
        writable = name in outputs
        resources[name] = Resource(
            name, "output" if writable else "input", dtype, storage, writable=writable,
            sampled=given.sampler_textures and not writable,
        )  # fmt: skip
    for name, value in given.objects.items():
        described = value if isinstance(value, Object) else Object(value)
        resources[name] = _object(name, described, given, language, precision)
        if described.data is not None:
            contents[name] = object_data(resources[name], described.data)
    for name, value in given.parameters.items():
        parameters[name], contents[f"${name}"] = parameter, _ = numbers(name, value)
        if parameter.length == 0:
            raise KernelError(f"the array parameter '{name}' is empty")
        if name in resources and (parameter.length or language != "dollar"):
            raise KernelError(f"'{name}' already exists, as an object")
        if parameter.length and not given.inline:
            element = parameter.type
            resources[name] = Resource(
                name, "parameter", element.dtype, lanes=element.width, rank=1
            )
    writes_itself = any(
        re.fullmatch(r"output_data_\d+", str(n.children[0])) and n.children[3]
        for n in unit.find_data("block_access")
    )
    usual_output = "definitions" if writes_itself else "auto"
    snippet = Snippet(
        unit, language, resources, parameters,
        {name: numbers(name, value)[0] for name, value in given.shared.items()},
        {name: contents[f"${name}"] for name in parameters if given.inline},
        choice("input mode", given.input_mode, _MODES),
        choice("output mode", given.output_mode or usual_output, _MODES),
        precision, _axes(given.axes, language, words), given.workgroup,
    )  # fmt: skip
    _check_names([*snippet.size_names, *parameters, *snippet.shared])
    return snippet, contents


def _language(unit: Node, words: frozenset[str]) -> Any:
    if any(unit.find_data("main")):
        return "main"
    is_fragment = "out_value" in words and "out_value" not in _declared(unit)
    return "fragment" if is_fragment else "dollar"


def _declared(unit: Node) -> set[str]:
    return {str(node.children[0]) for node in unit.find_data("declarator")} | {
        str(node.children[1]) for node in unit.find_data("parameter")
    }


def _axes(given: str | None, language: str, words: frozenset[str]) -> str:
    if given is not None:
        options = (
            {"HWC": "HWC"}
            if language == "dollar"
            else {a: a for a in ("HWC", "BHWC", "DHWC", "BDHWC")}
        )
        return str(choice("axes", given, options))
    if language == "dollar":
        return "HWC"
    batch, depth = words & {"Batch", "SetBatchRef"}, words & {"Depth", "Z_COORD"}
    return f"{'B' * bool(batch)}{'D' * bool(depth)}HWC"


def _tensor_names(
    given: int | Sequence[str] | None, role: str, language: str, unit: Node, words: frozenset[str]
) -> list[str]:
    if given is None and language == "dollar":
        pattern = r"(?:input_data|value)_(\d{1,3})" if role == "input" else r"output_data_(\d{1,3})"
        found = (re.fullmatch(pattern, word) for word in words - _declared(unit))
        given = 1 + max((int(match[1]) for match in found if match), default=0)
    elif given is None:
        given = 1 + (language == "fragment" and role == "input" and "in2_value" in words)
    count = given if isinstance(given, int) else len(given)
    most = MAX_TENSORS if language != "fragment" else 1 if role == "output" else 2
    if not (role == "output" or language == "fragment") <= count <= most:
        raise KernelError(f"this shader cannot have {count} {role}s")
    if language == "dollar":
        names = [f"{role}_data_{number}" for number in range(count)]
        if not isinstance(given, int) and list(given) != names:
            raise KernelError(f"in the $ language, the {role}s are named {', '.join(names)}")
        return names
    if isinstance(given, int):
        stem = "src" if role == "input" else "dst"
        return [f"{stem}{number + 1 if number else ''}" for number in range(count)]
    return list(given)


def _check_names(names: Sequence[Any]) -> None:
    seen = set()
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise KernelError(f"{name!r} is not a valid name")
        if name in seen:
            raise KernelError(f"'{name}' already exists")
        seen.add(name)


def _object(name: str, it: Object, given: Declarations, language: str, precision: str) -> Resource:
    array = np.zeros((1, 4), F32) if it.data is None else np.asarray(it.data)
    dtype = _stored(name, array.dtype if it.dtype is None else it.dtype)
    if dtype == F32 and it.dtype is None and precision != "F32" and it.access == "read":
        dtype = F16 if np.all(np.abs(array[np.isfinite(array)]) <= HALF_MAX) else F32
    lanes = it.lanes or (array.shape[-1] if array.ndim else 0)
    rank = it.rank or max(array.ndim - (it.lanes != 1), 1)
    storage = it.storage or (
        given.storage if lanes == 4 and (language == "dollar" or rank > 1) else "buffer"
    )
    if storage == "texture":
        storage = "texture_array" if rank == 3 and language == "dollar" else "texture_2d"
    choice("storage", storage, STORAGES)
    if not 1 <= lanes <= 4 or not 1 <= rank <= 3 or (storage != "buffer" and lanes != 4):
        raise KernelError(
            f"the object '{name}' has shape {array.shape}: it needs one to three axes, "
            "then a last one of 4 (or Object(data, lanes=1) for a buffer of scalars)"
        )
    if it.normalized and (dtype.kind == "f" or dtype.itemsize > 2):
        raise KernelError(
            f"only 8-bit and 16-bit integers can be normalised, and '{name}' holds {dtype}"
        )
    readable, writable = choice("access", it.access, _ACCESSES)
    constant = choice("address space", it.address_space, {"device": False, "constant": True})
    if constant and writable:
        raise KernelError(f"'{name}' is in the constant address space, so it cannot be written")
    return Resource(
        name, "object", dtype, storage, lanes, rank, readable, writable,
        given.sampler_textures and not writable, it.normalized, constant,
    )  # fmt: skip


def scalar_values(snippet: Snippet, contents: Mapping[str, HostArray]) -> dict[str, Any]:
    """The number of each uniform, by the name of its scalar."""
    return {
        part: number
        for name, parameter in snippet.parameters.items()
        if parameter.length is None and name not in snippet.inlined
        for part, number in zip(
            components(name, parameter), contents[f"${name}"][0].tolist(), strict=True
        )
    }


def data_of(resource: Resource, contents: Mapping[str, HostArray]) -> HostArray:
    key = f"${resource.name}" if resource.role == "parameter" else resource.name
    if key not in contents:
        raise KernelError(f"the object '{key}' is not bound: attach it with .set({key}=array)")
    return contents[key]
