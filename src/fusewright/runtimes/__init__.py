"""Runtimes allocate, compile, copy, record, replay and time. They know nothing of graphs.

Each API is a module, or a package, with `count() -> int` and `open_device(index) -> Device`; both
raise `DeviceError` with the way out when the API cannot be used. `index=None` is the best device.
"""

import os
import threading
from importlib import import_module

from fusewright.core.errors import DeviceError
from fusewright.runtimes.base import Device

APIS = ("cuda", "metal", "webgpu", "opencl", "gles", "cpu")

_opened: dict[str, Device] = {}
_lock = threading.RLock()
_started: set[str] = set()  # GPU APIs that this process has called.
_inherited: set[str] = set()  # Those that a parent had called before it forked.


def open_device(name: str) -> Device:
    """The process's one `Device` for a name such as "cuda" or "opencl:1"."""
    check_usable(name)
    with _lock:
        if name not in _opened:
            api, colon, index = name.partition(":")
            if api not in APIS or (colon and not index.isdecimal()):
                raise DeviceError(f"unknown device '{name}': choose from {', '.join(APIS)}, numpy")
            try:
                runtime = import_module(f"fusewright.runtimes.{api}")
            except ImportError as error:
                raise DeviceError(f"{api} is not installed: {error}") from error
            _started.update({api} - {"cpu"})
            device = runtime.open_device(int(index) if colon else None)
            _opened[name] = _opened.setdefault(device.name, device)
        return _opened[name]


def check_usable(name: str) -> None:
    """GPU drivers hang or crash in a forked child, so that use is refused."""
    if _inherited and name.partition(":")[0] in _inherited:
        raise DeviceError(
            f"{name} was opened before this process forked, and cannot be used in the child: "
            "start workers with multiprocessing's 'spawn' method, or load models after the fork"
        )


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.update(_started)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
