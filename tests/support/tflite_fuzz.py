"""Mutates our own small TFLite files. Each must run, or raise `fw.Error`."""

import contextlib
import copy
import random
from functools import cache

import numpy as np
from support import operator_cases, quantized_cases
from support.flatbuffer import File

import fusewright as fw

NUMBERS = [0, 1, -1, 2, 3, 4, 5, 7, 9, 17, 127, -128, 255, 4096, 1 << 20, (1 << 31) - 1, -(1 << 31)]
REALS = [0.0, -1.0, 1e-38, 1e-12, 1e12, 3e38, np.inf, np.nan]
MOST_ELEMENTS = 1 << 20


@cache
def seeds():
    """One file for each output of each case, holding only the operators that lead to it."""
    files = []
    for fill, _ in (operator_cases.CASES | quantized_cases.CASES).values():
        whole = File()
        fill(whole.main)
        main = whole.main.table
        for output in main.outputs if len(whole.table.subgraphs) == 1 else ():
            needed, kept = {output}, []
            for entry in reversed(main.operators):
                if needed.intersection(entry.outputs):
                    needed.update([*entry.inputs, *entry.outputs, *(entry.intermediates or ())])
                    kept.insert(0, entry)
            files.append(_extract(whole, sorted(needed - {-1}), kept, output))
        if len(whole.table.subgraphs) > 1:
            files += [whole] * 8
    return files


def _extract(whole, tensors, operators, output):
    file, source = File(), whole.main.table
    main, renumbered = file.main.table, {-1: -1} | {old: new for new, old in enumerate(tensors)}
    file.table.operatorCodes = whole.table.operatorCodes
    main.tensors = [copy.copy(source.tensors[index]) for index in tensors]
    for tensor in main.tensors:
        file.table.buffers.append(whole.table.buffers[tensor.buffer])
        tensor.buffer = len(file.table.buffers) - 1
    main.operators = list(map(copy.copy, operators))
    for entry in main.operators:
        for field in ("inputs", "outputs", "intermediates"):
            setattr(entry, field, [renumbered[index] for index in getattr(entry, field) or ()])
    main.inputs = [renumbered[index] for index in source.inputs if index in renumbered]
    main.outputs = [renumbered[output]]
    return file


def _slots(value):
    """Every (container, key) under a schema object."""
    entries = vars(value) if hasattr(value, "__dict__") else value
    for key in entries if isinstance(entries, dict) else range(len(entries)):
        if key != "operatorCodes":
            yield entries, key
            if isinstance(entries[key], list) or hasattr(entries[key], "__dict__"):
                yield from _slots(entries[key])


def _changed(value, rng):
    if isinstance(value, np.ndarray):
        words = np.frombuffer(value.tobytes()[: value.nbytes // 4 * 4], "int32").copy()
        words[rng.randrange(len(words) or 1) :][:1] = rng.choice(NUMBERS)
        return words.view("uint8")
    if isinstance(value, list):
        return rng.choice([value[:-1], value[1:], value + value[-1:], value[::-1], []])
    if isinstance(value, float):
        return rng.choice(REALS)
    if isinstance(value, int):
        return rng.choice([rng.choice(NUMBERS), rng.randrange(24), value + 1, value - 1])
    return None


def mutant(seed):
    rng = random.Random(seed)
    file = rng.choice(seeds())
    if rng.random() < 0.3:
        content = bytearray(file.bytes())
        for _ in range(rng.choice([1, 1, 2, 8])):
            content[rng.randrange(min(len(content), 1500))] = rng.choice(
                [0, 1, 255, rng.randrange(256)]
            )
        return bytes(content[: rng.choice([len(content)] * 9 + [rng.randrange(len(content))])])
    slots = list(_slots(file.table))
    while True:
        chosen = [
            (entries, key, entries[key])
            for entries, key in rng.sample(slots, rng.choice([1, 1, 2, 3]))
        ]
        for entries, key, value in chosen:
            entries[key] = _changed(value, rng)
        try:
            with contextlib.suppress(
                TypeError, OverflowError, AttributeError
            ):  # It has no encoding.
                return file.bytes()
        finally:
            for entries, key, value in chosen:
                entries[key] = value


def attempt(seed, device="numpy"):
    """Whether the mutant ran. One that is merely large, or that may loop, is only traced."""
    content = mutant(seed)
    try:
        interpreter = fw.Interpreter(model_content=content, device=device)
        if any(
            np.prod(each["shape"], dtype=float) > MOST_ELEMENTS
            for each in interpreter.get_tensor_details()
        ):
            return False
        interpreter.allocate_tensors()
        if any(
            np.prod(each["shape"], dtype=float) > MOST_ELEMENTS
            for each in interpreter.get_tensor_details()
        ):
            return False
        if any(each["op_name"] == "WHILE" for each in interpreter._get_ops_details()):
            return False
        interpreter.invoke()
        for details in interpreter.get_output_details():
            interpreter.get_tensor(details["index"])
    except fw.Error:
        return False
    return True
