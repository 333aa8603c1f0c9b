"""Programs made of hand-traced kernels, whose arguments are matched to buffers by name."""

import numpy as np

from fusewright.core.program import Binding, Buffer, Dispatch, Program, padded_bytes
from fusewright.dialects import print_kernel
from fusewright.lang.writer import Writer


def buffer(name, role, shape, dtype=np.float32):
    shape, dtype = (shape,) if isinstance(shape, int) else shape, np.dtype(dtype)
    return Buffer(name, role, padded_bytes(int(np.prod(shape)) * dtype.itemsize), shape, dtype)


def constant(name, array):
    data = np.zeros(padded_bytes(array.nbytes), np.uint8)
    data[: array.nbytes] = array.reshape(-1).view(np.uint8)
    return Buffer(name, "constant", data.nbytes, array.shape, array.dtype, data)


def threads(target, count, name="test", prefetch_bytes=0):
    """A writer with at least `count` threads, and each thread's number."""
    k = Writer(name, target, min(64, target.max_threads), prefetch_bytes)
    return k, k.workgroups(-(-count // k.size)) * k.size + k.thread_id()


def program(target, buffers, functions, after=None, scalars=None, errors=()):
    """Each function follows the one before it, unless `after` lists its predecessors."""
    names = [entry.name for entry in buffers]
    dispatches = []
    for index, function in enumerate(functions):
        printed = print_kernel(function, target)
        positions = [names.index(memory.name) for memory in printed.memories]
        dispatches.append(
            Dispatch(
                printed.kernel,
                function.grid,
                tuple(Binding(position, 0, buffers[position].nbytes) for position in positions),
                tuple(x.data if x.op == "extent" else scalars[x.data] for x in printed.scalars),
                after[index] if after else tuple(range(index))[-1:],
            )
        )
    return Program(tuple(buffers), tuple(dispatches), errors)
