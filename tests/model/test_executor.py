"""Segments, host steps, pinned values and state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.networks import network, op, random, spec

import fusewright as fw
from fusewright.execution import stages
from fusewright.graph import ops
from fusewright.graph.network import NeedsHost


def needs_host(*tensors):
    raise NeedsHost("its result's shape depends on the data")


def test_outputs_are_owned_whatever_they_alias(device):
    weights = random(3)
    net = network(
        [spec("x", (2, 3)), spec("unused", (1,))],
        "y x w again",
        op("Add", "x w", "y", ops.add),
        op("Identity", "y", "again", lambda y: y),
        constants={"w": weights.copy()},
    )
    model, x = fw.Model(net, device), random(2, 3)
    for _ in range(3):
        results = model(x, unused=random(1))
        assert list(results) == ["y", "x", "w", "again"]
        for name, expected in zip(results, [x + weights, x, weights, x + weights], strict=True):
            assert_allclose(results[name], expected, rtol=1e-6)
            results[name][...] = 0
    assert x.any()


def test_a_small_integer_input_is_pinned_without_a_host_step(device):
    net = network(
        [spec("x", (4,)), spec("rate", (), "int32")],
        "y",
        op("Equal", "rate", "fast", lambda rate: rate == 16000),
        op("If", "fast x", "y", lambda fast, x: x * 2 if fast else x + 1),
    )
    model, x, rate = fw.Model(net, device), random(4), np.array(0, np.int32)
    for value in (16000, 16000, 8000, 8000, 16000):
        rate[...] = value
        assert_allclose(model(x, rate)["y"], x * 2 if value == 16000 else x + 1, rtol=1e-6)
    assert not model.plan(x, rate).host_steps


def test_the_plan_is_cut_where_a_computed_value_is_needed(device):
    net = network(
        [spec("x", (6,))],
        "y",
        op("Double", "x", "d", lambda x: x * 2),
        op("ArgMax", "x", "n", lambda x: ops.argmax(x, 0)),
        op("Slice", "d n", "y", lambda d, n: d[: int(n.known())] + 1),
    )
    model = fw.Model(net, device)
    for top in (3, 0, 3):
        x = random(6)
        x[top] = 9
        assert_allclose(model(x)["y"], x[:top] * 2 + 1, rtol=1e-6)
    [step] = model.plan(x).host_steps
    assert step == ("Slice y", "it needs the contents of 'n'")


def test_a_value_that_keeps_changing_stops_recompiling(monkeypatch):
    monkeypatch.setattr(stages, "MAX_PINNED_VALUES", 4)
    net = network(
        [spec("x", (20,)), spec("n", (), "int32")],
        "y",
        op("Slice", "x n", "y", lambda x, n: x[: int(n.known())]),
    )
    model, x = fw.Model(net, "numpy"), random(20)
    for n in range(20):
        assert_array_equal(model(x, n)["y"], x[:n])
    assert model.plan(x, 3).host_steps


@pytest.mark.parametrize("resident", [False, True])
def test_host_steps_and_empty_results(device, resident):
    net = network(
        [spec("x", (5,))],
        "y total",
        op("Shift", "x", "s", lambda x: x - 1),
        op("Keep", "s", "k", needs_host, lambda inputs, call: [inputs[0][inputs[0] > 0]]),
        op("Scale", "k", "y", lambda k: k * 3),
        op("Sum", "k s", "total", lambda k, s: ops.sum(k) + ops.sum(s)),
    )
    model = fw.Model(net, device)
    for x in (np.float32([0, 2, 5, 1, 3]), np.zeros(5, np.float32)):
        results = model(fw.to_device(x, device) if resident else x)
        assert all(isinstance(result, fw.Array) == resident for result in results.values())
        kept = x[x > 1] - 1
        assert_array_equal(results["y"], kept * 3)
        assert_array_equal(results["total"], kept.sum() + (x - 1).sum())
    assert [step.operator for step in model.plan().host_steps] == ["Keep k"]


def test_subgraphs_run_on_the_device_and_share_state(device):
    count = {"count": np.zeros(1, np.float32)}
    body = network(
        [spec("v")],
        "w",
        op("Double", "v", "w", lambda v: v * 2),
        op("Count", "count", "count", lambda count: count + 1),
        state=count,
    )

    def loop(inputs, call):
        while inputs[0].max() < 100:
            inputs = call(body, inputs)
        return inputs

    net = network(
        [spec("x", (2,))],
        "y n",
        op("While", "x", "y", needs_host, loop),
        op("Read", "count", "n", lambda count: count * 1),
        state=count,
    )
    model, x = fw.Model(net, device), np.float32([1, 10])
    assert bool(model.plan(x).kernels) == (device != "numpy")
    assert [array.tolist() for array in model(x).values()] == [[16, 160], [4]]


def test_state_persists_resets_and_is_shared(device):
    total = {"total": np.ones(3, np.float32)}
    adder = network(
        [spec("x", (3,))],
        "before",
        op("Read", "total", "before", lambda total: total),
        op("Add", "total x", "total", ops.add),
        state=total,
    )
    reader = network([], "y", op("Neg", "total", "y", ops.negative), state=total)
    add = fw.Model(adder, device)
    read = fw.Model(reader, state=add.state)
    x = np.float32([1, 2, 3])
    assert [add(x)["before"].tolist() for _ in range(3)] == [[1, 1, 1], [2, 3, 4], [3, 5, 7]]
    add.plan(profile=True)
    assert read()["y"].tolist() == [-4, -7, -10]
    read.reset()
    assert add(x)["before"].tolist() == [1, 1, 1]
    add.close()
    assert read()["y"].tolist() == [-2, -3, -4]


def test_a_dtype_that_the_device_lacks_is_a_listed_host_step(device):
    net = network(
        [spec("x", (2,), "float64")],
        "y",
        op("Sub", "x", "d", lambda x: x - 1),
        op("Cast", "d", "f", lambda d: d.astype(np.float32)),
        op("Mul", "f", "y", lambda f: f * 1e12),
    )
    model = fw.Model(net, device)
    assert_allclose(model(np.array([1 + 1e-12, 1]))["y"], [1, 0], rtol=1e-3)
    lacks = device != "numpy" and not model.runtime.target.float64
    assert bool(model.plan().host_steps) == lacks


def test_any_tensor_can_be_an_output(device):
    net = network(
        [spec("x", (3,))], "y", op("Neg", "x", "n", ops.negative), op("Relu", "n", "y", ops.relu)
    )
    x = random(3)
    assert_array_equal(fw.Model(net, device).with_outputs(["n", "y"])(x)["n"], -x)
    with pytest.raises(fw.Error, match="no tensor named 'z'"):
        fw.Model(net, device).with_outputs(["z"])
