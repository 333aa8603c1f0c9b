"""Memory planning: tensors whose lifetimes do not overlap share bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

from fusewright.core.extent import Extent, Symbolic, hint, larger
from fusewright.core.program import Binding
from fusewright.core.target import Target

Key = TypeVar("Key")


@dataclass(frozen=True)
class Lifetime:
    nbytes: Extent
    first: int  # Dispatch numbers, inclusive.
    last: int


@dataclass
class Layout(Generic[Key]):
    sizes: list[Extent]  # Of each scratch buffer.
    places: dict[Key, Binding]


def plan_memory(lifetimes: Mapping[Key, Lifetime], target: Target) -> Layout[Key]:
    """Largest first, each at the lowest offset that is free for its whole life.

    A tensor whose size is known only at run time takes a whole buffer while it lives.
    """
    contents: list[list[Extent]] = []  # The ends of the tensors in each buffer.
    is_fixed: list[bool] = []
    places: dict[Key, Binding] = {}
    alive: dict[int, list[Binding]] = defaultdict(list)
    for key, life in sorted(lifetimes.items(), key=lambda item: -hint(item[1].nbytes)):
        steps = range(life.first, life.last + 1)
        taken = list({id(other): other for step in steps for other in alive[step]}.values())
        fixed = not isinstance(life.nbytes, Symbolic)
        for buffer in (b for b in range(len(contents)) if is_fixed[b] == fixed):
            neighbours = [other for other in taken if other.buffer == buffer]
            offset = _lowest_gap(neighbours, hint(life.nbytes), target.offset_alignment)
            if offset + hint(life.nbytes) <= target.max_binding_bytes if fixed else not neighbours:
                break
        else:
            buffer, offset = len(contents), 0
            contents.append([])
            is_fixed.append(fixed)
        places[key] = Binding(buffer, offset, life.nbytes)
        contents[buffer].append(offset + life.nbytes)
        for step in steps:
            alive[step].append(places[key])
    sizes = [reduce(larger, {repr(end): end for end in ends}.values()) for ends in contents]
    return Layout(sizes, places)


def _lowest_gap(neighbours: Sequence[Binding], nbytes: int, alignment: int) -> int:
    offset = 0
    for other in sorted(neighbours, key=lambda binding: hint(binding.offset)):
        if offset + nbytes <= hint(other.offset):
            break
        offset = max(offset, -(-hint(other.offset + other.nbytes) // alignment) * alignment)
    return offset


class Access(NamedTuple):
    binding: Binding
    writes: bool
    # Writes with the same `whole` fill different parts of it, in any order.
    whole: object = None


def dependencies(accesses: Sequence[Sequence[Access]]) -> list[tuple[int, ...]]:
    """From each dispatch's accesses, the earlier dispatches that it directly follows."""
    history: dict[int, list[tuple[float, float, Access, int]]] = defaultdict(list)
    ancestors: list[int] = []  # Bit sets.
    edges = []
    for number, touched in enumerate(accesses):
        spans = [(*_span(access.binding), access) for access in touched]
        conflicts = {
            earlier
            for start, end, access in spans
            for first, last, other, earlier in history[access.binding.buffer]
            if start < last and first < end and _conflict(access, other)
        }
        direct, reached = [], 0
        for earlier in sorted(conflicts, reverse=True):
            if not reached >> earlier & 1:
                direct.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
        edges.append(tuple(sorted(direct)))
        for start, end, access in spans:
            past = history[access.binding.buffer]
            # Whatever follows a write also follows the accesses that it covers.
            if access.writes and access.whole is None:
                past[:] = [entry for entry in past if entry[0] < start or entry[1] > end]
            past.append((start, end, access, number))
    return edges


def _conflict(a: Access, b: Access) -> bool:
    return (a.writes or b.writes) and (a.whole is None or a.whole is not b.whole)


def _span(binding: Binding) -> tuple[float, float]:
    if isinstance(binding.nbytes, Symbolic):
        return 0, float("inf")
    return hint(binding.offset), hint(binding.offset) + binding.nbytes
