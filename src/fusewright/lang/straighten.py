"""A kernel's statements as pure values: branches become selections, and short loops unroll."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.lang.ir import Statement, Variable
from fusewright.lang.values import FALSE, TRUE, Value, const, rebuild, select, splat, walk

_MAX_STEPS = 2000

# Given any other statement, its operands and the condition that it runs under; returns its results.
Effect = Callable[[Statement, list[Value], Value], Sequence[Value]]


class NotStraight(Exception):
    """The statements do more than compute values."""


def straighten(body: Sequence[Statement], effect: Effect) -> None:
    _Straightener(effect).run(body, TRUE)


def replaced(root: Value, replacements: dict[Value, Value]) -> Value:
    """As `values.substitute`, but it keeps widths and takes any depth."""
    new = dict(replacements)
    for x in walk([root]):
        if x not in new:
            new[x] = splat(rebuild(x, [new[arg] for arg in x.args]), x.width) if x.args else x
    return new[root]


class _Straightener:
    def __init__(self, effect: Effect) -> None:
        self.effect = effect
        self.known: dict[Value, Value] = {}
        self.variables: dict[Variable, Value] = {}
        # What a thread assigns after it has returned is never seen, so only effects need this.
        self.alive = TRUE
        self.continued = FALSE
        self.steps = 0

    def run(self, body: Sequence[Statement], active: Value) -> Value:
        """Returns the condition under which the block's end is reached."""
        for statement in body:
            if active is FALSE:
                break
            self._count()
            operands = [replaced(x, self.known) for x in statement.operands]
            match statement.op:
                case "if":
                    sides = [active & operands[0], active & ~operands[0]]
                    ends = list(map(self.run, statement.bodies, sides))
                    if ends[0] is not sides[0] or ends[1] is not sides[1]:
                        active = ends[0] | ends[1]
                case "loop" | "forever":
                    self._loop(statement, operands, active)
                case "break" | "continue":
                    self.continued |= active & (statement.op == "continue")
                    return FALSE
                case "return":
                    self.alive &= ~active
                    break
                case "declare" | "assign":
                    old = self.variables[statement.subject] if statement.op == "assign" else None
                    new = operands[0] if old is None else select(active, operands[0], old)
                    self.variables[statement.subject] = splat(new, statement.subject.width)
                case "read":
                    self.known[statement.results[0]] = self.variables[statement.subject]
                case "pin":
                    pass
                case _:
                    results = self.effect(statement, operands, active & self.alive)
                    self.known.update(zip(statement.results, results, strict=True))
        return active

    def _loop(self, loop: Statement, stop: Sequence[Value], active: Value) -> None:
        outer, turn = self.continued, 0
        while (active := active & (stop[0] > turn) if stop else active) is not FALSE:
            self._count()
            self.continued = FALSE
            self.known.update((counter, const(turn)) for counter in loop.results)
            active = self.run(loop.bodies[0], active)
            active, turn = active | self.continued, turn + 1
            if active.op != "const" and not (stop and stop[0].op == "const") and turn > 32:
                raise NotStraight
        self.continued = outer

    def _count(self) -> None:
        self.steps += 1
        if self.steps > _MAX_STEPS:
            raise NotStraight
