"""The benchmarks must not report a wrong or missing result as a win."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_a_failing_row_fails_its_table_and_no_other(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from support.contenders import broken, steady

    from benchmarks import harness, report
    from benchmarks.suites import Row, Table

    job, right = harness.Job, harness.Job(steady, (0.001,))
    peers = (job(steady, (0.008,)), job(steady, (0.004,)), job(broken, ("raises",)))
    others = {
        "wrong": job(steady, (0.001, 1.01)),
        "is above": job(steady, (0.001, float("nan"))),
        "process died": job(broken, ("dies",)),
    }
    [results] = harness.run([right, *peers, *others.values()], 8, seconds=0.003, deadline=120)
    [late] = harness.run([job(broken, ("hangs",))], 1, seconds=0.003, deadline=0.5)
    others["out of time"], results = next(iter(late)), results | late

    def printed(ours, **bars):
        table = Table("Title", "Peer", [Row("model", ours, peers, right, 1e-3)], **bars)
        return report.markdown(table, report.summarise(table, results))

    assert "| model | 1 | 4 | 4.00x |" in printed(right, mean=3)
    assert "is met" in printed(right, mean=3)
    assert "not met" in printed(right, mean=3, least=5)
    for reason, ours in others.items():
        assert reason in printed(ours, mean=3)
        assert "not met" in printed(ours, mean=3)


def test_the_command_times_a_model_beside_its_peer(corpus, tmp_path):
    pytest.importorskip("ai_edge_litert")
    corpus("blazeface_short.tflite")
    options = ["--rows", "blazeface_short", "--seconds", "0.03", "--json", tmp_path / "out.json"]
    command = [sys.executable, "-m", "benchmarks", "cpu", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    [[row]] = (table["rows"] for table in json.loads((tmp_path / "out.json").read_text()))
    assert row["ours"]["error"] < 1e-4
    assert f"{row['speedup']['host']:.2f}x" in done.stdout
