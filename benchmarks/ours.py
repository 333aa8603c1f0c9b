"""Fusewright, through its public calls."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np

import fusewright as fw
from benchmarks.harness import Contender
from benchmarks.peers import alternating, through_interpreter, through_session
from benchmarks.workloads import Workload
from fusewright.core.program import Program
from fusewright.runtimes.cpu import CpuDevice


def model(workload: Workload, device: str, precision: str, tune: bool = False) -> Contender:
    path, first = workload.path, workload.inputs()
    start = time.perf_counter()
    loaded = fw.load(path, device=device, precision=precision, tune=tune)
    loaded(*first)
    ready = time.perf_counter() - start
    contender = alternating(lambda arrays: [*loaded(*arrays).values()], workload)
    turns = cycle([[fw.to_device(x, device) for x in workload.inputs(seed)] for seed in (0, 1)])
    out = [*loaded(*next(turns)).values()]

    def resident() -> None:
        loaded(*next(turns), out=out)
        loaded.synchronize()

    contender.calls["resident"] = resident
    plan = loaded.plan(*first)
    contender.facts = {
        "ready_s": round(ready, 2), "kernels": len(plan.kernels),
        "memory": plan.weight_bytes + plan.scratch_bytes,
        "least_memory": plan.weight_bytes + max(map(live_bytes, plan.programs)),
    }  # fmt: skip
    contender.profile = lambda: _profile(loaded, first)
    return contender


def drop_in(
    workload: Workload, device: str, precision: str, threads: int | None = None, tune: bool = False
) -> Contender:
    options: dict[str, Any] = {"device": device, "precision": precision}
    options |= {"tune": True} if tune else {}
    if workload.path.suffix == ".tflite":
        interpreter = fw.Interpreter(str(workload.path), num_threads=threads, **options)
        contender = through_interpreter(interpreter, workload)
    else:
        from fusewright.onnxruntime import SessionOptions

        settings = SessionOptions()
        settings.intra_op_num_threads = threads or 0
        contender = through_session(
            fw.InferenceSession(workload.path, settings, **options), workload
        )
    contender.profile = lambda: _profile(
        fw.load(workload.path, threads=threads, **options), workload.inputs()
    )
    return contender


def overhead(workload: Workload, through_drop_in: bool) -> Contender:
    """A whole call on the CPU, but of a program whose kernels have been taken out."""
    load = CpuDevice.load
    CpuDevice.load = lambda self, program, state: load(self, replace(program, dispatches=()), state)
    if through_drop_in:
        return drop_in(workload, "cpu", "fp32")
    loaded = fw.load(workload.path, device="cpu")
    return Contender(alternating(lambda arrays: loaded(*arrays), workload).calls)


def new_shapes(workload: Workload, device: str, extents: range) -> Contender:
    """The slowest of a few calls, each with a last extent that the model has not seen."""
    loaded, inputs = fw.load(workload.path, device=device), workload.inputs()
    unseen = [int(n) for n in np.random.default_rng(0).permutation(extents)]

    def slowest() -> float:
        times = []
        for extent in (unseen.pop() for _ in range(4)):
            arrays = [np.resize(x, (*x.shape[:-1], extent)) for x in inputs]
            start = time.perf_counter()
            loaded(*arrays)
            times.append(time.perf_counter() - start)
        return max(times)

    slowest()
    return Contender({"host": cache(lambda: max(slowest() for _ in range(10)))}, rounds=1)


def _profile(loaded: fw.Model, inputs: list[np.ndarray]) -> list[tuple[float, str, int, int]]:
    plan = loaded.plan(*inputs, profile=True)
    return [
        (round(microseconds, 1), kernel.schedule, int(kernel.flops), int(kernel.moved_bytes))
        for kernel, microseconds in zip(plan.kernels, plan.microseconds, strict=True)
    ]


def live_bytes(program: Program) -> int:
    """The most scratch memory that holds something still to be read, at any one dispatch."""
    needed: set[tuple[int, int, int]] = set()
    most = 0
    for dispatch in reversed(program.dispatches):
        used = {
            (binding.buffer, int(binding.offset), int(binding.nbytes)): parameter.reads
            for binding, parameter in zip(
                dispatch.bindings, dispatch.kernel.parameters, strict=True
            )
            if program.buffers[binding.buffer].role == "scratch"
        }
        most = max(most, sum(nbytes for _, _, nbytes in needed | used.keys()))
        needed = (needed - used.keys()) | {span for span, is_read in used.items() if is_read}
    return most
