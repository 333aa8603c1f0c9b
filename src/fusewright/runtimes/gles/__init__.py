"""OpenGL ES 3.1, without a window."""

from fusewright.runtimes.base import Device
from fusewright.runtimes.queued import pick, starting

_REMEDY = "install 'fusewright[gles]' and an EGL driver (Debian: libegl1 libgles2 libegl-mesa0)"


def count() -> int:
    with starting("gles", _REMEDY):
        from fusewright.runtimes.gles.device import discover

        return len(discover())


def open_device(index: int | None) -> Device:
    index = pick("gles", count(), index)
    with starting("gles", _REMEDY):
        from fusewright.runtimes.gles.device import GlesDevice

        return GlesDevice(index)
