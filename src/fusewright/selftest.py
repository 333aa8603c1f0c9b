"""A short test that a device computes correctly. Some drivers return garbage and report nothing."""

from __future__ import annotations

import numpy as np

from fusewright.core import cache
from fusewright.core.dtypes import F16, F32, HostArray
from fusewright.core.errors import DeviceError
from fusewright.core.program import Binding, Buffer, Dispatch, Program
from fusewright.core.target import Target
from fusewright.runtimes.base import Device

_THREADS, _GROUPS = 64, 3
_SHAPE = (_GROUPS, _THREADS, 4)
_passed: set[str] = set()


def require_working(device: Device) -> None:
    """Raise `DeviceError` unless the device passes. Only a pass is remembered, also on disk."""
    if device.identity in _passed or device.target.is_serial:
        return
    key = cache.key("self-test", device.identity, repr(device.target))
    if cache.read(key) is None:
        x = np.random.default_rng(0).integers(-99, 99, _SHAPE).astype(F32)
        executable = device.load(_program(device.target), {})
        try:
            [result] = executable.run([x])
        finally:
            executable.close()
        if not np.array_equal(result, _expected(x, device.target)):
            raise DeviceError(
                f"{device.name} ({device.description}) gives wrong results in its self-test: "
                "update its driver, or choose another device"
            )
        cache.write(key, b"passed")
    _passed.add(device.identity)


def _expected(x: HostArray, target: Target) -> HostArray:
    threads = np.arange(_THREADS)
    total: HostArray = sum(x[:, (threads + step) % _THREADS] * step for step in range(5))  # type: ignore[assignment]
    if target.subgroup_size:
        total = total + total[:, threads ^ min(target.subgroup_size, _THREADS) - 1]
    return total


def _program(target: Target) -> Program:
    """Half storage, shared memory, a barrier, a loop, and shuffles in the order of the threads."""
    from fusewright.dialects import print_kernel
    from fusewright.lang.values import iota
    from fusewright.lang.writer import Writer

    k = Writer("self_test", target, _THREADS)
    size, thread = _GROUPS * _THREADS * 4, k.thread_id()
    index = (k.workgroups(_GROUPS) * _THREADS + thread) * 4 + iota(4)
    x, y = k.buffer("x", F32, size, "input"), k.buffer("y", F32, size, "output")
    tile = k.shared("tile", F16, _THREADS * 4)
    tile[thread * 4 + iota(4)] = own = x[index]
    k.barrier()
    total = k.variable(own * 0)
    with k.loop(5) as step:
        total.value += tile[(thread + step) % _THREADS * 4 + iota(4)] * step
    if target.subgroup_size:
        total.value += k.shuffle(total.value, min(target.subgroup_size, _THREADS) - 1)
    y[index] = total.value
    function = k.finish()
    bindings = tuple(Binding(buffer, 0, size * 4) for buffer in (0, 1))
    return Program(
        (Buffer("x", "input", size * 4, _SHAPE, F32), Buffer("y", "output", size * 4, _SHAPE, F32)),
        (Dispatch(print_kernel(function, target).kernel, function.grid, bindings),),
    )
