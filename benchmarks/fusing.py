"""`fw.fuse`: ten elementwise operators against a plain copy, and the host's time for a call."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import fusewright as fw
from benchmarks.harness import Contender

ELEMENTS = 64 << 20  # 256 MB of float32.


def _chain(x: Any, library: Any) -> Any:
    y = library.maximum(x * 1.5 + 0.25, -1.0)
    return library.tanh(library.sqrt(library.abs(y) + 1.0) * y - 0.5) * x


def _checked(device: str, count: int) -> tuple[Callable[..., Any], fw.Array, fw.Array]:
    fused = fw.fuse(lambda x: _chain(x, fw.ops), device)
    host = np.linspace(-3, 3, count, dtype=np.float32)
    x = fw.to_device(host, device)
    out = fused(x)
    np.testing.assert_allclose(out.numpy()[::97], _chain(host[::97], np), 1e-4, 1e-5)
    return fused, x, out


def _each(call: Callable[[], Any], wait: Callable[[], Any], count: int, waits: bool) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    if waits:
        wait()
    return (time.perf_counter() - start) / count


def chain(device: str) -> Contender:
    fused, x, out = _checked(device, ELEMENTS)
    wait = x.runtime.synchronize
    return Contender({"resident": lambda: _each(lambda: fused(x, out=out), wait, 10, True)})


def driver_copy() -> Contender:
    from cuda.bindings import driver

    def succeeded(status: Any, *results: Any) -> Any:
        assert status == driver.CUresult.CUDA_SUCCESS, status
        return results[0] if results else None

    succeeded(*driver.cuInit(0))
    succeeded(*driver.cuCtxSetCurrent(succeeded(*driver.cuDevicePrimaryCtxRetain(0))))
    to, source = (succeeded(*driver.cuMemAlloc(4 * ELEMENTS)) for _ in range(2))

    def copy() -> None:
        succeeded(*driver.cuMemcpyDtoDAsync(to, source, 4 * ELEMENTS, 0))

    return Contender({"resident": lambda: _each(copy, driver.cuCtxSynchronize, 10, True)})


def small_call(device: str, supplies_output: bool) -> Contender:
    """The time until a call on 1,024 resident elements returns, without waiting for the device."""
    fused, x, out = _checked(device, 1024)
    given, wait = out if supplies_output else None, x.runtime.synchronize
    return Contender({"host": lambda: _each(lambda: fused(x, out=given), wait, 100, False)})
