"""Results as records, and records as Markdown. A row that failed or is wrong fails its table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.harness import Job, Result
from benchmarks.suites import Row, Table

Record = dict[str, Any]


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's relative L2 error; infinite if it is NaN or the sizes differ."""
    if [x.size for x in actual] != [x.size for x in expected]:
        return np.inf
    errors = [
        np.linalg.norm(x.ravel().astype(float) - y.ravel())
        / max(np.linalg.norm(y.astype(float)), 1e-30)
        for x, y in zip(actual, expected, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def _side(result: Result, reference: Result | None, percentile: float) -> Record:
    side = {"failure": result.failure, **result.facts}
    side["seconds"] = {
        key: float(np.percentile(x, percentile)) for key, x in result.samples.items()
    }
    if reference and reference.outputs and result.outputs:
        side["error"] = relative_error(result.outputs, reference.outputs)
    return side


def _record(row: Row, measure: str, results: Mapping[Job, Result], percentile: float) -> Record:
    unfinished = Result(failure="not run")
    reference = row.reference and results.get(row.reference, unfinished)
    ours = _side(results.get(row.ours, unfinished), reference, percentile)
    if not ours["failure"] and measure not in ours["seconds"]:
        ours["failure"] = "it ran out of time"
    if reference and not ours["failure"]:
        if reference.failure:
            ours["failure"] = f"no reference: {reference.failure}"
        elif ours["error"] > row.tolerance:
            ours["failure"] = f"wrong: the error is above {row.tolerance:g}"
    peers = [
        _side(results.get(job, unfinished), reference, percentile) | {"job": str(job)}
        for job in row.peers
    ]
    peer = min(peers, key=lambda side: side["seconds"].get(measure, np.inf), default=None)
    speedups = {
        key: peer["seconds"][key] / seconds
        for key, seconds in ours["seconds"].items()
        if peer and key in peer["seconds"]
    }
    return {"label": row.label, "ours": ours, "peer": peer, "speedup": speedups}


def summarise(table: Table, results: Mapping[Job, Result], percentile: float = 50) -> Record:
    rows = [_record(row, table.measure, results, percentile) for row in table.rows]
    for row in rows:
        peer_seconds = row["peer"]["seconds"].get(table.measure, np.inf) if row["peer"] else np.inf
        row["counts"] = peer_seconds > table.peer_over
    counted = [row for row in rows if row["counts"]]
    speedups = [row["speedup"][table.measure] for row in counted if table.measure in row["speedup"]]
    mean = geometric_mean(speedups) if speedups else None
    if any(row["ours"]["failure"] for row in rows):
        is_met: bool | None = False
    elif table.limit:
        is_met = all(row["ours"]["seconds"][table.measure] < table.limit for row in rows)
    elif mean is None or len(speedups) < len(counted):
        is_met = None
    else:
        is_met = mean >= table.mean and min(speedups) >= table.least
    return {
        "title": table.title, "rows": rows, "mean": mean, "least": min(speedups, default=None),
        "is_met": is_met,
    }  # fmt: skip


def markdown(table: Table, summary: Record) -> str:
    rows, measure = summary["rows"], table.measure

    def milliseconds(side: Record | None, key: str) -> str:
        return f"{side['seconds'][key] * 1e3:.4g}" if side and key in side["seconds"] else ""

    def speedup(row: Record, key: str) -> str:
        text = f"{row['speedup'][key]:.2f}x" if key in row["speedup"] else ""
        return text if row["counts"] else f"({text})"

    def error(side: Record | None) -> str:
        return f"{side['error']:.1e}" if side and "error" in side else ""

    def memory(side: Record) -> str:
        if "memory" not in side:
            return ""
        return f"{side['memory'] / 1e6:.1f} ({side['memory'] / side['least_memory']:.2f}x)"

    columns = {
        "Model": [row["label"] for row in rows],
        "Ours, ms": [milliseconds(row["ours"], measure) for row in rows],
        f"{table.peer}, ms": [milliseconds(row["peer"], measure) for row in rows],
        "Speed-up": [speedup(row, measure) for row in rows],
        "Our error": [error(row["ours"]) for row in rows],
        "Peer's error": [error(row["peer"]) for row in rows],
    }
    if measure == "resident":
        columns |= {
            "Host to host, ms": [milliseconds(row["ours"], "host") for row in rows],
            "Its speed-up": [speedup(row, "host") for row in rows],
            "Kernels": [str(row["ours"].get("kernels", "")) for row in rows],
            "Memory, MB (over the least)": [memory(row["ours"]) for row in rows],
            "Compile, s": [str(row["ours"].get("ready_s", "")) for row in rows],
        }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    grid = [columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    lines = [f"### {table.title}", "", *(f"| {' | '.join(cells)} |" for cells in grid), ""]
    lines += [verdict, ""] if (verdict := _verdict(table, summary)) else []
    for row in rows:
        for who, side in (("Fusewright", row["ours"]), (table.peer, row["peer"])):
            if side and side["failure"]:
                lines.append(f"- {row['label']}, {who}: {' '.join(side['failure'].split())[:300]}")
    return "\n".join(lines).rstrip() + "\n"


def _verdict(table: Table, summary: Record) -> str:
    sentences = []
    if summary["mean"]:
        sentences.append(
            f"Geometric mean **{summary['mean']:.2f}x**, least {summary['least']:.2f}x."
        )
    if not all(row["counts"] for row in summary["rows"]):
        sentences.append(f"Rows in brackets take the peer under {table.peer_over * 1e3:g} ms.")
    bars = [
        text
        for bar, text in (
            (table.mean, f"a mean of {table.mean:g}x"),
            (table.least, f"none under {table.least:g}x"),
            (table.limit, f"under {table.limit * 1e3:g} ms"),
        )
        if bar
    ]
    if bars:
        outcome = {True: "met", False: "**not met**", None: "not decided"}[summary["is_met"]]
        sentences.append(f"The bar, {' and '.join(bars)}, is {outcome}.")
    return " ".join(sentences)
