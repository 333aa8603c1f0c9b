"""Runs a workgroup on one thread, as a CPU must.

The code between two barriers becomes a loop over the workgroup's threads. What a thread carries
across a barrier, its variables, results and local arrays, moves into arrays with a part for each.
The control flow around barriers is the same for all threads, so the first thread decides it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from math import prod

from fusewright.core.target import Target
from fusewright.lang.arrays import Array
from fusewright.lang.ir import Function, Memory, Statement, Variable, all_statements
from fusewright.lang.uniformity import jumps_out, make_uniform
from fusewright.lang.values import Value, cast, const, iota, splat, substitute, walk
from fusewright.lang.writer import Writer

_PART_ALIGNMENT = 64


def serialize(function: Function, target: Target) -> Function:
    """The same kernel with a workgroup of one thread. It may have barriers, but no shuffles."""
    # A barrier at the end turns every return that depends on the thread into a predicate.
    function = make_uniform(replace(function, body=[*function.body, Statement("barrier")]))
    return _Serializer(function, target).finish()


def _is_common(statement: Statement) -> bool:
    """Whether the whole workgroup takes it as one."""
    waits = any(inner.op in ("barrier", "return") for inner in all_statements([statement]))
    return waits or jumps_out(statement)


class _Serializer:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.threads = function, prod(function.workgroup)
        self.k = Writer(function.name, target)
        # Tracing has closed these scopes, and here their values are used inside them again.
        for statement in all_statements(function.body):
            for result in statement.results:
                result.scope.open = True
        self.saved: dict[Value | Variable, Array] = {}
        self.strides = {
            memory: -(-int(memory.nbytes) // _PART_ALIGNMENT) * _PART_ALIGNMENT
            for memory in function.memories
            if memory.space == "local"
        }
        self.copies = {m: replace(m, nbytes=n * self.threads) for m, n in self.strides.items()}
        self.users: dict[Value | Variable, set[Statement]] = {}
        for statement in all_statements(function.body):
            used: list[Value | Variable] = [x for x in walk(statement.operands) if x.op == "leaf"]
            used += [statement.subject] if isinstance(statement.subject, Variable) else []
            for thing in used:
                self.users.setdefault(thing, set()).add(statement)

    def finish(self) -> Function:
        old = self.function
        self._common(old.body)
        return replace(
            old,
            workgroup=(1, 1, 1),
            body=self.k.block.statements,
            memories=[self.copies.get(m, m) for m in old.memories] + self.k.memories,
            builtins={x: name for x, name in old.builtins.items() if "thread" not in name},
        )

    def _common(self, body: Sequence[Statement]) -> None:
        for is_common, run in groupby(body, _is_common):
            statements = list(run)
            if not is_common:
                with self.k.loop(self.threads) as thread:
                    inside = set(all_statements(statements))
                    known = self._known(thread, list(inside))
                    self._own(statements, thread, known, inside)
                continue
            for statement in statements:
                if statement.op != "barrier":
                    known = self._known(const(0), [statement])
                    operands = tuple(substitute(x, known) for x in statement.operands)
                    self._copy(statement, operands, self._common)

    def _copy(
        self, old: Statement, operands: tuple[Value, ...], fill: Callable[[list[Statement]], None]
    ) -> None:
        new = replace(old, operands=operands, bodies=tuple([] for _ in old.bodies))
        self.k.block.statements.append(new)
        outer = self.k.block.statements
        for before, after in zip(old.bodies, new.bodies, strict=True):
            self.k.block.statements = after
            fill(before)
        self.k.block.statements = outer

    def _known(self, thread: Value, statements: Sequence[Statement]) -> dict[Value, Value]:
        """This thread's ids, and what the statements need of its earlier results."""
        known: dict[Value, Value] = {}
        for value, name in self.function.builtins.items():
            if name.startswith("thread"):
                axis, sizes = "xyz".index(name[-1]), self.function.workgroup
                known[value] = thread // prod(sizes[:axis]) % sizes[axis]
        for thing in self.saved:
            if isinstance(thing, Value) and not self.users[thing].isdisjoint(statements):
                known[thing] = self._restore(thing, thread)
        return known

    def _own(
        self,
        body: Sequence[Statement],
        thread: Value,
        known: dict[Value, Value],
        inside: set[Statement],
    ) -> None:
        def escapes(thing: Value | Variable) -> bool:
            return not self.users.get(thing, set()) <= inside

        for statement in body:
            operands = [splat(substitute(x, known), x.width) for x in statement.operands]
            subject, results = statement.subject, statement.results
            if isinstance(subject, Variable) and escapes(subject):
                if results:
                    known[results[0]] = self._restore(subject, thread)
                else:
                    self._save(subject, thread, operands[0])
            else:
                if isinstance(subject, Memory) and subject in self.copies:
                    itemsize = (results or statement.operands)[-1].dtype.itemsize
                    operands[0] += thread * (self.strides[subject] // itemsize)
                    statement = replace(statement, subject=self.copies[subject])
                self._copy(
                    statement, tuple(operands), lambda b: self._own(b, thread, known, inside)
                )
            for result in filter(escapes, results):
                self._save(result, thread, known.get(result, result))

    def _save(self, thing: Value | Variable, thread: Value, value: Value) -> None:
        if thing not in self.saved:
            size = self.threads * thing.width
            self.saved[thing] = self.k.buffer(
                f"carried{len(self.saved)}", thing.dtype, size, "local"
            )
        self.saved[thing].store(thread * thing.width + iota(thing.width), value)

    def _restore(self, thing: Value | Variable, thread: Value) -> Value:
        lanes = self.saved[thing].load(thread * thing.width + iota(thing.width))
        return splat(cast(lanes, thing.dtype), thing.width)
