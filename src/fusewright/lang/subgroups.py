"""Subgroup operations for any target. Where it has none, they go through shared memory."""

from math import gcd

from fusewright.core.dtypes import I32
from fusewright.lang.arrays import Array
from fusewright.lang.reductions import linear_thread
from fusewright.lang.values import Operand, Value, cast, iota, splat
from fusewright.lang.writer import Writer

_EMULATED_SIZE = 32


def subgroup_size(k: Writer) -> int:
    """A power of two that divides the workgroup's size."""
    return gcd(k.size, k.target.subgroup_size or _EMULATED_SIZE)


def subgroup_lane(k: Writer) -> Value:
    return linear_thread(k) % subgroup_size(k)


def read_lane(k: Writer, x: Value, lane: Operand) -> Value:
    """`x` in a lane of this thread's subgroup. All threads of the workgroup must take part."""
    size, thread = subgroup_size(k), linear_thread(k)
    if size == 1:
        return x
    wrapped = cast(lane, I32) & size - 1
    if size == k.target.subgroup_size:
        return k.shuffle(x, wrapped, "index")
    name = f"lanes_{x.dtype}_{x.width}"
    earlier = [memory for memory in k.memories if memory.name == name]
    count = k.size * x.width
    board = Array(k, earlier[0], x.dtype, count) if earlier else k.shared(name, x.dtype, count)
    board[thread * x.width + iota(x.width)] = x
    k.barrier()
    result = board[(thread // size * size + wrapped) * x.width + iota(x.width)]
    k.barrier()
    return splat(result, x.width)
