"""The common part of APIs whose work is a list of launches sent to one queue.

Such an API supplies a few primitives. This module adds what they all need around them: one lock,
errors as `DeviceError`, frees from any thread, shared constants and pipelines, and replay.
"""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from fusewright.core.dtypes import I32, U8, HostArray
from fusewright.core.errors import DeviceError, InputError, UnsupportedError
from fusewright.core.extent import Extent
from fusewright.core.program import BUFFER_PADDING, Buffer, Dispatch, Kernel, Program, Texture
from fusewright.runtimes.base import Device, Executable, Memory, pack_scalars
from fusewright.runtimes.sharing import ForkGuard, raise_error

T = TypeVar("T")
Replay = Callable[[], None]

_KEPT_PIPELINES = 512
_KEPT_BINDINGS = 8
_serials = itertools.count()
_fork_guard = cache(ForkGuard)


@contextmanager
def starting(api: str, remedy: str) -> Iterator[None]:
    """Around the first contact with a driver, which can fail in any way that its loader likes."""
    _fork_guard(api).check()
    try:
        yield
    except Exception as error:
        raise DeviceError(f"{api} is not available ({error}): {remedy}") from error


def pick(api: str, count: int, index: int | None) -> int:
    """The index of one of an API's devices, which are listed best first."""
    if (index or 0) >= count:
        raise DeviceError(f"there is no {api}:{index}: the last is {api}:{count - 1}")
    return index or 0


def _padded(nbytes: Extent) -> int:
    return max(-(-int(nbytes) // BUFFER_PADDING), 1) * BUFFER_PADDING


class Allocation(Memory):
    """A buffer or a texture. `size` includes the padding."""

    def __init__(self, device: QueuedDevice, handle: Any, nbytes: int) -> None:
        self.device, self.nbytes, self.size = device, nbytes, _padded(nbytes)
        self.serial = next(_serials)
        self._handle = handle
        self._release = device.on_drop(self, partial(device.destroy, handle))

    @property
    def handle(self) -> Any:
        self.check_live()
        return self._handle

    def check_live(self) -> None:
        if not self._release.alive:
            raise DeviceError("device memory was used after it was freed")

    def write(self, array: HostArray) -> None:
        if (data := self._bytes(array)).size:
            self.device.call(lambda: self.device.upload(self.handle, data))

    def read(self, out: HostArray) -> None:
        if (data := self._bytes(out)).size:
            self.device.call(lambda: self.device.download(self.handle, data))

    def free(self) -> None:
        self._release()

    def _bytes(self, array: HostArray) -> HostArray:
        if array.nbytes > self.size or not array.flags.c_contiguous:
            raise InputError(f"expected a contiguous array of at most {self.nbytes} bytes")
        return array.reshape(-1).view(U8)


@dataclass(eq=False)
class Port:
    """Memory that a replay copies from or to the host, through the mapped bytes `view`."""

    memory: Allocation
    staging: Allocation  # The same as `memory` where kernels use mapped memory directly.
    view: HostArray


@dataclass(frozen=True)
class Step:
    """A dispatch with everything resolved. A range is (handle, offset, size)."""

    kernel: Kernel
    pipeline: Any
    grid: tuple[int, ...]
    ranges: tuple[tuple[Any, int, int], ...]
    scalars: bytes
    barrier: bool  # It depends on a step since the last barrier.


class QueuedDevice(Device):
    """Subclasses implement the primitives, which run only inside `call`."""

    api: str
    failures: tuple[type[Exception], ...]  # What the API's library raises.
    max_allocation: int
    direct_bytes = 0  # Kernels write an output up to this size straight into its staging memory.

    def __init__(self) -> None:
        self._fork_guard = _fork_guard(self.api)
        self._lock = threading.RLock()
        self._busy = False
        self._garbage: deque[Callable[[], object]] = deque()
        self._pipelines: dict[str, Any] = {}
        self._begun: dict[str, Callable[[], Any]] = {}
        self._constants = weakref.WeakValueDictionary[tuple[str, Texture | None], Allocation]()

    # Primitives.

    def enter(self) -> None:
        """Make the API usable on this thread."""

    def leave(self) -> None:
        """Undo `enter`."""

    @abstractmethod
    def create_buffer(self, size: int) -> Any: ...

    @abstractmethod
    def create_texture(self, texture: Texture, data: HostArray | None) -> Any: ...

    @abstractmethod
    def create_port(self, size: int, upload: bool) -> Port: ...

    @abstractmethod
    def destroy(self, handle: Any) -> None: ...

    @abstractmethod
    def upload(self, handle: Any, data: HostArray) -> None: ...

    @abstractmethod
    def download(self, handle: Any, out: HostArray) -> None: ...

    def begin(self, kernel: Kernel) -> Callable[[], Any]:
        """Start a build, and return what waits for it. A subclass has this or `compile`."""
        return lambda: self.compile([kernel])[0]

    def compile(self, kernels: Sequence[Kernel]) -> list[Any]:
        """Pipelines, which release their driver objects when dropped."""
        builds = [self._begun.pop(kernel.source, None) or self.begin(kernel) for kernel in kernels]
        return [finish() for finish in builds]

    @abstractmethod
    def prepare(self, step: Step) -> Any:
        """A launch: whatever makes issuing the step again cheap."""

    @abstractmethod
    def record(
        self, launches: Sequence[Any], uploads: Sequence[Port], downloads: Sequence[Port]
    ) -> Replay:
        """A function that submits all this at once, and then waits if there is any port."""

    @abstractmethod
    def wait(self) -> None: ...

    def measure(self, launches: Sequence[Any]) -> list[float]:
        """Microseconds for each launch, by the host's clock unless the device has its own."""
        times = []
        for launch in launches:
            replay = self.record([launch], (), ())
            start = time.perf_counter()
            replay()
            self.wait()
            times.append((time.perf_counter() - start) * 1e6)
        return times

    # What is built on them.

    def call(self, work: Callable[..., T], *args: Any) -> T:
        """A function, not a context manager, so that Ctrl-C cannot leave the lock held."""
        self._fork_guard.check()
        with self._lock:
            if self._busy:
                return work(*args)
            try:
                self._busy = True
                self.enter()
                try:
                    return work(*args)
                finally:
                    while self._garbage:
                        self._garbage.popleft()()
            except self.failures as error:
                raise DeviceError(f"{self.name} failed: {self.explain(error)}") from error
            finally:
                self._busy = False
                self.leave()

    def explain(self, error: Exception) -> str:
        return str(error)

    def on_drop(self, owner: object, release: Callable[[], object]) -> weakref.finalize[Any, Any]:
        finalizer = weakref.finalize(owner, self._discard, release)
        finalizer.atexit = False  # Drivers tear themselves down, in an order of their own.
        return finalizer

    def _discard(self, release: Callable[[], object]) -> None:
        """The collector calls this anywhere, so it never blocks: a call in progress will do it."""
        self._garbage.append(release)
        if self._lock.acquire(blocking=False):
            try:
                with suppress(DeviceError):
                    self.call(bool)
            finally:
                self._lock.release()

    def allocate(self, nbytes: int) -> Allocation:
        self.check_size(nbytes)
        return self.call(lambda: Allocation(self, self.create_buffer(_padded(nbytes)), nbytes))

    def check_size(self, nbytes: int) -> None:
        if _padded(nbytes) > self.max_allocation:
            raise DeviceError(
                f"{self.name} is out of memory: {nbytes:,} bytes are needed in one piece, "
                f"and it allows {self.max_allocation:,}"
            )

    def filled(self, data: HostArray) -> Allocation:
        memory = self.allocate(data.nbytes)
        memory.write(data)
        return memory

    def load(self, program: Program, state: Mapping[str, Memory]) -> Executable:
        return self.call(QueuedExecutable, self, program, state)

    def synchronize(self) -> None:
        self.call(self.wait)

    def anticipate(self, kernel: Kernel) -> None:
        def start() -> None:
            if kernel.source not in self._pipelines and kernel.source not in self._begun:
                self._begun[kernel.source] = self.begin(kernel)
            if len(self._begun) > _KEPT_PIPELINES:
                del self._begun[next(iter(self._begun))]

        self.call(start)

    def pipelines(self, kernels: Sequence[Kernel]) -> dict[str, Any]:
        kept = self._pipelines
        new = [kernel for kernel in kernels if kernel.source not in kept]
        kept.update(zip((kernel.source for kernel in new), self.compile(new), strict=True))
        found = {kernel.source: kept.pop(kernel.source) for kernel in kernels}
        kept.update(found)
        for source in list(kept)[:-_KEPT_PIPELINES]:
            del kept[source]
        return found

    def backing(self, buffer: Buffer) -> Allocation:
        """Memory for a scratch buffer, or the one copy of a constant."""
        key = None if buffer.data is None else (buffer.digest, buffer.texture)
        if key and (shared := self._constants.get(key)):
            return shared
        nbytes = int(buffer.nbytes)
        if buffer.texture:
            memory = Allocation(self, self.create_texture(buffer.texture, buffer.data), nbytes)
        else:
            memory = self.allocate(nbytes)
            if buffer.data is not None:
                memory.write(buffer.data)
        if key:
            self._constants[key] = memory
        return memory


def _levels(dispatches: Sequence[Dispatch]) -> dict[int, bool]:
    """The dispatches in the order that needs the fewest barriers, and whether each needs one."""
    depth: list[int] = []
    for dispatch in dispatches:
        depth.append(1 + max((depth[earlier] for earlier in dispatch.after), default=0))
    order = sorted((i for i, d in enumerate(dispatches) if all(d.grid)), key=depth.__getitem__)
    return {i: depth[i] > depth[last] for last, i in zip(order[:1] + order, order, strict=False)}


class QueuedExecutable(Executable):
    def __init__(self, device: QueuedDevice, program: Program, state: Mapping[str, Memory]) -> None:
        self.program, self._device = program, device
        self._inputs, self._outputs = program.indices("input"), program.indices("output")
        self._words, self._states = program.indices("error"), program.indices("state")
        self._read = {
            binding.buffer
            for dispatch in program.dispatches
            for binding, parameter in zip(
                dispatch.bindings, dispatch.kernel.parameters, strict=True
            )
            if parameter.reads
        }
        self._barriers = _levels(program.dispatches)
        self._scalars = [pack_scalars(d.kernel, d.scalars) for d in program.dispatches]
        self._memory: dict[int, Allocation] = {}
        self._ports: dict[int, Port] = {}
        self._errors: list[Port] = []
        self._launches: dict[int, Any] = {}  # Of dispatches that touch no input or output.
        self._replays: dict[tuple[int, ...] | None, Replay] = {}
        self._closed = self._interrupted = False
        for dispatch in program.dispatches:
            self._check_limits(dispatch)
        try:
            self._pipelines = device.pipelines(program.kernels)
            for index, buffer in enumerate(program.buffers):
                if buffer.role == "state":
                    self._memory[index] = self._own(state[buffer.name])
                elif buffer.role in ("constant", "scratch"):
                    self._memory[index] = device.backing(buffer)
        except BaseException:
            self._memory.clear()  # The traceback would keep it all alive.
            raise

    def run(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        return self._device.call(self._run, inputs)

    def enqueue(self, inputs: Sequence[Memory], outputs: Sequence[Memory]) -> None:
        self._device.call(self._enqueue, [self._own(memory) for memory in (*inputs, *outputs)])

    def set_scalars(self, dispatch: int, values: Sequence[int | float]) -> None:
        self._scalars[dispatch] = pack_scalars(self.program.dispatches[dispatch].kernel, values)
        self._launches.pop(dispatch, None)
        self._replays.clear()

    def profile(self) -> list[float]:
        return self._device.call(self._profile)

    def close(self) -> None:
        self._closed = True
        self._errors = []
        for held in (self._replays, self._launches, self._ports, self._memory, self._pipelines):
            held.clear()

    def _run(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        self._settle()
        if (replay := self._replays.get(None)) is None:
            uploads, downloads = self._open(self._inputs), self._open(self._outputs)
            replay = self._record(None, [p.memory for p in uploads + downloads], uploads, downloads)
        for index, array in zip(self._inputs, inputs, strict=True):
            self._array(index)[...] = array
        self._replay(replay)
        return [self._array(index).copy() for index in self._outputs]

    def _enqueue(self, memories: list[Allocation]) -> None:
        self._settle()
        for memory in memories:
            memory.check_live()
        key = tuple(memory.serial for memory in memories)
        self._replay(self._replays.get(key) or self._record(key, memories, [], []))

    def _profile(self) -> list[float]:
        self._settle()
        edge = {index: self._open([index])[0].memory for index in self._inputs}
        for index in self._outputs + self._words:
            edge[index] = self._device.allocate(int(self.program.buffers[index].nbytes))
        launches = self._prepare(edge)
        rounds = [self._device.measure(launches) for _ in range(5)]
        times = dict(zip(self._barriers, np.median(rounds, axis=0).tolist(), strict=True))
        return [times.get(index, 0.0) for index in range(len(self.program.dispatches))]

    def _replay(self, replay: Replay) -> None:
        self._interrupted = True
        replay()
        for port in self._errors:
            if code := int(port.view[:4].view(I32)[0]):
                raise_error(self.program, code)
        self._interrupted = False

    def _settle(self) -> None:
        """After an error or Ctrl-C, work may be in flight and the error word set: start afresh."""
        if self._closed:
            raise DeviceError("the program was used after it was closed")
        for index in self._states:
            self._memory[index].check_live()
        if self._interrupted:
            self._device.wait()
            self._replays.clear()
            self._launches.clear()
            self._ports.clear()
            self._interrupted = False

    def _array(self, index: int) -> HostArray:
        buffer: Any = self.program.buffers[index]
        return np.ndarray(buffer.shape, buffer.dtype, self._ports[index].view)

    def _open(self, indices: Sequence[int]) -> list[Port]:
        for index in indices:
            if index not in self._ports:
                buffer = self.program.buffers[index]
                self._device.check_size(size := _padded(buffer.nbytes))
                self._ports[index] = port = self._device.create_port(size, buffer.role == "input")
                is_direct = buffer.role != "input" and size <= self._device.direct_bytes
                if is_direct and index not in self._read:
                    port.memory = port.staging
                if buffer.role == "error":
                    port.memory.write(np.zeros(size, U8))
        return [self._ports[index] for index in indices]

    def _record(
        self,
        key: tuple[int, ...] | None,
        edge: Sequence[Allocation],
        uploads: list[Port],
        downloads: list[Port],
    ) -> Replay:
        self._errors = self._open(self._words)
        memories = [*edge, *(port.memory for port in self._errors)]
        indices = self._inputs + self._outputs + self._words
        launches = self._prepare(dict(zip(indices, memories, strict=True)))
        if len(self._replays) >= _KEPT_BINDINGS:
            del self._replays[next(old for old in self._replays if old is not None)]
        self._replays[key] = self._device.record(launches, uploads, downloads + self._errors)
        return self._replays[key]

    def _prepare(self, outer: dict[int, Allocation]) -> list[Any]:
        """The launches, given the inputs, the outputs and the error word."""
        memory = self._memory | outer
        launches = []
        for index, barrier in self._barriers.items():
            if (launch := self._launches.get(index)) is None:
                dispatch = self.program.dispatches[index]
                ranges = tuple(
                    _range(memory[b.buffer], int(b.offset), b.nbytes) for b in dispatch.bindings
                )
                kernel, grid = dispatch.kernel, tuple(map(int, dispatch.grid))
                pipeline, scalars = self._pipelines[kernel.source], self._scalars[index]
                launch = self._device.prepare(
                    Step(kernel, pipeline, grid, ranges, scalars, barrier)
                )
                if not any(binding.buffer in outer for binding in dispatch.bindings):
                    self._launches[index] = launch
            launches.append(launch)
        return launches

    def _own(self, memory: Memory) -> Allocation:
        if not isinstance(memory, Allocation) or memory.device is not self._device:
            raise InputError(f"an array on another device cannot be used on {self._device.name}")
        return memory

    def _check_limits(self, dispatch: Dispatch) -> None:
        kernel, target = dispatch.kernel, self._device.target
        buffers = [
            int(binding.nbytes)
            for binding, parameter in zip(dispatch.bindings, kernel.parameters, strict=True)
            if not parameter.texture
        ]
        for what, needed, allowed in (
            ("workgroups along one axis", max(map(int, dispatch.grid)), target.max_grid),
            ("threads in a workgroup", int(np.prod(kernel.workgroup)), target.max_threads),
            ("bytes of shared memory", kernel.shared_bytes, target.max_shared_bytes),
            ("buffers", len(buffers), target.max_buffers),
            ("bytes in one buffer", max(buffers, default=0), target.max_binding_bytes),
        ):
            if needed > allowed:
                raise UnsupportedError(
                    f"kernel '{kernel.name}' needs {needed:,} {what}, "
                    f"and {self._device.name} allows {allowed:,}"
                )


def _range(memory: Allocation, offset: int, nbytes: Extent) -> tuple[Any, int, int]:
    """No API binds an empty range, so an empty tensor gets the buffer's first bytes."""
    offset = offset if nbytes else 0
    if offset + int(nbytes) > _padded(memory.size):
        raise InputError(f"a kernel needs {nbytes} bytes of an array that has {memory.nbytes}")
    return memory.handle, offset, min(_padded(nbytes), memory.size - offset)
