"""From a position in a network to a compiled segment. This needs a target, but no device."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fusewright.core.dtypes import HostArray
from fusewright.core.extent import Guard, Symbolic, recording_guards
from fusewright.core.program import Kernel
from fusewright.core.target import Target
from fusewright.execution.compiled import Compiled, Signature
from fusewright.execution.tracing import Position, Segment, trace
from fusewright.kernels.interface import Precision

if TYPE_CHECKING:
    from fusewright.tuning import Tuner

log = logging.getLogger("fusewright")
_ALLOCATIONS_PER_COLLECTION = 100_000


@dataclass(frozen=True)
class Traced:
    """`outline` is the segment as it will be compiled, still without its program."""

    segment: Segment
    outline: Compiled


def trace_for(
    target: Target | None,
    position: Position,
    signature: Signature,
    pinned: Mapping[int, HostArray],
    may_pin: bool = True,
) -> Traced:
    """Without a target, NumPy will evaluate the graph."""
    refusal = None
    if target:
        from fusewright.compiler import unsupported

        refusal = partial(unsupported, target=target)
    with recording_guards() as guards:
        segment = trace(position, signature, pinned, refusal, may_pin)
    hints = {repr(n): n.hint for shape, _ in signature for n in shape if isinstance(n, Symbolic)}
    outline = Compiled(signature, segment.feeds, segment.picks, None, tuple(guards.values()), hints)
    return Traced(segment, outline)


def compile_traced(
    traced: Traced,
    target: Target,
    precision: Precision,
    fixed: Mapping[str, int],
    tuner: Tuner | None = None,
    anticipate: Callable[[Kernel], None] | None = None,
) -> Compiled:
    """`fixed` prints symbols as literals, and changes no schedule.

    `anticipate` hears of each kernel as it is printed, so that a driver can start on it.
    """
    from fusewright.compiler import compile_graph
    from fusewright.dialects import Printed, print_kernel
    from fusewright.graph.rewrites import optimize

    def emit(*arguments: Any, **options: Any) -> Printed:
        printed = print_kernel(*arguments, **options)
        if anticipate:
            anticipate(printed.kernel)
        return printed

    if not traced.segment.graph.results:
        return traced.outline
    log.info("fusing operators and writing kernels")
    with recording_guards() as recorded:
        graph = optimize(traced.segment.graph)
        if tuner:
            program = tuner.compile(graph, traced.outline.hints, fixed)
        else:
            with _collecting_rarely():
                program = compile_graph(graph, target, precision, fixed=fixed, emit=emit)
    log.info("building %d kernels", len(program.kernels))
    guards: dict[str, Guard] = {repr(g): g for g in (*traced.outline.guards, *recorded.values())}
    return replace(traced.outline, program=program, guards=tuple(guards.values()))


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Tracing makes millions of objects, and scanning them took a fifth of a compile."""
    usual, *older = gc.get_threshold()
    if not 0 < usual < _ALLOCATIONS_PER_COLLECTION:  # Another thread's compile may have raised it.
        yield
        return
    try:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, *older)
        yield
    finally:
        gc.set_threshold(usual, *older)
