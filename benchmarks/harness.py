"""Runs contenders, each in a process of its own: they get ready together, and are timed in turns.

A contender that fails, crashes or hangs costs only its own figures.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

ROUNDS = 3
_GRACE_SECONDS = 3

Clock = Callable[[], float]


@dataclass
class Contender:
    """`outputs` are for the first input. A call may time itself, and return the seconds."""

    calls: dict[str, Callable[[], Any]]
    outputs: Sequence[np.ndarray] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    profile: Callable[[], Any] | None = None  # Asked once the timing is over.
    rounds: int = ROUNDS


@dataclass(frozen=True)
class Job:
    make: Callable[..., Contender]
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        return " ".join([self.make.__name__, *map(str, self.arguments)])


@dataclass
class Result:
    samples: dict[str, list[float]] = field(default_factory=dict)
    outputs: Sequence[np.ndarray] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    failure: str = ""


def sample(
    call: Callable[[], Any], seconds: float, clock: Clock = time.perf_counter
) -> list[float]:
    """Times of calls. The first fifth, which finds caches and clocks cold, is left out."""
    times, deadline = [], time.monotonic() + seconds
    while True:
        start = clock()
        own = call()
        end = clock()
        times.append(own if type(own) is float else end - start)
        if time.monotonic() > deadline:
            return times[len(times) // 5 :]


def _serve(job: Job, parent: Connection, seconds: float, clock: Clock) -> None:
    os.setpgrp()  # So that its own children can be stopped with it.
    os.dup2(2, 1)  # Libraries chatter, and the tables go to the standard output.
    try:
        start = time.perf_counter()
        contender = job.make(*job.arguments)
        contender.facts.setdefault("ready_s", round(time.perf_counter() - start, 2))
        gc.freeze()
        parent.send(Result({}, contender.outputs, contender.facts))
        calls = contender.calls
        for turn, _ in enumerate(iter(parent.recv, "profile")):
            calls = calls if turn < contender.rounds else {}
            parent.send(Result({key: sample(call, seconds, clock) for key, call in calls.items()}))
        parent.send(Result(facts={"profile": contender.profile()} if contender.profile else {}))
    except Exception as error:
        traceback.print_exc()
        parent.send(Result(failure=f"{type(error).__name__}: {error}"))


class _Worker:
    def __init__(self, job: Job, seconds: float, clock: Clock) -> None:
        context = multiprocessing.get_context("spawn")
        self.result = Result()
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs, seconds, clock))
        self.process.start()
        theirs.close()

    def collect(self, patience: float, request: str = "") -> None:
        if self.result.failure:
            return
        try:
            if request:
                self.pipe.send(request)
            is_answered = self.pipe.poll(max(patience, 0))
            reply = self.pipe.recv() if is_answered else Result(failure="it ran out of time")
        except (EOFError, OSError):
            reply = Result(failure="its process died")
        for key, times in reply.samples.items():
            self.result.samples.setdefault(key, []).extend(times)
        self.result.outputs = self.result.outputs or reply.outputs
        self.result.facts |= reply.facts
        self.result.failure = reply.failure
        if reply.failure:
            self.stop()

    def stop(self) -> None:
        if self.process.exitcode is None and self.process.pid:
            try:
                os.killpg(self.process.pid, 9)
            except ProcessLookupError:
                self.process.kill()
        self.process.join()


def run(
    jobs: Sequence[Job],
    together: int,
    seconds: float,
    deadline: float,
    profile: bool = False,
    clock: Clock = time.perf_counter,
) -> Iterator[dict[Job, Result]]:
    """The results of each wave of jobs. `seconds` is the time given to each call of each.

    To end within `deadline` seconds it gives up on those that are slowest to get ready.
    """
    end = time.monotonic() + deadline
    for first in range(0, len(jobs), together):
        if time.monotonic() > end:
            return
        wave = {
            job: _Worker(job, seconds / ROUNDS, clock) for job in jobs[first : first + together]
        }
        try:
            ready_by = end - min(len(wave) * seconds, (end - time.monotonic()) / 4)
            for worker in wave.values():
                worker.collect(ready_by - time.monotonic())
            for request in ["time"] * ROUNDS + ["profile"] * profile:
                for worker in wave.values():
                    if time.monotonic() < end:
                        worker.collect(end - time.monotonic() + _GRACE_SECONDS, request)
                        time.sleep(0.01)  # For its threads to stop spinning.
        finally:
            for worker in wave.values():
                worker.stop()
        for job, worker in wave.items():
            result = worker.result
            medians = {key: f"{np.median(x) * 1e3:.3f} ms" for key, x in result.samples.items()}
            print(
                f"{job}: {result.failure or medians} {result.facts.get('ready_s')} s",
                file=sys.stderr,
            )
        yield {job: worker.result for job, worker in wave.items()}
