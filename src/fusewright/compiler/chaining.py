"""Which groups may be stages of one kernel, with the tensors between them in shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from fusewright.compiler.fusion import Fusion, Group
from fusewright.core.extent import same, same_shape
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor
from fusewright.kernels.layers import as_layer
from fusewright.lang.formula import coordinate


def paths(fusion: Fusion) -> Iterator[list[Group]]:
    """Runs of groups in which each one's only result, its link, is the next one's main operand."""
    continued: set[Group] = set()
    for group in fusion.groups:
        if group not in continued:
            path = [group]
            while (following := _successor(path[-1], fusion)) is not None:
                path.append(following)
            continued.update(path)
            yield path


def _successor(group: Group, fusion: Fusion) -> Group | None:
    writes = fusion.writes(group)
    if group.anchor is None or as_layer(group.anchor) is None or len(writes) != 1 or group.parts:
        return None
    link = writes[0]
    keeps_rows = link.ndim > 0 and same(link.shape[-1], group.anchor.shape[-1])
    if not keeps_rows or any(isinstance(t.op, p.Transpose) for t in group.members):
        return None
    for reader in fusion.readers[link][:1]:
        if reader.anchor is not None and as_layer(reader.anchor) is not None:
            operand = reader.anchor.inputs[0]
            while operand not in fusion.stored and isinstance(operand.op, p.Reshape):
                operand = operand.inputs[0]
            if operand is link and same(reader.anchor.inputs[0].shape[-1], link.shape[-1]):
                return reader
    return None


def is_chain(groups: Sequence[Group], fusion: Fusion) -> bool:
    """Whether its stages use each link only where a tile holds it, and others only afterwards."""
    for group, following in pairwise(groups):
        link = fusion.writes(group)[0]
        for reader in fusion.readers[link]:
            if reader not in groups:
                if reader.index < groups[-1].index:
                    return False
                continue
            assert reader.anchor is not None
            members = set(reader.members)
            others = [*reader.anchor.inputs[reader is following :]]
            others += [concat.inputs[i] for parts in reader.parts.values() for concat, i in parts]
            if link in set(fusion.inlined(t for t in others if t not in members)):
                return False
            sides = [s for t in reader.members[1:] for s in t.inputs if s not in members]
            users = [side for side in sides if link in set(fusion.inlined([side]))]
            if users and (reader is following or not _is_residual(link, reader, users)):
                return False
    return True


def _is_residual(link: Tensor, reader: Group, users: Sequence[Tensor]) -> bool:
    """Whether the epilogue uses the link at its own position, perhaps with padded channels."""
    outer = reader.members[0].shape[:-1]
    unmoved = [coordinate(axis) for axis in range(len(outer))]

    def keeps_position(user: Tensor) -> bool:
        return (
            isinstance(user.op, p.Reindex)
            and len(user.inputs) == 1
            and user.inputs[0] is link
            and all(a is b for a, b in zip(user.op.formula.results, unmoved, strict=False))
        )

    return (
        all(isinstance(t.op, p.Map) for t in reader.members[1:])
        and all(same_shape(t.shape[:-1], outer) for t in (link, *users))
        and all(user is link or keeps_position(user) for user in users)
    )
