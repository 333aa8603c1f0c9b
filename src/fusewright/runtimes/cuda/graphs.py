"""Kernel launches as a CUDA graph, whose buffers can be exchanged after it is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from fusewright.core.dtypes import U64
from fusewright.core.program import Kernel
from fusewright.runtimes.cuda.driver import Context, check
from fusewright.runtimes.cuda.memory import address


class Function:
    """A loaded kernel."""

    def __init__(self, context: Context, kernel: Kernel, cubin: bytes) -> None:
        self.kernel = kernel
        with context:
            module = check(cu.cuModuleLoadData(cubin))
            context.own(self, cu.cuModuleUnload, module)
            self.handle = check(cu.cuModuleGetFunction(module, kernel.name.encode()))
            names = cu.CUfunction_attribute
            limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            most = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            check(cu.cuFuncSetAttribute(self.handle, limit, most))


@dataclass(frozen=True)
class Launch:
    function: Function
    grid: tuple[int, ...]
    # Each argument is a buffer's address plus an offset, or, with no buffer, a plain number.
    arguments: tuple[tuple[int | None, int], ...]
    after: tuple[int, ...] = ()
    reserved_bytes: int = 0  # Shared memory to take, if that is more than the kernel needs.

    @property
    def is_empty(self) -> bool:
        return min(self.grid) <= 0


def in_sequence(launches: Sequence[Launch]) -> list[Launch]:
    return [replace(launch, after=(i - 1,) if i else ()) for i, launch in enumerate(launches)]


def ancestors(launches: Sequence[Launch]) -> list[int]:
    """For each launch, a bit for each earlier one that it waits for and that is not empty."""
    found: list[int] = []
    for launch in launches:
        earlier = 0
        for other in launch.after:
            earlier |= found[other] | (not launches[other].is_empty) << other
        found.append(earlier)
    return found


def direct_edges(launches: Sequence[Launch]) -> list[tuple[int, int]]:
    """The edges between launches that are not empty, less those that others imply."""
    edges, everything = [], ancestors(launches)
    for index, earlier in enumerate(everything):
        while earlier and not launches[index].is_empty:
            latest = earlier.bit_length() - 1
            edges.append((latest, index))
            earlier &= ~(everything[latest] | 1 << latest)
    return edges


class Graph:
    def __init__(
        self, context: Context, launches: Sequence[Launch], pointers: Mapping[int, int]
    ) -> None:
        self._context, self._launches, self._pointers = context, list(launches), dict(pointers)
        self._nodes: dict[int, Any] = {}
        self._users: dict[int | None, set[int]] = {}
        with context:
            graph = check(cu.cuGraphCreate(0))
            context.own(self, cu.cuGraphDestroy, graph)
            for index, launch in enumerate(launches):
                if not launch.is_empty:
                    parameters, _storage = self._parameters(launch)
                    self._nodes[index] = check(cu.cuGraphAddKernelNode(graph, None, 0, parameters))
                    for buffer, _ in launch.arguments:
                        self._users.setdefault(buffer, set()).add(index)
            if edges := direct_edges(launches):
                sources, targets = ([self._nodes[edge[end]] for edge in edges] for end in (0, 1))
                kinds = [_edge(launches[then]) for _, then in edges]
                check(cu.cuGraphAddDependencies(graph, sources, targets, kinds, len(edges)))
            self.handle = check(cu.cuGraphInstantiate(graph, 0))
            context.own(self, cu.cuGraphExecDestroy, self.handle)

    def launch(self) -> None:
        check(cu.cuGraphLaunch(self.handle, self._context.stream))

    def rebind(self, pointers: Mapping[int, int]) -> None:
        """Launches that are already queued keep their old arguments."""
        moved = [buffer for buffer, new in pointers.items() if self._pointers[buffer] != new]
        self._pointers.update(pointers)
        with self._context:
            for index in {index for buffer in moved for index in self._users.get(buffer, ())}:
                parameters, _storage = self._parameters(self._launches[index])
                check(
                    cu.cuGraphExecKernelNodeSetParams(self.handle, self._nodes[index], parameters)
                )

    def set_arguments(self, index: int, launch: Launch) -> None:
        self._launches[index] = launch
        if index in self._nodes:
            parameters, _storage = self._parameters(launch)
            with self._context:
                check(
                    cu.cuGraphExecKernelNodeSetParams(self.handle, self._nodes[index], parameters)
                )

    def _parameters(self, launch: Launch) -> tuple[Any, object]:
        """The node's parameters, and the memory that they point into."""
        count, kernel = len(launch.arguments), launch.function.kernel
        storage = np.empty(2 * count + 1, U64)  # The arguments, then their addresses.
        start = address(storage)
        storage[:-1] = [
            number if buffer is None else self._pointers[buffer] + number
            for buffer, number in launch.arguments
        ] + list(range(start, start + 8 * count, 8))
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func = launch.function.handle
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = kernel.workgroup
        node.sharedMemBytes = max(kernel.shared_bytes, launch.reserved_bytes)
        node.kernelParams = start + 8 * count
        return node, storage


def _edge(launch: Launch) -> Any:
    edge = cu.CUgraphEdgeData()
    if launch.function.kernel.waits:
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    return edge
