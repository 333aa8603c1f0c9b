"""`fusewright bench`."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import Option

from fusewright.cli import options
from fusewright.cli.inputs import Inputs, ModelFile
from fusewright.cli.peers import Runner, peer_for
from fusewright.cli.terminal import note, size_text, table, working
from fusewright.core.accuracy import relative_error
from fusewright.core.dtypes import HostArray
from fusewright.core.errors import Error
from fusewright.discovery import devices

_FEWEST_RUNS = 3


def bench(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    device: Annotated[
        list[str] | None,
        Option("--device", "-d", help="Repeat for several. Default: every GPU, and the CPU."),
    ] = None,
    precision: options.PrecisionOption = options.Precision.fp32,
    shape: options.ShapeOption = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to time each one.")] = 1.0,
    threads: options.ThreadsOption = None,
    tune: options.TuneOption = False,
    peers: Annotated[bool, Option(help="Also time LiteRT or ONNX Runtime, if installed.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Time a model on each device, host to host, beside the installed peers."""
    file = ModelFile.named(model)
    names = device or (["auto"] if file.path.is_dir() else _hardware())
    with file.load("auto" if file.path.is_dir() else "numpy", precision) as described:
        specs, arrays = described.inputs, Inputs(file, described, inputs, shape).arrays()
    rows: list[dict[str, Any]] = []
    firsts: list[list[HostArray]] = []
    for name in names:
        try:
            with working(f"Timing {name}"), ExitStack() as stack:
                start = time.perf_counter()
                loaded = stack.enter_context(file.load(name, precision, tune=tune, threads=threads))
                row, first = _measure(loaded.run, arrays, start, seconds)
                memory = loaded.plan(*arrays).memory_bytes if loaded.device != "numpy" else None
        except Error as error:
            if device or len(names) == 1:
                raise
            note(f"{name} cannot run this model: {error}", "yellow")
            continue
        rows.append(
            {"runtime": "Fusewright", "device": loaded.device, **row, "memory_bytes": memory}
        )
        firsts.append(first)
    if not rows:
        raise Error("no device could run the model")
    peer = peer_for(file.path, specs, reference=False, threads=threads) if peers else None
    if peer and peer.installed:
        try:
            with working(f"Timing {peer.name}"):
                start = time.perf_counter()
                row, first = _measure(peer.open(), arrays, start, seconds)
            rows.append({"runtime": peer.name, "device": "default", **row, "memory_bytes": None})
            firsts.append(first)
        except Error as error:
            note(f"{peer.name} cannot run this model: {error}", "yellow")
    for row, first in zip(rows, firsts, strict=True):
        gap = max(map(relative_error, map(np.asarray, first), firsts[0]), default=0.0)
        row["difference"] = gap if np.isfinite(gap) else None
    if as_json:
        print(
            json.dumps({"model": model, "precision": loaded.precision, "results": rows}, indent=2)
        )
    else:
        _print(rows)


def _hardware() -> list[str]:
    usable = [d.name for d in devices() if d.available and (not d.software or "cpu" in d.name)]
    return usable[:-1] or usable  # The last is numpy.


def _measure(
    run: Runner, arrays: Sequence[HostArray], start: float, seconds: float
) -> tuple[dict[str, Any], list[HostArray]]:
    first = run(arrays)
    first_result = time.perf_counter() - start
    time_calls(partial(run, arrays), seconds / 10)
    times = time_calls(partial(run, arrays), seconds)
    row = {"first_result_s": first_result, "runs": len(times)}
    row |= {f"p{q}_ms": float(np.percentile(times, q)) * 1e3 for q in (50, 90, 99)}
    return row | {"calls_per_s": len(times) / sum(times)}, first


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < _FEWEST_RUNS:
        call()
        times.append(time.perf_counter() - start)
    return times


def _print(rows: Sequence[dict[str, Any]]) -> None:
    headers = ["runtime", "device", ">first s", ">p50 ms", ">p90 ms", ">p99 ms", ">calls/s"]
    table(
        [*headers, ">memory", ">difference"],
        (
            [
                row["runtime"],
                row["device"],
                f"{row['first_result_s']:.2f}",
                *(f"{row[f'p{q}_ms']:.3f}" for q in (50, 90, 99)),
                f"{row['calls_per_s']:.0f}",
                size_text(row["memory_bytes"]) if row["memory_bytes"] else "",
                "not finite" if row["difference"] is None else f"{row['difference']:.0e}",
            ]
            for row in rows
        ),
    )
    note("first: loading and compiling too, with the cache as it was. difference: from row one.")
