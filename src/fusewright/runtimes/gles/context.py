"""Headless OpenGL ES contexts on EGL devices, and their use from several threads.

A context belongs to one thread at a time, and making it current is slow. So the main thread keeps
one for itself, and all other threads take turns with a second that shares its objects.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from OpenGL import EGL
from OpenGL.EGL.EXT.device_enumeration import eglQueryDevicesEXT
from OpenGL.EGL.EXT.device_query import eglQueryDeviceStringEXT
from OpenGL.EGL.EXT.platform_base import eglGetPlatformDisplayEXT
from OpenGL.error import Error as LibraryError
from OpenGL.platform import PLATFORM

_PLATFORM_DEVICE = 0x313F
_RESET_NOTIFICATION, _LOSE_CONTEXT_ON_RESET = 0x3138, 0x31BF


@cache
def entry(name: str, result: Any = None, blocks: bool = False) -> Callable[..., Any]:
    """A bare entry point, for replay: PyOpenGL's wrappers cost several times the call itself.

    Python ints pass as C ints. Only a call that `blocks` lets other Python threads run.
    """
    locate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("eglGetProcAddress", PLATFORM.EGL))
    prototype = (ctypes.CFUNCTYPE if blocks else ctypes.PYFUNCTYPE)(result)
    function = prototype(locate(name.encode()))
    function.argtypes = None  # type: ignore[assignment]
    return function


def displays() -> list[Any]:
    """The displays that offer an ES 3.1 context, hardware first."""
    found, problem = [], "EGL lists no device"
    for display in _candidates():
        try:
            EGL.eglInitialize(display, None, None)
            found.append(Contexts(display))
        except LibraryError as error:
            problem = f"no EGL device offers OpenGL ES 3.1: {getattr(error, 'err', error)}"
    if not found:
        raise LookupError(problem)
    return found


def _candidates() -> list[Any]:
    devices, count = (EGL.EGLDeviceEXT * 64)(), EGL.EGLint()
    with suppress(LibraryError):  # Mobile drivers have only the default display.
        eglQueryDevicesEXT(len(devices), devices, count)
    ranked = sorted(
        devices[: count.value],
        key=lambda d: b"software" in (eglQueryDeviceStringEXT(d, EGL.EGL_EXTENSIONS) or b""),
    )
    listed = [eglGetPlatformDisplayEXT(_PLATFORM_DEVICE, device, None) for device in ranked]
    return listed or [EGL.eglGetDisplay(EGL.EGL_DEFAULT_DISPLAY)]


def _attributes(*numbers: int) -> Any:
    return (EGL.EGLint * (len(numbers) + 1))(*numbers, EGL.EGL_NONE)


class Contexts:
    """The two contexts of one display. The caller holds the device's lock."""

    def __init__(self, display: Any) -> None:
        self._display = display
        self._resident = self._create(EGL.EGL_NO_CONTEXT)
        self._address = ctypes.cast(self._resident, ctypes.c_void_p).value
        self._roaming = None
        self._displaced: tuple[Any, ...] | None = None
        self._current = entry("eglGetCurrentContext", ctypes.c_void_p)

    def enter(self) -> bool:
        """Make a context current. True if it is the main thread's."""
        current = self._current()
        if current == self._address:
            return True
        is_main = threading.current_thread() is threading.main_thread()
        if current:  # The application's own, or another device's.
            surfaces = map(EGL.eglGetCurrentSurface, (EGL.EGL_DRAW, EGL.EGL_READ))
            self._displaced = (EGL.eglGetCurrentDisplay(), *surfaces, EGL.eglGetCurrentContext())
        elif not is_main:
            self._displaced = self._binding(EGL.EGL_NO_CONTEXT)
        if not is_main and self._roaming is None:
            self._roaming = self._create(self._resident)
        EGL.eglMakeCurrent(*self._binding(self._resident if is_main else self._roaming))
        return is_main

    def leave(self) -> None:
        if displaced := self._displaced:
            self._displaced = None
            EGL.eglMakeCurrent(*displaced)

    def _binding(self, context: Any) -> tuple[Any, ...]:
        return self._display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, context

    def _create(self, shared: Any) -> Any:
        config, count = EGL.EGLConfig(), EGL.EGLint()
        wanted = _attributes(
            EGL.EGL_RENDERABLE_TYPE, EGL.EGL_OPENGL_ES3_BIT, EGL.EGL_SURFACE_TYPE, 0
        )
        EGL.eglChooseConfig(self._display, wanted, ctypes.pointer(config), 1, count)
        settings = [EGL.EGL_CONTEXT_MAJOR_VERSION, 3, EGL.EGL_CONTEXT_MINOR_VERSION, 1]
        extensions = EGL.eglQueryString(self._display, EGL.EGL_EXTENSIONS).split()
        if b"EGL_EXT_create_context_robustness" in extensions:
            # Without this, a reset of the GPU goes unreported and results are garbage.
            settings += [_RESET_NOTIFICATION, _LOSE_CONTEXT_ON_RESET]
        previous = EGL.eglQueryAPI()
        EGL.eglBindAPI(EGL.EGL_OPENGL_ES_API)
        try:
            return EGL.eglCreateContext(self._display, config, shared, _attributes(*settings))
        finally:
            if previous != EGL.EGL_NONE:
                EGL.eglBindAPI(previous)
