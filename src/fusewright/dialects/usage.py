"""What a kernel really uses: its live statements, values and arguments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import U32, DType
from fusewright.lang.ir import Memory, Statement
from fusewright.lang.values import Value

# Statements that matter only through their results, their variable or their bodies.
_PASSIVE = {"load", "declare", "assign", "read", "pin", "shuffle", "mma", "loop", "if"}


@dataclass(frozen=True)
class Element:
    """How to declare a memory as an array, in a language that cannot cast pointers."""

    dtype: DType
    width: int
    atomic: bool = False


class Usage:
    """`needs` gives the values that printing a value asks for, once for each mention.

    A statement of a kind unknown here is always kept. If its subject is a memory, it reads it if
    it has results and writes it if not; a tuple of memories is (written, read, ...).
    """

    def __init__(
        self, body: Sequence[Statement], needs: Callable[[Value], Sequence[Value]]
    ) -> None:
        self.live: set[Statement] = set()
        self.counts: dict[Value, int] = {}
        self.read: set[Memory] = set()
        self.written: set[Memory] = set()
        self._accesses: dict[Memory, list[Statement]] = defaultdict(list)
        self._elements: dict[Memory, Element] = {}
        self._parents: dict[Statement, Statement] = {}
        self._producers: dict[Value, Statement] = {}
        self._assignments: dict[object, list[Statement]] = defaultdict(list)
        pending: list[Statement] = []
        self._index(body, None, pending)
        while pending:
            statement = pending.pop()
            if statement not in self.live:
                self._keep(statement, needs, pending)

    def _index(
        self, body: Sequence[Statement], parent: Statement | None, roots: list[Statement]
    ) -> None:
        for statement in body:
            if parent is not None:
                self._parents[statement] = parent
            for result in statement.results:
                self._producers[result] = statement
            if statement.op in ("declare", "assign"):
                self._assignments[statement.subject].append(statement)
            elif statement.op not in _PASSIVE:
                roots.append(statement)
            for nested in statement.bodies:
                self._index(nested, statement, roots)

    def _keep(
        self,
        statement: Statement,
        needs: Callable[[Value], Sequence[Value]],
        pending: list[Statement],
    ) -> None:
        self.live.add(statement)
        if statement in self._parents:
            pending.append(self._parents[statement])
        subject = statement.subject
        if statement.op == "read":
            pending += self._assignments.pop(subject, ())
        elif isinstance(subject, Memory):
            self._accesses[subject].append(statement)
            if statement.results:
                self.read.add(subject)
            if statement.op == "atomic" or not statement.results:
                self.written.add(subject)
        elif isinstance(subject, tuple):
            self.written.add(subject[0])
            self.read.update(subject[1:])
        counts, values = self.counts, list(statement.operands)
        while values:
            value = values.pop()
            counts[value] = count = counts.get(value, 0) + 1
            if count == 1:
                values += needs(value)
                if value in self._producers:
                    pending.append(self._producers[value])

    def element(self, memory: Memory) -> Element:
        """For scalarised code: as wide as the narrowest store, or else as the widest load."""
        if memory not in self._elements:
            self._elements[memory] = self._element(self._accesses[memory])
        return self._elements[memory]

    @staticmethod
    def _element(accesses: Sequence[Statement]) -> Element:
        atomics = {access.results[0].dtype for access in accesses if access.op == "atomic"}
        if atomics:
            return Element(atomics.pop() if len(atomics) == 1 else U32, 1, atomic=True)
        loads = [access.results for access in accesses if access.op == "load"]
        stores = [access.operands[2:] for access in accesses if access.op == "store"]
        dtypes = {words[0].dtype for words in loads + stores}
        width = min(map(len, stores)) if stores else max(map(len, loads), default=1)
        return Element(dtypes.pop() if len(dtypes) == 1 else U32, width)
