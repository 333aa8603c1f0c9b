"""Runtimes allocate, compile, copy, record, replay and time. They know nothing of graphs.

Each API is a module, or a package, with `count() -> int` and `open_device(index) -> Device`; both
raise `DeviceError` with the way out when the API cannot be used. `index=None` is the best device.
"""

import threading
from importlib import import_module

from fusewright.core.errors import DeviceError
from fusewright.runtimes.base import Device

APIS = ("cuda", "metal", "webgpu", "opencl", "gles", "cpu")

_opened: dict[str, Device] = {}
_lock = threading.RLock()


def open_device(name: str) -> Device:
    """The process's one `Device` for a name such as "cuda" or "opencl:1"."""
    with _lock:
        if name not in _opened:
            api, colon, index = name.partition(":")
            if api not in APIS or (colon and not index.isdecimal()):
                raise DeviceError(f"unknown device '{name}': choose from {', '.join(APIS)}, numpy")
            runtime = import_module(f"fusewright.runtimes.{api}")
            device = runtime.open_device(int(index) if colon else None)
            _opened[name] = _opened.setdefault(device.name, device)
        return _opened[name]
