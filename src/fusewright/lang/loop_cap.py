"""A guard against drivers that cut long loops short without a word.

Mesa's software drivers give each thread a budget of iterations, and once it is spent every loop
runs only once. So a kernel that might spend it ends with a loop of two, and checks that both ran.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from fusewright.core.dtypes import I32
from fusewright.core.target import Target
from fusewright.lang.ir import Function, Memory, Statement, Variable
from fusewright.lang.values import EVERYWHERE, TRUE, const, leaf

MESSAGE = (
    "a kernel needs more loop iterations than this software driver runs: "
    "use a smaller input, or the cpu device"
)


def most_iterations(body: Sequence[Statement]) -> float:
    """An upper bound for one thread, counting the test that ends a loop as an iteration."""
    total = 0.0
    for statement in body:
        inner = sum(map(most_iterations, statement.bodies))
        if statement.op == "forever":
            return inf
        if statement.op == "loop":
            inner = (max(statement.operands[0].high, 0) + 1) * (inner + 1)
        total += inner
    return total


def guard_loops(function: Function, target: Target, error_word: Memory, code: int) -> Function:
    """The kernel, which now sets the error word to `code` if its loops were cut short."""
    if (
        not target.max_loop_iterations
        or most_iterations(function.body) < target.max_loop_iterations
    ):
        return function

    def probe() -> list[Statement]:
        word, counter, count = (leaf(name, I32) for name in ("word", "counter", "count"))
        last = Variable("last", I32, 1, EVERYWHERE)
        zero = const(0)
        # The count comes from memory, or the driver would unroll the loop.
        return [
            Statement("load", (word,), (zero, TRUE, zero), error_word),
            Statement("declare", (), (zero,), last),
            Statement(
                "loop",
                (counter,),
                (word + 2,),
                data=1,
                bodies=([Statement("assign", (), (counter,), last)],),
            ),
            Statement("read", (count,), (), last),
            Statement("store", (), (zero, count == 0, const(code)), error_word),
        ]

    def guarded(body: Sequence[Statement]) -> list[Statement]:
        return [
            new
            for old in body
            for new in (
                [*probe(), old]
                if old.op == "return"
                else [replace(old, bodies=tuple(map(guarded, old.bodies)))]
            )
        ]

    return replace(function, body=guarded(function.body) + probe())
