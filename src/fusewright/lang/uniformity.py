"""Makes every thread of a workgroup reach every barrier.

A thread that returns before a barrier hangs some devices. So a return that only some threads take
clears a flag instead: those threads walk on through the control flow that all threads share, and
the flag masks their memory accesses. Any other barrier that depends on the thread is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.core.dtypes import BOOL
from fusewright.core.errors import KernelError
from fusewright.lang.ir import Function, Statement, Variable, all_statements
from fusewright.lang.values import FALSE, TRUE, Scope, Value, leaf, walk

_LOOPS = ("loop", "forever")
_COOPERATIVE = ("barrier", "shuffle", "mma")

# The data of a `pin` that comes before an operation which needs a value from every thread.
EVERYONE = "everyone"


def make_uniform(function: Function) -> Function:
    """The same kernel, with early returns as predicates if its threads cooperate."""
    cooperating = [i for i, s in enumerate(function.body) if _contains([s], *_COOPERATIVE)]
    if not cooperating:
        return function
    analysis = _Analysis(function)
    for statement in all_statements(function.body):
        if statement.op == "barrier" and statement in analysis.divergent:
            raise _refusal(statement, "is under a condition or loop that depends on the thread")
    shared, tail = function.body[: cooperating[-1] + 1], function.body[cooperating[-1] + 1 :]
    if not any(s.op == "return" and s in analysis.divergent for s in all_statements(shared)):
        return function
    rewriter = _Rewriter(analysis, shared)
    body = [Statement("declare", (), (TRUE,), rewriter.alive), *rewriter.shared(shared)]
    return replace(function, body=body + rewriter.if_alive(tail))


def jumps_out(statement: Statement, in_loop: bool = False) -> bool:
    """Whether it holds a break or a continue for a loop around it."""
    if statement.op in ("break", "continue"):
        return not in_loop
    in_loop = in_loop or statement.op in _LOOPS
    return any(jumps_out(inner, in_loop) for body in statement.bodies for inner in body)


def _contains(body: Sequence[Statement], *ops: str) -> bool:
    return any(statement.op in ops for statement in all_statements(body))


def _refusal(barrier: Statement, problem: str) -> KernelError:
    return KernelError(
        f"{_place(barrier)}every thread must reach a barrier, but this one {problem}"
    )


def _place(statement: Statement) -> str:
    return f"{statement.origin}: " if statement.origin else ""


class _Analysis:
    """Finds what may differ between the threads of a workgroup, leaving early returns aside."""

    def __init__(self, function: Function) -> None:
        self.varying: set[Value | Variable] = {
            value for value, name in function.builtins.items() if name.startswith("thread")
        }
        self.divergent: set[Statement] = set()  # Reached by only some threads.
        self.splitting: set[Statement] = set()  # Conditions and loops that threads take apart.
        size = -1
        while size != (size := len(self.varying) + len(self.splitting)):
            self._visit(function.body, False, [])

    def varies(self, values: Sequence[Value]) -> bool:
        return any(value in self.varying for value in walk(values))

    def _visit(self, body: Sequence[Statement], divergent: bool, loops: list[Statement]) -> None:
        for statement in body:
            op, varies = statement.op, divergent or self.varies(statement.operands)
            if divergent:
                self.divergent.add(statement)
            if statement.bodies:
                if varies:
                    self.splitting.add(statement)
                inner = [*loops, statement] if op in _LOOPS else loops
                for nested in statement.bodies:
                    self._visit(nested, statement in self.splitting, inner)
            elif op in ("break", "continue") and divergent:
                self.splitting.add(loops[-1])
            elif op == "return" and divergent:
                self.splitting.update(s for s in loops if not _contains([s], *_COOPERATIVE))
            elif op in ("declare", "assign") and varies:
                self.varying.add(statement.subject)
            elif op == "read":
                if statement.subject in self.varying:
                    self.varying.update(statement.results)
            elif varies or op != "load" or statement.subject.space == "local":
                self.varying.update(statement.results)


class _Rewriter:
    def __init__(self, analysis: _Analysis, body: Sequence[Statement]) -> None:
        self.analysis = analysis
        self.alive = Variable("alive", BOOL, 1, Scope(1))
        self._reads = 0
        self._some_returned = False
        # The control flow that threads which have returned still follow, and what decides it.
        self.followed: set[Statement] = set()
        self.steering: set[Value | Variable] = set()
        count = -1
        while count != (count := len(self.followed) + len(self.steering)):
            for statement in all_statements(body):
                self._trace_steering(statement)

    def _trace_steering(self, statement: Statement) -> None:
        if statement.bodies:
            steers = statement not in self.analysis.splitting and (
                jumps_out(statement) or any(map(self._is_for_all, all_statements([statement])))
            )
            self.followed.update([statement] * steers)
        else:
            steers = self._steers(statement)
        if steers:
            self.steering.update(walk(statement.operands))
            self.steering.update([statement.subject] * (statement.op == "read"))

    def _steers(self, statement: Statement) -> bool:
        if statement.op in ("declare", "assign"):
            return statement.subject in self.steering
        return not self.steering.isdisjoint(statement.results)

    def _is_for_all(self, statement: Statement) -> bool:
        if statement.op == "return":
            return statement not in self.analysis.divergent
        return statement.op in _COOPERATIVE or self._steers(statement)

    def shared(self, body: Sequence[Statement]) -> list[Statement]:
        """Statements that all threads walk through."""
        result: list[Statement] = []
        for statement in body:
            if statement.op in _LOOPS or statement not in self.followed:
                returns = (s for s in all_statements([statement]) if s.op == "return")
                self._some_returned |= not self.analysis.divergent.isdisjoint(returns)
            if statement.op == "pin" and statement.data == EVERYONE and self._some_returned:
                raise KernelError(
                    f"{_place(statement)}this needs a value from every thread, but some have "
                    "returned or lie outside `k.threads`: use `k.workgroups` and a `fill`"
                )
            is_guard = [[s.op for s in nested] for nested in statement.bodies] == [["return"], []]
            if statement in self.analysis.splitting and is_guard:
                read, alive = self._read()
                stays = alive & ~statement.operands[0]
                result += [read, Statement("assign", (), (stays,), self.alive)]
            elif statement.bodies and statement not in self.followed:
                inner = [statement]
                if _contains(inner, "return"):
                    once = [*self._leaving(inner), Statement("break")]
                    inner = [Statement("forever", bodies=(once,))]
                result += self.if_alive(inner)
            elif statement.bodies:
                self._check_exit(statement)
                result.append(replace(statement, bodies=tuple(map(self.shared, statement.bodies))))
            elif statement.op in ("load", "store", "atomic"):
                result += self._masked(statement)
            elif statement.op == "print":
                result += self.if_alive([statement])
            else:
                result.append(statement)
        return result

    def if_alive(self, body: list[Statement]) -> list[Statement]:
        read, alive = self._read()
        return [read, Statement("if", (), (alive,), bodies=(body, []))] if body else []

    def _masked(self, access: Statement) -> list[Statement]:
        index, mask, *rest = access.operands
        if access.op == "load" and self._steers(access):
            # It steers the way to a barrier, so threads that have returned need it too.
            [result] = access.results
            size = access.subject.nbytes // result.dtype.itemsize
            inside = (index >= 0) & (index <= size - result.width)
            return [replace(access, operands=(index, mask & inside, *rest))]
        read, alive = self._read()
        return [read, replace(access, operands=(index, mask & alive, *rest))]

    def _leaving(self, body: Sequence[Statement]) -> list[Statement]:
        """Statements in which a return breaks out of every loop around it."""
        result: list[Statement] = []
        for statement in body:
            if statement.op == "return":
                return [*result, Statement("assign", (), (FALSE,), self.alive), Statement("break")]
            result.append(replace(statement, bodies=tuple(map(self._leaving, statement.bodies))))
            if statement.op in _LOOPS and _contains([statement], "return"):
                read, alive = self._read()
                result += [read, Statement("if", (), (~alive,), bodies=([Statement("break")], []))]
        return result

    def _check_exit(self, loop: Statement) -> None:
        inside = list(all_statements([loop]))
        exits = [s for s in inside if s.op in ("break", "return")]
        if loop.op == "forever" and all(s in self.analysis.divergent for s in exits):
            culprit = next((s for s in inside if s.op in _COOPERATIVE), loop)
            raise _refusal(culprit, "is in a loop that threads leave one by one")

    def _read(self) -> tuple[Statement, Value]:
        self._reads += 1
        alive = leaf(f"alive{self._reads}", BOOL, scope=self.alive.scope)
        return Statement("read", (alive,), subject=self.alive), alive
