from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.graphs import CUDA, PORTABLE, run_checked, run_on
from support.tangles import check_tangle

from fusewright.compiler import compile_graph
from fusewright.core.dtypes import F32, I8, I32
from fusewright.core.errors import InputError
from fusewright.graph import ops
from fusewright.graph.tensor import Graph, placeholder

RNG = np.random.default_rng(0)


def random(*shape):
    return (RNG.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(F32)


def dispatches(inputs, *outputs, target=CUDA, precision="fp32"):
    graph = Graph(inputs, {f"y{i}": y for i, y in enumerate(outputs)})
    return compile_graph(graph, target, precision).dispatches


def inverted_residual(x, wide):
    narrow = x.shape[-1]
    y = ops.relu(ops.conv(x, random(wide, 1, 1, narrow)) + random(wide))
    y = ops.relu(ops.conv(y, random(wide, 3, 3, 1), padding="same", groups=wide))
    return x + ops.conv(y, random(narrow, 1, 1, wide))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("target", [CUDA, replace(PORTABLE, max_buffers=4)], ids=["cuda", "four"])
def test_tangled_graphs_in_the_interpreter(target, seed):
    check_tangle(partial(run_checked, target), seed)


@pytest.mark.parametrize("seed", [12, 13])
def test_tangled_graphs_on_devices(runtime, seed):
    check_tangle(partial(run_on, runtime), seed)


def test_diamonds_and_several_outputs_are_one_kernel():
    x, y = placeholder("x", (64, 48), F32), placeholder("y", (48,), F32)
    shared = ops.exp(x) + y
    assert len(dispatches([x, y], shared * ops.tanh(shared), shared - 1)) == 1


def test_an_inverted_residual_is_one_kernel():
    x = placeholder("x", (1, 28, 28, 16), F32)
    assert len(dispatches([x], inverted_residual(x, 96), precision="fp16")) == 1


def test_concatenation_takes_no_kernel_and_its_branches_are_independent():
    x = placeholder("x", (1, 16, 16, 8), F32)
    parts = [ops.relu(ops.conv(x, random(8, n, n, 8), padding="same")) for n in (1, 3)]
    assert [d.after for d in dispatches([x], ops.concatenate(parts, 3))] == [(), ()]


def test_equal_layers_share_a_kernel_but_not_their_weights():
    x = placeholder("x", (4, 512), F32)
    matrices = [random(512, 512) for _ in range(4)]
    y, expected = x, (data := random(4, 512))
    for matrix in matrices:
        y, expected = ops.softmax(y @ matrix), np.exp(expected @ matrix)
        expected /= expected.sum(-1, keepdims=True)
    graph = Graph([x], {"y": y})
    assert len(compile_graph(graph, CUDA).kernels) == 2
    assert_allclose(run_checked(CUDA, graph, [data])[0], expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_four_bit_weights_stay_packed(runtime, dtype):
    weights = RNG.integers(-8, 8, (256, 128)).astype(I8)
    data = RNG.integers(-100, 100, (3, 256)).astype(dtype)
    x = placeholder("x", data.shape, dtype)
    graph = Graph([x], {"y": x @ weights})
    expected = data.astype(I32) @ weights.astype(I32)
    assert_array_equal(run_on(runtime, graph, [data])[0], expected)
    assert_array_equal(run_checked(CUDA, graph, [data], "fp16")[0], expected)
    if not runtime.target.is_serial:
        buffers = compile_graph(graph, runtime.target).buffers
        assert sum(b.nbytes for b in buffers if b.role == "constant") < 0.6 * weights.size


def test_half_precision_refuses_an_input_beyond_its_range():
    x = placeholder("x", (4, 32), F32)
    graph = Graph([x], {"y": x @ random(32, 16)})
    with pytest.raises(InputError, match="beyond the range of half"):
        run_checked(CUDA, graph, [np.full((4, 32), -65505, F32)], "fp16")
    for passing in (-65504, 0, np.inf, np.nan):
        [y] = run_checked(CUDA, graph, [np.full((4, 32), passing, F32)], "fp16")
        assert np.isfinite(y).all() == np.isfinite(passing)


def test_half_precision_keeps_huge_weights_and_their_results_in_fp32():
    x, data, weights = placeholder("x", (4, 32), F32), random(4, 32), 1e7 * random(32, 16)
    graph = Graph([x], {"y": ops.max(x @ weights, -1)})
    assert_allclose(run_checked(CUDA, graph, [data], "fp16")[0], (data @ weights).max(-1), 1e-4)
