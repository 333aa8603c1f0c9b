"""The `numpy` device: memory is a NumPy array, and graphs are evaluated instead of compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusewright.core.dtypes import U8, HostArray
from fusewright.core.errors import DeviceError
from fusewright.core.program import Buffer, Program
from fusewright.core.target import Target
from fusewright.runtimes.base import Device, Executable, Memory

if TYPE_CHECKING:
    from fusewright.graph.tensor import Graph, Tensor


class HostMemory(Memory):
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._bytes = np.zeros(nbytes, U8)

    def write(self, array: HostArray) -> None:
        self._bytes[: array.nbytes] = array.reshape(-1).view(U8)

    def read(self, out: HostArray) -> None:
        out.reshape(-1).view(U8)[:] = self._bytes[: out.nbytes]

    def free(self) -> None:
        self._bytes = np.zeros(0, U8)


class NumpyDevice(Device):
    name = identity = "numpy"
    description = f"NumPy {np.__version__}, the reference evaluator"
    is_software = False
    target = Target("numpy")

    def allocate(self, nbytes: int) -> Memory:
        return HostMemory(nbytes)

    def load(self, program: Program, state: Mapping[str, Memory]) -> Executable:
        raise DeviceError("the numpy device runs no kernels: choose another device")

    def synchronize(self) -> None:
        pass


NUMPY = NumpyDevice()


class Evaluation(Executable):
    def __init__(self, graph: Graph, state: Mapping[str, Memory]) -> None:
        self.program = interface(graph)
        self._graph = graph
        self._state = state

    def run(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        from fusewright.graph.evaluate import evaluate

        graph = self._graph
        feed = dict(zip(graph.inputs, inputs, strict=True))
        feed.update((old, _read(self._state[name], old)) for name, (old, _) in graph.state.items())
        try:
            results = [np.array(result, order="C") for result in evaluate(graph.results, feed)]
        except MemoryError as error:
            raise DeviceError(f"out of memory: {error}") from None
        for name, new in zip(graph.state, results[len(graph.outputs) :], strict=True):
            self._state[name].write(new)
        return results[: len(graph.outputs)]

    def enqueue(self, inputs: Sequence[Memory], outputs: Sequence[Memory]) -> None:
        results = self.run(list(map(_read, inputs, self._graph.inputs)))
        for memory, result in zip(outputs, results, strict=True):
            memory.write(result)

    def set_scalars(self, dispatch: int, values: Sequence[int | float]) -> None:
        raise IndexError("an evaluated graph has no dispatches")

    def profile(self) -> list[float]:
        return []

    def close(self) -> None:
        pass


def interface(graph: Graph) -> Program:
    """A program with the graph's outputs and no kernels."""
    outputs = graph.outputs.items()
    return Program(tuple(Buffer(n, "output", t.nbytes, t.shape, t.dtype) for n, t in outputs), ())


def _read(memory: Memory, like: Tensor) -> HostArray:
    array = np.empty([int(extent) for extent in like.shape], like.dtype)
    memory.read(array)
    return array
