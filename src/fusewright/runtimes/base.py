"""What every runtime provides: a device, its memory, and programs recorded for replay."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusewright.core.dtypes import DType, HostArray
from fusewright.core.errors import InputError
from fusewright.core.extent import Extent
from fusewright.core.program import Kernel, Program
from fusewright.core.target import Target

# An array, or a list of like arrays that stands for their stack.
Batch: TypeAlias = HostArray | list[HostArray]


class Memory(ABC):
    """A device allocation. Dropping it, in any thread, frees it; `free` does so at once."""

    nbytes: int

    @abstractmethod
    def write(self, array: HostArray) -> None:
        """Copy a contiguous array in, after all work submitted so far."""

    @abstractmethod
    def read(self, out: HostArray) -> None:
        """Wait for all work submitted so far, then fill a contiguous array."""

    @abstractmethod
    def free(self) -> None: ...

    def to_dlpack(self, shape: tuple[int, ...], dtype: DType, stream: int | None) -> Any:
        """A capsule, ready for use on the consumer's stream."""
        raise BufferError("this device's memory cannot be shared through DLPack")


class Executable(ABC):
    """A bound program, recorded once. Callers run it from one thread at a time.

    Inputs and outputs follow `Program.indices`, and callers have checked shapes and dtypes. A set
    error word raises `InputError` from the run that set it, and is cleared.
    """

    program: Program

    @abstractmethod
    def run(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        """Host to host. Inputs may have any strides; the caller owns the results."""

    def submit(self, inputs: Sequence[Batch]) -> Callable[[], list[HostArray]]:
        """Begin a `run`, and return a function that waits for its results, to be called once.

        The inputs may be changed on return. With two runs begun, copies overlap with computing.
        """
        results = self.run([np.stack(x) if isinstance(x, list) else x for x in inputs])
        return lambda: results

    @abstractmethod
    def enqueue(self, inputs: Sequence[Memory], outputs: Sequence[Memory]) -> None:
        """Run on device memory without copies. Waits only if the program has an error word."""

    @abstractmethod
    def set_scalars(self, dispatch: int, values: Sequence[int | float]) -> None:
        """Change a dispatch's scalar arguments for later runs, without compiling."""

    @abstractmethod
    def profile(self) -> list[float]:
        """Each dispatch's time in microseconds, on the inputs of the last `run`."""

    @abstractmethod
    def close(self) -> None: ...


class Device(ABC):
    """One opened device, safe to share between threads."""

    name: str  # As users write it: "cuda:0".
    description: str  # The hardware's own name.
    identity: str  # Hardware and driver versions, for cache keys.
    is_software: bool  # A GPU API that is emulated on the CPU.
    target: Target

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def load(self, program: Program, state: Mapping[str, Memory]) -> Executable:
        """Compile and record. `state` supplies the program's state buffers by name.

        Driver binaries are reused from memory and from the disk cache, and constants are shared
        between live executables by `Buffer.digest`.
        """

    @abstractmethod
    def synchronize(self) -> None: ...

    def anticipate(self, kernel: Kernel) -> None:  # noqa: B027
        """A hint that a program with this kernel is on its way, so compiling it may begin."""

    def with_threads(self, count: int) -> Device:
        """This device, held to so many host threads if it computes on them."""
        return self

    def from_dlpack(self, array: Any) -> tuple[Memory, tuple[int, ...], DType]:
        """Another library's array on this device, without a copy and after its pending writes."""
        raise InputError(f"{self.name} cannot share another library's device arrays")


def pack_scalars(kernel: Kernel, values: Sequence[Extent | float]) -> bytes:
    block = bytearray(kernel.scalar_bytes)
    for scalar, value in zip(kernel.scalars, values, strict=True):
        code = {"f": "<f", "i": "<i", "u": "<I"}[scalar.dtype.kind]
        struct.pack_into(code, block, scalar.offset, value)
    return bytes(block)
