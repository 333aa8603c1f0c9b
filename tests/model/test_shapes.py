"""Shapes that change from call to call."""

import operator
import random as pyrandom

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.networks import network, op, random, spec

import fusewright as fw
from fusewright.core import extent
from fusewright.execution import engine
from fusewright.graph import ops

WEIGHTS = random(16, 12, seed=1)


def sequence_network():
    return network(
        [spec("x", (1, None, 16)), spec("mask", (1, None))],
        "y",
        op("MatMul", "x w", "p", ops.matmul),
        op("Mask", "p mask", "m", lambda p, mask: p * ops.expand_dims(mask, -1)),
        op("Mean", "m", "y", lambda m: ops.mean(m, 1)),
        constants={"w": WEIGHTS},
    )


def run_length(model, length):
    x, mask = random(1, length, 16, seed=length), random(1, length)
    y = model(x, mask)["y"]
    assert_allclose(y, (x @ WEIGHTS * mask[..., None]).mean(1), rtol=1e-3, atol=1e-5)
    return y


def test_later_shapes_reuse_kernels_and_a_frequent_one_keeps_its_bits(runtime, compiles):
    model = fw.Model(sequence_network(), runtime)
    for length in (5, 6, 7, 8, 33, 100, 64, 17):
        run_length(model, length)
    assert compiles == [{}] * 3
    general = run_length(model, 33)
    for _ in range(engine.SPECIALISE_AFTER // 10 + 2):
        assert_array_equal(run_length(model, 33), general)
    assert compiles[3:] == [{"n0": 33}]


def test_specialised_kernels_that_change_the_bits_are_not_used(cpu):
    scale = [3.0]
    net = network([spec("x", (None,))], "y", op("Scale", "x", "y", lambda x: x * scale[0]))
    model = fw.Model(net, cpu)
    for length in (2, 3, 4):
        model(random(length))
    scale[0] = 3.000001
    for _ in range(engine.SPECIALISE_AFTER // 10 + 2):
        assert_array_equal(model(random(4))["y"], random(4) * 3)


def test_specialising_takes_no_extra_step_of_state(cpu):
    net = network(
        [spec("x", (None,))],
        "y",
        op("Add", "total x", "total", lambda total, x: total + ops.sum(x)),
        op("Read", "total", "y", lambda total: total),
        state={"total": np.zeros(1, np.float32)},
    )
    model, lengths = fw.Model(net, cpu), [2, 3] + [4] * 30
    totals = [model(np.ones(length, np.float32))["y"].item() for length in lengths]
    assert totals == np.cumsum(lengths).tolist()


def test_a_shape_that_fails_a_guard_gets_its_own_program(cpu):
    net = network(
        [spec("x", (None,))], "y", op("Branch", "x", "y", lambda x: x * 2 if x.shape[0] > 9 else -x)
    )
    model = fw.Model(net, cpu)
    for length in (20, 21, 22, 3, 30, 4, 10, 9, 1, 0):
        x = random(length)
        assert_array_equal(model(x)["y"], x * 2 if length > 9 else -x)


def test_extents_that_varied_together_may_part(cpu):
    net = network([spec("a", (None, 1)), spec("b", (None,))], "y", op("Add", "a b", "y", ops.add))
    model = fw.Model(net, cpu)
    for rows, columns in ((2, 2), (3, 3), (4, 4), (4, 7), (9, 2), (1, 5)):
        a, b = random(rows, 1), random(columns)
        assert_array_equal(model(a, b)["y"], a + b)


def test_plans_are_bounded_share_weights_and_keep_their_bits(cpu, monkeypatch):
    monkeypatch.setattr(engine, "MAX_STEPS", 4)
    model = fw.Model(sequence_network(), cpu)
    first = [run_length(model, length) for length in range(2, 30)]
    steps = model._running[0]._steps.values()
    assert len(steps) == 4
    weights = {id(b.data) for step in steps for b in step.program.buffers if b.data is not None}
    assert len(weights) == 1
    for length, expected in enumerate(first, 2):
        assert_array_equal(run_length(model, length), expected)


def test_a_later_shape_past_the_size_limit_is_refused(cpu):
    net = network([spec("a", (None, 1)), spec("b", (None,))], "y", op("Add", "a b", "y", ops.add))
    model = fw.Model(net, cpu)
    for length in (2, 3, 4):
        model(random(length, 1), random(length))
    with pytest.raises(fw.ModelError, match="limit"):
        model(random(50_000, 1), random(50_000))


def test_extents_agree_with_integers():
    rng = pyrandom.Random(0)
    functions = [operator.add, operator.sub, operator.mul, extent.smaller, extent.larger]

    def expression(depth):
        if depth == 0:
            leaf = rng.choice(["a", "b", rng.randint(-5, 9)])
            return lambda values: values.get(leaf, leaf)
        left, right = expression(depth - 1), expression(rng.randrange(depth))
        if rng.random() < 0.5:
            function = rng.choice([operator.floordiv, operator.floordiv, operator.mod])
            divisor = rng.choice([2, 3, 4, -2, "a"])
            return lambda values: function(left(values), values.get(divisor, divisor))
        function = rng.choice(functions)
        return lambda values: function(left(values), right(values))

    hints = {"a": 7, "b": 12}
    for _ in range(1500):
        function = expression(4)
        symbolic = function({name: extent.symbol(name, hint) for name, hint in hints.items()})
        restored = extent.from_json(extent.to_json(symbolic), hints)
        values = {"a": rng.randint(1, 50), "b": rng.randint(1, 50)}
        assert extent.evaluate(symbolic, values) == function(values)
        assert extent.evaluate(restored, values) == function(values)


def test_strides_fold_into_one_division():
    size = extent.symbol("h", 100)
    for _ in range(5):
        size = (size + 1) // 2
    assert repr(size).count("//") == 1
    assert [extent.evaluate(size, {"h": h}) for h in (1, 32, 33)] == [1, 1, 2]


def test_numpy_integers_are_extents():
    assert extent.evaluate(extent.symbol("n", 3) * np.int64(2) + np.int32(1), {"n": 5}) == 11
