"""Device memory from a pool, and pinned host memory that the card can address."""

from __future__ import annotations

import copy
import mmap
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from fusewright.core.dtypes import U8, DType, HostArray
from fusewright.core.errors import DeviceError
from fusewright.runtimes.base import Memory
from fusewright.runtimes.cuda.driver import Context, Event, check

_IDLE_BYTES = 256 << 20
_IDLE_SIZES = 64
_GRANULE = 512


class Pool:
    """Dropped blocks wait here by size. All work is on one stream, so they can be reused at once.

    The garbage collector may return a block at any moment, so the lock is reentrant.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.held: deque[tuple[Event, object]] = deque()
        self._idle: dict[int, list[int]] = {}
        self._idle_bytes = 0
        self._lock = threading.RLock()

    def take(self, capacity: int) -> int:
        self.context.guard.check()
        with self._lock:
            if pointers := self._idle.get(capacity):
                self._idle_bytes -= capacity
                return pointers.pop()
        with self.context:
            if (result := cu.cuMemAlloc(capacity))[0]:
                self.drain()
                result = cu.cuMemAlloc(capacity)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise DeviceError(
                f"cuda:{self.context.index} is out of memory: {capacity:,} bytes were asked for"
            )
        return int(check(result))

    def give(self, pointer: int, capacity: int) -> None:
        if capacity > _IDLE_BYTES or self.context.guard.forked:
            self.context.release(cu.cuMemFree, pointer)
            return
        if self._idle_bytes + capacity > _IDLE_BYTES or len(self._idle) > _IDLE_SIZES:
            self.drain()
        fresh: list[int] = []
        with self._lock:
            self._idle.setdefault(capacity, fresh).append(pointer)
            self._idle_bytes += capacity

    def hold(self, owner: object) -> None:
        """Keep another library's array until the work submitted so far is done."""
        with suppress(DeviceError):  # A lost or forked device does no more work.
            event = Event(self.context)
            event.record(self.context.stream)
            self.held.append((event, owner))
            self.release_held()

    def release_held(self) -> None:
        with suppress(IndexError):
            while self.held:
                oldest = self.held.popleft()
                if cu.cuEventQuery(oldest[0].handle)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                    self.held.appendleft(oldest)
                    return

    def drain(self) -> None:
        """Give idle memory back to the driver."""
        if self.context.guard.forked:
            return
        with self._lock:
            idle, self._idle, self._idle_bytes = self._idle, {}, 0
        pointers = [pointer for same_size in idle.values() for pointer in same_size]
        self.context.release(lambda blocks: list(map(cu.cuMemFree, blocks)), pointers)
        self.release_held()


class CudaMemory(Memory):
    pointer = 0
    _capacity = 0  # 0 unless it goes back to the pool.
    _keeper: CudaMemory | None = None
    is_foreign = False  # It belongs to another library.
    on_other_streams = False  # Another library's stream may still be using it.

    def __init__(self, pool: Pool, nbytes: int) -> None:
        self.pool, self.nbytes = pool, nbytes
        capacity = (nbytes // _GRANULE + 1) * _GRANULE
        self.pointer = pool.take(capacity)
        self._capacity = capacity

    def write(self, array: HostArray) -> None:
        if self._moves(array):
            stream = self.pool.context.stream
            check(cu.cuMemcpyHtoDAsync(self.pointer, address(array), array.nbytes, stream))
            self.pool.context.synchronize()  # The array may be pinned, and then is read later.

    def read(self, out: HostArray) -> None:
        if self._moves(out):
            stream = self.pool.context.stream
            check(cu.cuMemcpyDtoHAsync(address(out), self.pointer, out.nbytes, stream))
        self.pool.context.synchronize()

    def copy_from(self, pointer: int, nbytes: int) -> None:
        check(cu.cuMemcpyDtoDAsync(self.pointer, pointer, nbytes, self.pool.context.stream))

    def to_dlpack(self, shape: tuple[int, ...], dtype: DType, stream: int | None) -> Any:
        from fusewright.runtimes.cuda.dlpack import export

        return export(self, shape, dtype, stream)

    def keeper(self) -> CudaMemory:
        """An owner of the memory that outlives `free`, for another library to hold."""
        if self._keeper is None:
            self._keeper = copy.copy(self)
            self._capacity = 0
        return self._keeper

    def _moves(self, array: HostArray) -> bool:
        self.pool.context.guard.check()
        if not self.pointer:
            raise DeviceError("device memory is used after it was freed")
        if array.nbytes > self.nbytes:
            raise DeviceError(f"{array.nbytes} bytes do not fit device memory of {self.nbytes}")
        return array.nbytes > 0

    def free(self) -> None:
        pointer, self.pointer, self._keeper = self.pointer, 0, None
        if pointer and self._capacity:
            self.pool.context.release(cu.cuMemFree, pointer)

    def __del__(self) -> None:
        if self.pointer and self._capacity:
            if self.on_other_streams:
                self.pool.context.release(lambda _: cu.cuCtxSynchronize(), None)
            self.pool.give(self.pointer, self._capacity)


class Pinned:
    """Host memory that the card can address. It is unmapped once this and its views are dropped."""

    def __init__(self, context: Context, nbytes: int) -> None:
        with context:
            self.address = int(check(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            context.own(self, cu.cuMemFreeHost, self.address)
            self.pointer = int(check(cu.cuMemHostGetDevicePointer(self.address, 0)))

    def view(self, offset: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
        return np.asarray(Exposed(self, self.address + offset, shape, dtype))


class Registered:
    """Ordinary memory, pinned in place, so that arrays over it outlive a fork or a lost card."""

    def __init__(self, context: Context, nbytes: int) -> None:
        pages = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        backing = np.empty(pages + mmap.PAGESIZE, U8)
        self.address = start = address(backing) + -address(backing) % mmap.PAGESIZE
        self.forks = context.guard.forks
        with context:
            check(cu.cuMemHostRegister(start, pages, 0))
        context.own(self, lambda _: cu.cuMemHostUnregister(start), backing)
        self._backing = backing


class Exposed:
    """An address as NumPy's array interface. Arrays made from this keep `owner` alive."""

    def __init__(self, owner: object, pointer: int, shape: tuple[int, ...], dtype: DType) -> None:
        self.owner = owner
        self.__array_interface__: dict[str, Any] = {
            "data": (pointer, False), "shape": shape, "typestr": dtype.str, "version": 3,
        }  # fmt: skip


def address(array: HostArray) -> int:
    pointer: int = array.__array_interface__["data"][0]
    return pointer
