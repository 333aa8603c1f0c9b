"""Reductions across the threads of a workgroup, by shuffles where the target has them.

A *team* is `threads` threads whose ids lie `stride` apart; both are powers of two, and teams tile
the workgroup. Every thread of the workgroup must reach these calls. The order of combination is
fixed, so all members get the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.core.dtypes import I32, I64
from fusewright.lang import maths
from fusewright.lang.arrays import Array
from fusewright.lang.indexing import flatten
from fusewright.lang.values import Operand, Value, bitcast, iota, select
from fusewright.lang.writer import Writer

Combine: TypeAlias = Callable[[Value, Value], Value]
State: TypeAlias = Sequence[Value]
CombineStates: TypeAlias = Callable[[State, State], State]

COMBINE: dict[str, Combine] = {
    "sum": lambda a, b: a + b,
    "prod": lambda a, b: a * b,
    "max": maths.maximum,
    "min": maths.minimum,
}

# The most partial results that a thread reads back after one barrier.
_FAN_IN = 16


def team_reduce(
    k: Writer, x: Value, combine: Combine, threads: int | None = None, stride: int = 1
) -> Value:
    """Combine `x`, lane by lane, over each team; by default over the whole workgroup."""
    return team_reduce_states(k, [x], lambda a, b: [combine(a[0], b[0])], threads, stride)[0]


def team_reduce_states(
    k: Writer, state: State, combine: CombineStates, threads: int | None = None, stride: int = 1
) -> State:
    """As `team_reduce`, for values that combine together, such as a key and its index."""
    thread = linear_thread(k)
    end = stride * (k.size if threads is None else threads)
    distance = stride
    while distance < min(end, _shuffle_reach(k, state)):
        state = combine(state, [k.shuffle(x, distance) for x in state])
        distance *= 2
    while distance < end:
        count = min(end // distance, _FAN_IN)
        # Threads that already agree share one slot, which the first of them fills.
        first = thread // (distance * count) * count * stride + thread % stride
        mine = first + thread // distance % count * stride
        leads = thread % distance < stride
        boards = [_post(k, x, k.size // distance * stride, mine, leads) for x in state]
        k.barrier()
        parts = [
            [_read(board, first + i * stride, x) for board, x in zip(boards, state, strict=True)]
            for i in range(count)
        ]
        state = fold_states(combine, parts)
        _guard_reuse(k)
        distance *= count
    return state


def team_prefix(
    k: Writer, x: Value, combine: Combine, identity: Operand, threads: int, stride: int = 1
) -> Value:
    """`x` combined over the members of the team that come before this thread."""
    thread = linear_thread(k)
    member = thread // stride % threads
    before = select(True, identity, x)
    reach = 1
    while reach < threads:
        count = min(threads // reach, _FAN_IN)
        board = _post(k, x, k.size, thread, True)
        k.barrier()
        place = member // reach % count
        parts = [_read(board, thread + (i - place) * reach * stride, x) for i in range(count)]
        earlier = [select(place > i, part, identity) for i, part in enumerate(parts[:-1])]
        before = combine(maths.fold(combine, earlier), before)
        x = maths.fold(combine, parts)
        _guard_reuse(k)
        reach *= count
    return before


def shared_slots(workgroup: int) -> int:
    """A bound on the values of shared memory that one call above takes, per lane of its state."""
    return 3 * workgroup if workgroup > _FAN_IN**2 else 2 * workgroup


def fold_states(combine: CombineStates, parts: Sequence[State]) -> State:
    half = len(parts) // 2
    if not half:
        return parts[0]
    return combine(fold_states(combine, parts[:half]), fold_states(combine, parts[half:]))


def linear_thread(k: Writer) -> Value:
    return flatten([k.thread_id(axis) for axis in (2, 1, 0)], k.workgroup[::-1])


def ordering_key(x: Value, descending: bool = False, nan_first: bool | None = None) -> Value:
    """An integer that sorts as `x` does. NaN is the largest value, unless `nan_first` places it.

    Integer comparisons stay a total order on drivers that assume there is no NaN.
    """
    if x.dtype.kind != "f":
        whole = x.astype(I32) if x.dtype.kind == "b" else x
        return ~whole if descending else whole
    signed, infinity = (I32, 0xFF << 23) if x.dtype.itemsize == 4 else (I64, 0x7FF << 52)
    largest = (1 << 8 * signed.itemsize - 1) - 1
    bits = bitcast(x, signed)
    magnitude = bits & largest
    key = select(bits >= 0 if descending else bits < 0, -magnitude, magnitude)
    first = descending if nan_first is None else nan_first
    return select(magnitude > infinity, -largest if first else largest, key)


def _shuffle_reach(k: Writer, state: State) -> int:
    size = k.target.subgroup_size
    whole_subgroups = size and k.size % size == 0
    return size if whole_subgroups and all(x.dtype.itemsize == 4 for x in state) else 0


def _post(k: Writer, x: Value, slots: int, slot: Value, mask: Operand) -> Array:
    board = k.shared("partial", x.dtype, slots * x.width)
    board.store(slot * x.width + iota(x.width), x, mask)
    return board


def _read(board: Array, slot: Value, like: Value) -> Value:
    return board.load(slot * like.width + iota(like.width))


def _guard_reuse(k: Writer) -> None:
    """In a loop, the next round must not overwrite what a slower thread is still reading."""
    if k.is_nested:
        k.barrier()
