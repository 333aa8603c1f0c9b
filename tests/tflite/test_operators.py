"""Each operator against LiteRT."""

import pytest
from support import operator_cases, quantized_cases
from support.flatbuffer import File, compare

CASES = operator_cases.CASES | quantized_cases.CASES


@pytest.mark.parametrize("name", CASES)
def test_matches_litert(name, device):
    fill, kernels = CASES[name]
    graph = File().main
    fill(graph)
    compare(graph, device, kernels, runs=3)
