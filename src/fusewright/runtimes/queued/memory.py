"""Device memory, and its way to and from the host."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from fusewright.core.dtypes import U8, HostArray
from fusewright.core.errors import DeviceError, InputError
from fusewright.core.extent import Extent
from fusewright.core.program import BUFFER_PADDING
from fusewright.runtimes.base import Memory

if TYPE_CHECKING:
    from fusewright.runtimes.queued.device import QueuedDevice

_serials = itertools.count()


def padded(nbytes: Extent) -> int:
    return max(-(-int(nbytes) // BUFFER_PADDING), 1) * BUFFER_PADDING


class Allocation(Memory):
    """A buffer or a texture. `size` includes the padding."""

    def __init__(self, device: QueuedDevice, handle: Any, nbytes: int) -> None:
        self.device, self.nbytes, self.size = device, nbytes, padded(nbytes)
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
