"""Every primitive against NumPy, over seeded shapes and attributes.

FUSEWRIGHT_TEST_SEEDS=first:stop runs those seeds instead, with every candidate schedule everywhere.
"""

import os
from dataclasses import replace
from functools import partial

import pytest
from support.cases import FAMILIES, make_case, verify
from support.graphs import CUDA, PORTABLE, run_checked, run_on

from fusewright.graph.evaluate import evaluate

SWEEP = os.environ.get("FUSEWRIGHT_TEST_SEEDS")
TARGETS = {"cuda": CUDA, "portable": replace(PORTABLE, max_loop_iterations=65535)}

pytestmark = pytest.mark.parametrize("name", FAMILIES)


def seeds(first, stop):
    return pytest.mark.parametrize(
        "seed", range(*map(int, SWEEP.split(":") if SWEEP else (first, stop)))
    )


def every_candidate(name, seed, target, run):
    for index in range(1, verify(name, seed, target, run, 0)):
        verify(name, seed, target, run, index)


@seeds(0, 12)
def test_evaluator(name, seed):
    case = make_case(name, seed, misleading=False)
    case.precision = "fp32"
    case.check(evaluate(case.graph.results, dict(zip(case.graph.inputs, case.inputs, strict=True))))


@seeds(0, 2)
@pytest.mark.parametrize("target", TARGETS)
def test_checked(name, seed, target):
    every_candidate(name, seed, TARGETS[target], partial(run_checked, TARGETS[target]))


@seeds(2, 4)
def test_device(name, seed, runtime):
    if SWEEP:
        every_candidate(name, seed, runtime.target, partial(run_on, runtime))
    else:
        verify(name, seed, runtime.target, partial(run_on, runtime), seed % 2 * 2)
