"""Metal, through `pyobjc-framework-Metal`. It has run only against a stand-in, never on a Mac."""

from fusewright.runtimes.base import Device
from fusewright.runtimes.queued import pick, starting

_REMEDY = "it needs macOS 11 or later and 'fusewright[metal]'"


def count() -> int:
    with starting("metal", _REMEDY):
        from fusewright.runtimes.metal.device import discover

        return len(discover())


def open_device(index: int | None = None, argument_buffer: bool = False) -> Device:
    """With `argument_buffer`, each kernel takes one argument buffer in place of direct bindings."""
    index = pick("metal", count(), index)
    with starting("metal", _REMEDY):
        from fusewright.runtimes.metal.device import MetalDevice

        return MetalDevice(index, argument_buffer)
