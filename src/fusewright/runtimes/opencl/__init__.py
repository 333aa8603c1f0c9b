"""OpenCL 1.2 and later, through `pyopencl`."""

from fusewright.runtimes.base import Device
from fusewright.runtimes.queued import pick, starting

_REMEDY = "install 'fusewright[opencl]' and the GPU's OpenCL driver (for a CPU: pocl-opencl-icd)"


def count() -> int:
    with starting("opencl", _REMEDY):
        from fusewright.runtimes.opencl.device import discover

        return len(discover())


def open_device(index: int | None) -> Device:
    index = pick("opencl", count(), index)
    with starting("opencl", _REMEDY):
        from fusewright.runtimes.opencl.device import OpenClDevice

        return OpenClDevice(index)
