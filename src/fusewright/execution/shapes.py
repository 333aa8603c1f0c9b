"""Which extents become symbols, once a model has been called with several shapes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusewright.core.extent import Extent, symbol
from fusewright.execution.compiled import Signature

# Schedules are chosen for the hints. A tiny length is seldom typical, but a tiny batch often is.
_TYPICAL_BATCH, _TYPICAL_LENGTH = 4, 64


def generalisations(seen: Sequence[Signature]) -> Iterator[Signature]:
    """Symbolic forms of the last signature, with typical hints first and its own extents last.

    Extents that have varied become symbols, and those that always varied together share one.
    Extents of 0 and 1 stay, since emptiness and broadcasting change the graph.
    """
    typical, own = _generalise(seen, typical=True), _generalise(seen, typical=False)
    yield typical
    if describe(typical) != describe(own):
        yield own


def describe(signature: Signature) -> str:
    """Text that tells any two signatures apart, hints included."""
    return repr([([(n, getattr(n, "hint", 0)) for n in shape], t.str) for shape, t in signature])


def _generalise(seen: Sequence[Signature], typical: bool) -> Signature:
    symbols: dict[tuple[int, ...], Extent] = {}

    def extent(value: int, axis: int) -> Extent:
        history = tuple(int(signature[value][0][axis]) for signature in seen)
        if history[-1] <= 1 or len(set(history)) == 1:
            return history[-1]
        floor = _TYPICAL_LENGTH if axis else _TYPICAL_BATCH
        hint = max(*history, floor) if typical else history[-1]
        return symbols.setdefault(history, symbol(f"n{len(symbols)}", hint))

    return tuple(
        (tuple(extent(value, axis) for axis in range(len(shape))), dtype)
        for value, (shape, dtype) in enumerate(seen[-1])
    )
