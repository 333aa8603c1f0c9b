"""The fast path: a call with types, shapes and dtypes seen before goes straight to its program.

A shortcut returns None when a call needs the executor after all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

from fusewright.arrays import Array
from fusewright.core.program import padded_bytes
from fusewright.execution.engine import Step, Value
from fusewright.runtimes.base import Device

Shortcut: TypeAlias = Callable[[Sequence[Any], Any], list[Any] | None]


def shortcut(
    step: Step, values: Sequence[Value], pins: Sequence[int], device: Device, names: Sequence[str]
) -> Shortcut | None:
    """For a step that is the whole model, and whose program computes each output in order."""
    compiled, executable = step.variant.compiled, step.executable
    results = tuple(range(len(values), len(values) + len(step.results)))
    if not executable or step.general or step.variant.following or compiled.picks != results:
        return None
    feeds, run, enqueue = compiled.feeds, executable.run, executable.enqueue
    kinds = step.results
    sizes = [int(padded_bytes(max(prod(shape) * dtype.itemsize, 1))) for shape, dtype in kinds]
    resident = [isinstance(value, Array) for value in values]
    if any(resident) and (pins or not all(resident)):
        return None
    pinned = [(index, values[index].tobytes()) for index in pins]  # type: ignore[union-attr]

    def whole(inputs: Sequence[Any], out: Any) -> list[Any] | None:
        return run(inputs) if out is None else None

    def selected(inputs: Sequence[Any], out: Any) -> list[Any] | None:
        for index, contents in pinned:
            if inputs[index].tobytes() != contents:
                return None
        return run([inputs[index] for index in feeds]) if out is None else None

    def on_device(inputs: Sequence[Any], out: Any) -> list[Any] | None:
        for array in inputs:
            if array.runtime is not device and array.device != device.name:
                return None
        sources = [inputs[index].memory for index in feeds]
        if out is None:
            targets = [device.allocate(size) for size in sizes]
            enqueue(sources, targets)
            return [Array(device, m, *kind) for m, kind in zip(targets, kinds, strict=False)]
        if type(out) is dict:
            out = [out.get(name) for name in names] if len(out) == len(names) else []
        arrays = [out] if type(out) is Array else out
        if type(arrays) not in (list, tuple) or len(arrays) != len(kinds):
            return None
        targets = []
        for array, kind in zip(arrays, kinds, strict=False):
            if type(array) is not Array or (array.shape, array.dtype) != kind:
                return None
            if array.device != device.name or array.memory in sources or array.memory in targets:
                return None
            targets.append(array.memory)
        enqueue(sources, targets)
        return list(arrays)

    if any(resident):
        return on_device
    return whole if feeds == tuple(range(len(values))) and not pins else selected
