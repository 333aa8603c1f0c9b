"""From the command line's words to a model's input arrays."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.cli.media import Preparation, read_image, read_sound
from fusewright.cli.metadata import Metadata, TensorNotes, read_metadata
from fusewright.cli.terminal import note
from fusewright.core.dtypes import HostArray
from fusewright.core.errors import InputError
from fusewright.core.specs import TensorSpec
from fusewright.execution.checks import adopt_dtype, checked_inputs, listing
from fusewright.graph.network import check_size
from fusewright.loading import load, locate, read_source
from fusewright.model import Model
from fusewright.samples import random_array

SOUNDS = (".wav", ".flac", ".ogg", ".mp3", ".aiff")
ARRAYS = (".npy", ".npz")


@dataclass(frozen=True)
class ModelFile:
    """`path` is local, and is a folder for an export."""

    path: Path

    @staticmethod
    def named(name: str) -> ModelFile:
        return ModelFile(locate(name))

    def load(self, device: str, precision: str, **options: Any) -> Model:
        return load(self.path, device, str(precision), **options)

    def metadata(self) -> Metadata:
        return Metadata() if self.path.is_dir() else read_metadata(read_source(self.path)[0])


def split_named(word: str, specs: Sequence[TensorSpec]) -> tuple[str | None, str]:
    """NAME=VALUE, where the name is an input's. Names and file names may hold "=" themselves."""
    for spec in sorted(specs, key=lambda spec: -len(spec.name)):
        if word.startswith(f"{spec.name}="):
            return spec.name, word[len(spec.name) + 1 :]
    if "=" in word and not Path(word).exists():
        raise InputError(f"'{word.partition('=')[0]}' is not an input; they are {listing(specs)}")
    return None, word


def shape_words(words: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, list[str]]:
    shapes = {}
    for word in words:
        name, text = split_named(word, specs)
        if name is None and len(specs) != 1:
            raise InputError(f"--shape {word} must name one of the inputs, {listing(specs)}")
        parts = text.strip("[]() ").replace("×", ",").split(",")  # noqa: RUF001
        if len(parts) == 1 and parts[0].replace("x", "").isdecimal():
            parts = parts[0].split("x")
        shapes[name or specs[0].name] = [part.strip() for part in parts if part.strip()]
    return shapes


def with_shapes(specs: Sequence[TensorSpec], words: Sequence[str]) -> list[TensorSpec]:
    shapes = shape_words(words, specs)

    def fixed(spec: TensorSpec) -> TensorSpec:
        if not all(part.isdecimal() for part in shapes[spec.name]):
            raise InputError(f"--shape takes whole numbers, not {','.join(shapes[spec.name])}")
        shape = tuple(map(int, shapes[spec.name]))
        if not spec.accepts(shape):
            raise InputError(f"input '{spec.name}' must be {spec.describe()}, not {list(shape)}")
        check_size(spec.name, shape)
        return replace(spec, shape=shape)

    return [fixed(spec) if spec.name in shapes else spec for spec in specs]


class Inputs:
    """The arrays that the words give. If one names a folder, its files complete them in turn."""

    def __init__(
        self,
        file: ModelFile,
        model: Model,
        words: Sequence[str] | None,
        shapes: Sequence[str] | None,
        how: Preparation | None = None,
    ) -> None:
        self._specs = {spec.name: spec for spec in with_shapes(model.inputs, shapes or ())}
        self._file, self._how = file, how or Preparation()
        self._notes: dict[str, TensorNotes] | None = None
        self.given: dict[str, HostArray] = {}
        self.folder: tuple[str | None, Path] | None = None
        self._is_random = True
        pairs = [split_named(word, model.inputs) for word in words or ()]
        for name, text in sorted(pairs, key=lambda pair: pair[0] is None):
            path = Path(os.path.expanduser(text))
            if name and not path.exists() and (number := _number(text)) is not None:
                self._add(self.given, name, _filled(self._specs[name], number), text)
                continue
            self._is_random = False
            if not path.is_dir():
                self._read(self.given, name, path, tell=True)
            elif self.folder:
                raise InputError("only one input may be a folder")
            else:
                self.folder = name, path

    def arrays(self) -> list[HostArray]:
        if self.folder:
            raise InputError(f"{self.folder[1]} is a folder, which only `fusewright run` takes")
        arrays = dict(self.given)
        absent = [spec for name, spec in self._specs.items() if name not in arrays]
        if absent and self._is_random:
            made = [replace(spec, shape=_typical_shape(spec)) for spec in absent]
            is_open = any(spec.static_shape is None for spec in absent)
            guessed = " (--shape chooses the open extents)" * is_open
            note(f"No file given, so using seeded random data for {listing(made)}{guessed}")
            for seed, spec in enumerate(made):
                arrays[spec.name] = random_array(_typical_shape(spec), spec.dtype, seed)
        return self._in_order(arrays)

    def with_file(self, path: Path, tell: bool) -> list[HostArray]:
        arrays = dict(self.given)
        self._read(arrays, self.folder[0] if self.folder else None, path, tell)
        return self._in_order(arrays)

    def _in_order(self, arrays: Mapping[str, HostArray]) -> list[HostArray]:
        if absent := [spec for name, spec in self._specs.items() if name not in arrays]:
            raise InputError(f"missing inputs: {listing(absent)}; give NAME=FILE or NAME=NUMBER")
        ordered = [arrays[name] for name in self._specs]
        checked_inputs(list(self._specs.values()), ordered)
        return ordered

    def _add(self, arrays: dict[str, HostArray], name: str, array: HostArray, source: str) -> None:
        if name in arrays:
            raise InputError(f"input '{name}' is given twice, the second time by {source}")
        arrays[name] = array

    def _read(self, arrays: dict[str, HostArray], name: str | None, path: Path, tell: bool) -> None:
        def target() -> TensorSpec:
            free = [spec for spec in self._specs.values() if spec.name not in arrays]
            if not name and not free:
                raise InputError(
                    f"{path} is one too many: the inputs are {listing([*self._specs.values()])}"
                )
            return self._specs[name] if name else free[0]

        def add(spec: TensorSpec, array: HostArray, steps: str) -> None:
            self._add(arrays, spec.name, array, str(path))
            if tell:
                result = f"'{spec.name}' {array.dtype}{list(array.shape)}"
                note(f"{path}{steps and ': '}{steps} -> {result}")

        try:
            with path.open("rb") as file:
                start = file.read(12)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if start.startswith((b"\x93NUMPY", b"PK")) or path.suffix.lower() in ARRAYS:
            for key, array in self._members(path, name):
                spec = self._specs[key] if key else target()
                add(spec, *_conformed(array, spec))
        else:
            is_sound = start[8:] == b"WAVE" or path.suffix.lower() in SOUNDS
            spec = target()
            reader = read_sound if is_sound else read_image
            add(spec, *reader(path, spec, self._notes_for(spec.name), self._how))

    def _members(self, path: Path, name: str | None) -> list[tuple[str | None, HostArray]]:
        """An archive's arrays go to the inputs that they are named after, or else in order."""
        try:
            loaded = np.load(path)
            if isinstance(loaded, np.ndarray):
                return [(name, loaded)]
            with loaded:
                members = {key: np.asarray(loaded[key]) for key in loaded}
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not a .npy or .npz file of numbers: {error}") from None
        if name in members:
            return [(name, members[name])]
        if not name and (named := [key for key in members if key in self._specs]):
            return [(key, members[key]) for key in named]
        if len(members) == 1 or (not name and all(key.startswith("arr_") for key in members)):
            return [(name, array) for array in members.values()]
        inputs = listing([*self._specs.values()])
        raise InputError(f"{path} holds {list(members)}, but the inputs are {inputs}")

    def _notes_for(self, name: str) -> TensorNotes:
        if self._notes is None:
            self._notes = dict(
                zip(self._specs, self._file.metadata().inputs.values(), strict=False)
            )
        return self._notes.get(name, TensorNotes())


def _number(text: str) -> float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None


def _filled(spec: TensorSpec, number: float) -> HostArray:
    shape = _typical_shape(spec) if spec.shape else ()
    array = _conformed(np.full(shape, number), spec)[0]
    if array.dtype != spec.dtype:
        raise InputError(f"input '{spec.name}' is {spec.dtype}, which cannot hold {number}")
    return array


def _conformed(array: HostArray, spec: TensorSpec) -> tuple[HostArray, str]:
    """Add a missing batch axis, and convert the dtype where that changes no meaning."""
    steps = []
    if not spec.accepts(array.shape) and spec.accepts((1, *array.shape)):
        array = array[None]
        steps.append("batch axis added")
    # Bytes are probably pixels, which a float model wants scaled.
    pixels = array.dtype.itemsize == 1 and spec.dtype.kind == "f"
    if array.dtype != spec.dtype and array.dtype.kind in "biuf" and not pixels:
        if (converted := adopt_dtype(array, spec)) is not array:
            steps.append(f"converted from {array.dtype.name}")
        array = converted
    return array, ", ".join(steps)


def _typical_shape(spec: TensorSpec) -> tuple[int, ...]:
    if spec.shape is None:
        raise InputError(f"input '{spec.name}' has no declared shape: give one with --shape")
    rank = len(spec.shape)

    def guess(axis: int, name: str | None) -> int:
        is_batch = "batch" in (name or "").lower() or (axis == 0 and rank > 1)
        return 1 if is_batch else 224 if rank > 3 else 128

    return tuple(n if isinstance(n, int) else guess(axis, n) for axis, n in enumerate(spec.shape))
