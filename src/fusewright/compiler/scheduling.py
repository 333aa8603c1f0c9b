"""Scheduling: which groups chain through shared memory, and which schedule each unit takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusewright.compiler.fusion import Fusion, Group, arithmetic_cost
from fusewright.compiler.units import Unit
from fusewright.core.dtypes import DType
from fusewright.core.errors import UnsupportedError
from fusewright.core.extent import hint, same, same_shape
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor
from fusewright.kernels import catalogue  # noqa: F401  (it registers the templates)
from fusewright.kernels.chain import chain_schedules
from fusewright.kernels.elementwise import elementwise_schedules
from fusewright.kernels.interface import SCHEDULERS, Context, Schedule
from fusewright.kernels.layers import Layer, Surroundings, as_layer
from fusewright.lang.formula import coordinate

_MAX_STAGES = 4

Pick = Callable[[Unit, list[Schedule]], Schedule]


def schedule_units(
    fusion: Fusion, storage: dict[Tensor, DType], context: Context, budget: int, pick: Pick
) -> list[tuple[Unit, Unit, Schedule]]:
    """Each unit, the first unit with its signature, and the schedule that was made for that one."""
    readers: dict[Tensor, list[Group]] = defaultdict(list)
    for group in fusion.groups:
        for tensor in fusion.reads(group):
            readers[tensor].append(group)
    chosen: dict[tuple[Any, ...], tuple[Unit, Schedule] | None] = {}

    def best(groups: Sequence[Group]) -> tuple[Unit, Unit, Schedule] | None:
        unit = Unit(fusion, storage, groups)
        if len(groups) > 1 and not _is_closed(unit, readers, budget):
            return None
        if unit.signature not in chosen:
            found = sorted(_candidates(unit, context), key=lambda schedule: schedule.microseconds)
            chosen[unit.signature] = (unit, pick(unit, found)) if found else None
        known = chosen[unit.signature]
        if known is None and len(groups) == 1:
            anchor = unit.members[0]
            raise UnsupportedError(f"{anchor.origin}: no kernel computes {anchor} on this device")
        return None if known is None else (unit, *known)

    steps = []
    for path in _paths(fusion, readers):
        # The cheapest way to compute each prefix of the path: its time, and its last step.
        prefixes: list[tuple[float, Any]] = [(0.0, None)]
        for end in range(1, len(path) + 1):
            starts = range(end - 1, max(end - _MAX_STAGES, 0) - 1, -1)
            options = [(start, step) for start in starts if (step := best(path[start:end]))]
            times = [(prefixes[start][0] + step[2].microseconds, step) for start, step in options]
            prefixes.append(min(times, key=lambda option: option[0]))
        end = len(path)
        while end:
            steps.append(prefixes[end][1])
            end -= len(steps[-1][0].groups)
    return sorted(steps, key=lambda step: step[0].groups[-1].index)


def _candidates(unit: Unit, context: Context) -> Iterator[Schedule]:
    anchor = unit.groups[0].anchor
    moved = sum(hint(t.size) * unit.storage[t].itemsize for t in unit.reads + unit.writes)
    if anchor is None:
        first = unit.members[0]
        is_dense = all(
            same(t.size, first.size)
            and (t not in unit.computed or isinstance(t.op, p.Map | p.Reshape))
            for t in unit.tensors
        )
        cost = sum(map(arithmetic_cost, unit.computed))
        itemsize = min(unit.storage[t].itemsize for t in unit.writes)
        yield from elementwise_schedules(first, context, is_dense, itemsize, cost, moved)
        return
    layers = [_layer(unit, group) for group in unit.groups]
    if all(layer is not None for layer in layers):
        yield from chain_schedules([layer for layer in layers if layer], context, moved)
    if len(layers) == 1:
        for scheduler in SCHEDULERS.get(type(anchor.op), ()):
            yield from scheduler(anchor, context)


def _layer(unit: Unit, group: Group) -> Layer | None:
    assert group.anchor is not None
    fusion = unit.fusion
    prologue = fusion.inlined(group.anchor.inputs[:1])
    sides = [t for t in fusion.operands(group) if all(t is not s for s in group.anchor.inputs)]
    result = fusion.writes(group)[0]
    surroundings = Surroundings(
        link=None if group is unit.groups[-1] else result,
        is_reread=any(result in set(fusion.reads(later)) for later in _after_next(unit, group)),
        prologue_cost=sum(1 if t in fusion.stored else arithmetic_cost(t) for t in prologue) - 1,
        epilogue_cost=sum(map(arithmetic_cost, group.members)),
        epilogue_loads=len(sides),
    )
    return as_layer(group.anchor, surroundings)


def _after_next(unit: Unit, group: Group) -> Sequence[Group]:
    return unit.groups[unit.groups.index(group) + 2 :]


def _paths(fusion: Fusion, readers: dict[Tensor, list[Group]]) -> Iterator[list[Group]]:
    """Runs of groups in which each one's only result is the next one's main operand."""
    continued: set[Group] = set()
    for group in fusion.groups:
        if group not in continued:
            path = [group]
            while (following := _successor(path[-1], fusion, readers)) is not None:
                path.append(following)
            continued.update(path)
            yield path


def _successor(group: Group, fusion: Fusion, readers: dict[Tensor, list[Group]]) -> Group | None:
    writes = fusion.writes(group)
    if group.anchor is None or as_layer(group.anchor) is None or len(writes) > 1 or group.parts:
        return None
    link = writes[0]
    keeps_rows = same(link.shape[-1], group.anchor.shape[-1]) if link.ndim else False
    if not keeps_rows or any(isinstance(t.op, p.Transpose) for t in group.members):
        return None
    for reader in readers[link][:1]:
        if reader.anchor is not None and as_layer(reader.anchor) is not None:
            operand = reader.anchor.inputs[0]
            while operand not in fusion.stored and isinstance(operand.op, p.Reshape):
                operand = operand.inputs[0]
            if operand is link and same(reader.anchor.inputs[0].shape[-1], link.shape[-1]):
                return reader
    return None


def _is_closed(unit: Unit, readers: dict[Tensor, list[Group]], budget: int) -> bool:
    """Whether the chain's links are needed only inside it, and only where its tiles hold them."""
    fusion = unit.fusion
    if len(unit.reads) + len(unit.writes) > budget:
        return False
    for position, group in enumerate(unit.groups[:-1]):
        link = fusion.writes(group)[0]
        if link in fusion.results or any(reader not in unit.groups for reader in readers[link]):
            return False
        for reader in readers[link]:
            assert reader.anchor is not None
            sides = [
                s for t in reader.members[1:] for s in t.inputs if s not in set(reader.members)
            ]
            sides += reader.anchor.inputs[reader is unit.groups[position + 1] :]
            parts = [concat.inputs[i] for carried in reader.parts.values() for concat, i in carried]
            if link in set(fusion.inlined(t for t in parts if t not in set(reader.members))):
                return False
            users = [t for t in sides if link in set(fusion.inlined([t]))]
            if users and (
                reader is unit.groups[position + 1] or not _is_residual(link, reader, users)
            ):
                return False
    return True


def _is_residual(link: Tensor, reader: Group, users: Sequence[Tensor]) -> bool:
    """Whether the reader's epilogue uses the link at its own position, perhaps with padded channels."""
    assert reader.anchor is not None
    if any(user is source for user in users for source in reader.anchor.inputs):
        return False
    outer = reader.anchor.shape[:-1]
    unmoved = [coordinate(axis) for axis in range(len(outer))]
    return all(isinstance(t.op, p.Map) for t in reader.members[1:]) and all(
        same_shape(user.shape[:-1], outer)
        and same_shape(link.shape[:-1], outer)
        and (
            user is link
            or (
                isinstance(user.op, p.Reindex)
                and len(user.inputs) == 1
                and user.inputs[0] is link
                and all(a is b for a, b in zip(user.op.formula.results, unmoved, strict=False))
            )
        )
        for user in users
    )
