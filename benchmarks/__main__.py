"""The command line."""

import json
import os
import re
import tempfile
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from benchmarks import harness, report
from benchmarks.suites import SUITES, Settings
from fusewright.runtimes.cpu.toolchain import usable_cores


def main(
    suites: Annotated[list[str], Argument(help=f"Any of: {', '.join(SUITES)}.")],
    rows: Annotated[str, Option(help="A regular expression over 'table title: row'.")] = "",
    devices: Annotated[str, Option(help="Comma-separated, instead of each suite's own.")] = "",
    precisions: str = "fp16,fp32",
    threads: Annotated[int, Option(help="For both sides on the CPU.")] = min(usable_cores(), 4),
    peer: Annotated[bool, Option(help="Time the peers too.")] = True,
    tune: Annotated[bool, Option(help="Tune first, one model at a time.")] = False,
    seconds: Annotated[float, Option(help="Of timing, for each figure.")] = 0.3,
    percentile: Annotated[float, Option(help="Of the times; 0 suits a busy machine.")] = 50,
    cpu_time: Annotated[bool, Option(help="Count processor time, not wall time.")] = False,
    together: Annotated[int, Option(help="Processes that get ready at once.")] = 6 * usable_cores(),
    deadline: Annotated[float, Option(help="Seconds after which it prints what it has.")] = 3600,
    profile: Annotated[bool, Option(help="Add each of our kernels' times to the JSON.")] = False,
    exports: Annotated[Path | None, Option(help="A folder that keeps the ONNX exports.")] = None,
    output: Annotated[Path | None, Option("--json", help="Write every figure here too.")] = None,
) -> None:
    """Time Fusewright beside its peers, check the results, and print Markdown tables.

    Exits with 1 if one of our rows failed or was wrong.
    """
    if unknown := set(suites) - SUITES.keys():
        raise typer.BadParameter(f"unknown suite {min(unknown)}: choose from {', '.join(SUITES)}")
    # Dozens of processes would each start a pool for every core, only to build their models.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [device for device in devices.split(",") if device]
        settings = Settings(chosen, precisions.split(","), threads, exports or Path(scratch), tune)
        tables = []
        for table in (table for suite in suites for table in SUITES[suite](settings)):
            kept = [row for row in table.rows if re.search(rows, f"{table.title}: {row.label}")]
            if kept:
                kept = kept if peer else [replace(row, peers=()) for row in kept]
                tables.append(replace(table, rows=kept, title=table.title + ", tuned" * tune))
        if not tables:
            raise typer.BadParameter("no row matches")
        results: dict[harness.Job, harness.Result] = {}
        jobs, shown = list(dict.fromkeys(job for table in tables for job in table.jobs)), 0
        clock = time.process_time if cpu_time else time.perf_counter
        waves = harness.run(jobs, 1 if tune else together, seconds, deadline, profile, clock)
        for wave in chain(waves, [None]):
            results |= wave or {}
            summaries = [report.summarise(table, results, percentile) for table in tables]
            if output:
                output.write_text(json.dumps(summaries))
            while shown < len(tables) and (not wave or results.keys() >= {*tables[shown].jobs}):
                print(report.markdown(tables[shown], summaries[shown]), flush=True)
                shown += 1
    if any(row["ours"]["failure"] for summary in summaries for row in summary["rows"]):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
