"""What all runtimes do alike: reuse binaries and constants, refuse forks, report kernel errors."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, NoReturn, TypeVar

from fusewright.core import cache
from fusewright.core.errors import DeviceError, InputError
from fusewright.core.program import Program

T = TypeVar("T")


class Shared(Generic[T]):
    """Objects by key, such as constants by digest, kept for as long as something holds them."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[object, T] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def find(self, key: object) -> T | None:
        return self._live.get(key)

    def get(self, key: object, make: Callable[[], T]) -> T:
        with self._lock:
            if (found := self._live.get(key)) is None:
                found = self._live[key] = make()
            return found


def compile_all(
    sources: Sequence[str], identity: str, compile_one: Callable[[str], bytes]
) -> list[bytes]:
    """Each source's binary, from the disk cache or else from `compile_one`, on every core.

    `identity` must name everything besides the source that the binary depends on.
    """
    binaries = {source: cache.read(cache.key(identity, source)) for source in sources}

    def build(source: str) -> None:
        binaries[source] = binary = compile_one(source)
        cache.write(cache.key(identity, source), binary)

    if absent := [source for source, binary in binaries.items() if binary is None]:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(min(len(absent), os.cpu_count() or 1))
        try:
            list(pool.map(build, sorted(absent, key=len, reverse=True)))
        finally:
            pool.shutdown(cancel_futures=True)
    return [binaries[source] or b"" for source in sources]


class ForkGuard:
    """A driver's state does not survive `fork`. Check before taking any lock, and free nothing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.forked = False
        self.forks = 0  # That this process has made.
        if hasattr(os, "register_at_fork"):  # Windows has no fork.
            os.register_at_fork(
                after_in_child=lambda: setattr(self, "forked", True),
                after_in_parent=lambda: setattr(self, "forks", self.forks + 1),
            )

    def check(self) -> None:
        if self.forked:
            raise DeviceError(
                f"{self.name} was opened before this process forked, and cannot be used in it: "
                "start workers with multiprocessing's 'spawn' method"
            )


def raise_error(program: Program, word: int) -> NoReturn:
    """Report an error word that is not zero."""
    raise InputError(program.errors[word - 1])
