"""Asynchronous and cluster statements, defined by what the checking interpreter does with them.

    op               results  operands                        subject           data
    copy                      to, from, readable, mask        (shared, source)  dtype
    commit_copies
    await_copies                                                                groups pending
    publish_tiles
    tile_product     c        left start, right start, c      shared            `TileProduct`
    await_products   c        c                                                 products pending
    cluster_open              bytes to expect                 shared            cluster size
    cluster_store             index, rank, value              shared            cluster size
    cluster_receive                                           shared

A copy moves 16 bytes, or zeros where they are not `readable`. It lands once its thread has
committed it and awaited its group. A tile product may read its tiles at any time until it is
awaited, and sees only what each writer has published before a barrier. A cluster is a run of
consecutive workgroups, and `rank` is a place in it. What they store to a workgroup can be read once
it has received all that it expects. The last 16 bytes of that memory are the dialect's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.core.dtypes import HostArray
from fusewright.lang import semantics
from fusewright.lang.atoms import Atom
from fusewright.lang.interpreter import Machine, executes, operand_bits
from fusewright.lang.ir import Statement

CHUNK_BYTES = 16
TEAM_SUBGROUPS = 4


@dataclass(frozen=True)
class TileProduct:
    """A team of subgroups adds `left @ right.T`, from swizzled tiles with rows of `depth` elements.

    Each subgroup takes `atom.m` rows of the left tile, and holds its sums as a row of atoms would.
    """

    atom: Atom
    columns: int
    depth: int


def swizzle_key(row: Any, chunks: int) -> Any:
    """What a row's chunk numbers are XORed with, in a tile that the hardware reads."""
    return row // (8 // chunks) % chunks


def _pending(machine: Machine, kind: str) -> list[Any]:
    queue: list[Any] = machine.state.setdefault(kind, [])
    return queue


@executes("copy")
def _copy(machine: Machine, statement: Statement, active: HostArray) -> None:
    (shared, source), dtype = statement.subject, statement.data
    to, start, readable, mask = map(machine.value, statement.operands)
    width, valid = CHUNK_BYTES // dtype.itemsize, mask & active
    values = machine.load(source, dtype, width, start, readable & valid)
    machine.store(shared, to, valid, values)  # It may land at once, which must be no race.
    machine.forget(shared, dtype, width, to, valid)
    _pending(machine, "copies").append((shared, to, valid, values))


@executes("commit_copies")
def _commit_copies(machine: Machine, statement: Statement, active: HostArray) -> None:
    _pending(machine, "groups").append(machine.state.pop("copies", []))


@executes("await_copies")
def _await_copies(machine: Machine, statement: Statement, active: HostArray) -> None:
    groups = _pending(machine, "groups")
    while len(groups) > statement.data:
        for copy in groups.pop(0):
            machine.store(*copy)
            machine.state["published"] = False


@executes("publish_tiles")
def _publish_tiles(machine: Machine, statement: Statement, active: HostArray) -> None:
    machine.state["published"] = True


@executes("tile_product")
def _tile_product(machine: Machine, statement: Statement, active: HostArray) -> None:
    product: TileProduct = statement.data
    atom, team = product.atom, TEAM_SUBGROUPS * product.atom.lanes
    machine.together(active, team, "a tile product")
    if not machine.state.get("published"):
        machine.fail("multiplies tiles that are not published")
    *starts, sums = map(machine.value, statement.operands)
    if any((start % (8 * product.depth)).any() for start in starts):
        machine.fail("multiplies a tile that does not start where the swizzle does")
    chunk = CHUNK_BYTES // atom.operand.itemsize
    chunks, thread = product.depth // chunk, np.arange(machine.shape[1])[None, :, None] % team

    def read(start: HostArray, rows: int) -> HostArray:
        parts = []
        for first in range(0, rows * chunks, team):
            row, place = np.divmod(thread + first, chunks)
            index = start + row * product.depth + (place ^ swizzle_key(row, chunks)) * chunk
            part = machine.load(
                statement.subject, atom.operand, chunk, index, active & (row < rows)
            )
            parts.append(np.broadcast_to(part, (*machine.shape, chunk)).reshape(-1, team * chunk))
        tiles = np.concatenate(parts, axis=1)[:, : rows * product.depth]
        return operand_bits(tiles.reshape(-1, rows, product.depth), atom)

    def read_both() -> tuple[HostArray, HostArray]:
        return read(starts[0], TEAM_SUBGROUPS * atom.m), read(starts[1], product.columns)

    left, right = read_both()
    subgroup, lane, j, element = np.indices(
        (TEAM_SUBGROUPS, atom.lanes, product.columns // atom.n, atom.c.elements), sparse=True
    )
    row, column = atom.c.at(lane, element)
    held = (left @ right.swapaxes(1, 2))[:, subgroup * atom.m + row, j * atom.n + column]
    held = semantics.convert(held.reshape(*machine.shape, -1), atom.accumulator)
    machine.define(statement.results[0], sums + held)
    _pending(machine, "products").append(read_both)


@executes("await_products")
def _await_products(machine: Machine, statement: Statement, active: HostArray) -> None:
    products: list[Callable[[], object]] = _pending(machine, "products")
    while len(products) > statement.data:
        products.pop(0)()  # Reading the tiles again finds whatever has overwritten them since.
    machine.define(statement.results[0], machine.value(statement.operands[0]))


@executes("cluster_open")
def _cluster_open(machine: Machine, statement: Statement, active: HostArray) -> None:
    if machine.shape[0] % statement.data or not active.all():
        machine.fail("opens a cluster that others are missing from")
    machine.state["due"] = machine.everywhere(statement.operands[0])[:, 0, 0].copy()


@executes("cluster_store")
def _cluster_store(machine: Machine, statement: Statement, active: HostArray) -> None:
    if "due" not in machine.state:
        machine.fail("stores to a workgroup that may not have started")
    size = statement.data
    index, rank, value = map(machine.everywhere, statement.operands)
    active = np.broadcast_to(active, rank.shape)
    receivers = np.arange(machine.shape[0])
    for sender in range(size):
        senders = receivers // size * size + sender
        meant = active[senders] & (rank[senders] == receivers[:, None, None] % size)
        _pending(machine, "sent").append((statement.subject, index[senders], meant, value[senders]))
        machine.state["due"] -= meant.sum(axis=(1, 2)) * value[0, 0].nbytes


@executes("cluster_receive")
def _cluster_receive(machine: Machine, statement: Statement, active: HostArray) -> None:
    if machine.state["due"].any():
        machine.fail("expects another number of bytes than its cluster stores")
    for store in machine.state.pop("sent"):
        machine.store(*store)
    machine.memories[statement.subject].synchronize(np.ones(machine.shape[0], bool))
