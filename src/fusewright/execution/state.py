"""What models that work together share: a device, the variables on it, and a lock."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from fusewright.arrays import Array, to_device
from fusewright.core.dtypes import HostArray
from fusewright.core.errors import InputError, ModelError
from fusewright.discovery import choose_device, requested_device
from fusewright.runtimes import check_usable
from fusewright.runtimes.base import Device, Memory


class State:
    """With "auto", the device is chosen when first needed, so that the work's size can count."""

    def __init__(self, device: str | Device, threads: int | None = None) -> None:
        self.lock = threading.RLock()
        self.initial: dict[str, HostArray] = {}
        self.chosen: Device | None = None
        self.users: WeakSet[Any] = WeakSet()  # Open models.
        self._threads = threads
        self._arrays: dict[str, Array] = {}
        if isinstance(device, Device) or requested_device(device) != "auto":
            self.settle(choose_device(device))
        _states.add(self)

    def settle(self, device: Device) -> Device:
        self.chosen = device.with_threads(self._threads) if self._threads else device
        return self.chosen

    @property
    def device(self) -> Device:
        device = self.chosen or self.settle(choose_device("auto"))
        check_usable(device.name)
        return device

    def declare(self, variables: Mapping[str, HostArray]) -> None:
        with self.lock:
            for name, initial in variables.items():
                known = self.initial.setdefault(name, initial)
                if (known.shape, known.dtype) != (initial.shape, initial.dtype):
                    raise ModelError(f"the variable '{name}' has two different shapes or dtypes")

    def memory(self, name: str) -> Memory:
        return self._array(name).memory

    def read(self, name: str) -> HostArray:
        with self.lock:
            return self._array(name).numpy()

    def write(self, name: str, array: HostArray) -> None:
        with self.lock:
            self._array(name).write(array)

    def snapshot(self) -> dict[str, HostArray]:
        """The variables that have been used."""
        with self.lock:
            return {name: self.read(name) for name in self._arrays}

    def reset(self, values: Mapping[str, HostArray] | None = None) -> None:
        """Return each variable to its value in a snapshot, or else to its initial one."""
        with self.lock:
            for name in {*self._arrays, *(values or ())}:
                self.write(name, (values or {}).get(name, self.initial[name]))

    def release(self, user: Any) -> None:
        """The last model to close frees the variables."""
        self.users.discard(user)
        while self._arrays and not self.users:
            self._arrays.popitem()[1].memory.free()

    def _array(self, name: str) -> Array:
        if name not in self.initial:
            raise InputError(f"the model has no variable named '{name}'")
        device = self.device
        if name not in self._arrays:
            self._arrays[name] = to_device(self.initial[name], device)
        return self._arrays[name]


_states: WeakSet[State] = WeakSet()


def _after_fork() -> None:
    """The thread that held a lock does not exist in the child."""
    for state in _states:
        state.lock = threading.RLock()
        for model in state.users:
            model.forget_shortcuts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
