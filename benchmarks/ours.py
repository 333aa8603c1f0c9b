"""Fusewright, through its public calls."""

from __future__ import annotations

import time
from itertools import cycle
from typing import Any

import numpy as np

import fusewright as fw
from benchmarks.harness import Contender, sample
from benchmarks.peers import alternating, through_interpreter, through_session
from benchmarks.workloads import Workload
from fusewright.core.program import Program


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
    """A call on one core, less the time of its kernels."""
    loaded, inputs = fw.load(workload.path, device="cpu", threads=1), workload.inputs()
    if through_drop_in:
        call = drop_in(workload, "cpu", "fp32", 1).calls["host"]
    else:
        call = alternating(lambda arrays: loaded(*arrays), workload).calls["host"]

    def excess() -> float:
        kernels = sum(loaded.plan(*inputs, profile=True).microseconds) * 1e-6
        return max(min(sample(call, 0.01)) - kernels, 0.0)

    return Contender({"host": excess})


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
