"""Part of the suite under Oclgrind, which checks every access that the printed OpenCL makes.

Oclgrind exits with 0 whatever it finds, so its log decides. This file is also the program it runs.
"""

import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest


@pytest.fixture
def reports(missing, request, tmp_path):
    if "opencl" not in request.config.getoption("--devices"):
        pytest.skip("opencl is not among the chosen devices")
    if not shutil.which("oclgrind"):
        missing("oclgrind is not installed")

    def run(what):
        log = tmp_path / "log"
        options = ["--data-races", "--uniform-writes", "--log", log]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(
            ["oclgrind", *options, sys.executable, __file__, what], env=environment, check=True
        )
        return log.read_text()

    return run


def test_the_suite_is_clean(reports):
    assert reports("suite") == ""


def test_planted_faults_are_reported(reports):
    log = reports("faults")
    assert "Invalid write" in log and "data race" in log


def suite(device):
    from support.cases import FAMILIES, verify
    from support.graphs import run_on

    for name in FAMILIES:
        verify(name, 0, device.target, partial(run_on, device), 0)


def faults(device):
    from support.programs import buffer, program, threads

    k, i = threads(device.target, 64)
    tile = k.shared("tile", np.dtype("f4"), 64)
    tile[i] = i
    k.buffer("y", np.dtype("f4"), 64, "output")[i + 1] = tile[63 - i]
    device.load(program(device.target, [buffer("y", "output", 64)], [k.finish()]), {}).run([])


if __name__ == "__main__":
    from dataclasses import replace

    from fusewright.core.target import Rates
    from fusewright.runtimes import open_device

    simulator = open_device("opencl")
    assert "Oclgrind" in simulator.description
    # Schedules for a GPU, with its shared memory and barriers, rather than for a simulator.
    simulator.target = replace(simulator.target, rates=Rates())
    {"suite": suite, "faults": faults}[sys.argv[1]](simulator)
