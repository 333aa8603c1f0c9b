"""Memory planning: tensors whose lifetimes do not overlap share bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Generic, TypeVar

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


def dependencies(accesses: Sequence[Sequence[tuple[Binding, bool]]]) -> list[tuple[int, ...]]:
    """From each dispatch's (binding, writes) pairs, the earlier ones that it directly follows."""
    history: dict[int, list[tuple[float, float, bool, int]]] = defaultdict(list)
    ancestors: list[int] = []  # Bit sets.
    edges = []
    for number, touched in enumerate(accesses):
        spans = [(binding.buffer, *_span(binding), writes) for binding, writes in touched]
        conflicts = {
            earlier
            for buffer, start, end, writes in spans
            for first, last, wrote, earlier in history[buffer]
            if (writes or wrote) and start < last and first < end
        }
        direct, reached = [], 0
        for earlier in sorted(conflicts, reverse=True):
            if not reached >> earlier & 1:
                direct.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
        edges.append(tuple(sorted(direct)))
        for buffer, start, end, writes in spans:
            if writes:  # Whatever follows this write also follows the accesses that it covers.
                history[buffer] = [h for h in history[buffer] if h[0] < start or h[1] > end]
            history[buffer].append((start, end, writes, number))
    return edges


def _span(binding: Binding) -> tuple[float, float]:
    if isinstance(binding.nbytes, Symbolic):
        return 0, float("inf")
    return hint(binding.offset), hint(binding.offset) + binding.nbytes
