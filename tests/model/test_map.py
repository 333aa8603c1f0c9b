"""`model.map`, and the batching of graphs under it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.networks import network, op, random, spec
from support.onnx_files import dense, dense_reference

import fusewright as fw
from fusewright.graph import ops
from fusewright.samples import random_array

FUNCTIONS = {
    "flatten": lambda x: x.reshape(1, -1) @ ops.constant(random(x.size, 3)),
    "reduce all": lambda x: x - ops.mean(x),
    "reduce first": lambda x: ops.sum(x, 0, keepdims=True) + ops.max(x, -1, keepdims=True),
    "argmax": lambda x: ops.argmax(x, -1),
    "transpose": lambda x: x.transpose() + 1,
    "concat": lambda x: ops.concatenate([x, ops.constant(random(*x.shape))], -1),
    "concat first": lambda x: ops.concatenate([x, -x], 0),
    "pad": lambda x: ops.pad(x, [(1, 2)] * x.ndim),
    "pad inner": lambda x: ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 0)]),
    "shift out": lambda x: ops.reindex(x, x.shape, lambda at: [at[0] + 1, *at[1:]], fill=7),
    "slice": lambda x: x[0][..., ::-2] if x.ndim > 1 else x[0],
    "broadcast": lambda x: ops.constant(random(5, 2, *x.shape)) * x,
    "lookup": lambda x: ops.take(ops.constant(random(2, 3)), (x > 0).astype(np.int32), 0),
    "gather": lambda x: ops.take_along_axis(x, ops.top_k(x, 2)[1], -1),
    "scan": lambda x: ops.cumsum(x, 0) + ops.cumsum(x, -1),
    "norms": lambda x: ops.softmax(x) + ops.layer_norm(x) + ops.softmax(x, 0),
    "gram": lambda x: x.reshape(-1, 4).transpose() @ x.reshape(-1, 4),
    "left constant": lambda x: ops.constant(random(1, 4)) @ x.reshape(4, -1),
    "attention": lambda x: ops.attention(
        *[x.reshape(1, -1, 4)] * 2, ops.constant(random(x.size // 4, 2))
    ),
    "conv": lambda x: ops.conv(x.reshape(x.size // 4, 2, 2, 1), ops.constant(random(3, 1, 2, 1))),
}


@pytest.mark.parametrize("shape", [(1, 3, 2, 4), (2, 4), (1, 4), (4,)])
def test_every_item_is_as_if_alone(shape):
    items = [random(*shape, seed=seed) for seed in range(7)]
    for name, function in FUNCTIONS.items():
        model = fw.Model(network([spec("x", shape)], "y", op(name, "x", "y", function)), "numpy")
        for item, result in zip(items, model.map(items, batch_size=3), strict=True):
            assert_allclose(result["y"], model(item)["y"], 1e-5, 1e-5, err_msg=name, strict=True)
        assert all(model.batchers.values()), name


def test_order_with_a_fixed_batch_and_a_reused_buffer(device):
    model, rows = fw.load(dense((1, 8)), device), random(150, 8)

    def camera():
        frame = np.empty(8, np.float32)
        for row in rows:
            frame[:] = row
            yield frame

    results = np.concatenate([result["y"] for result in model.map(camera())])
    assert_allclose(results, dense_reference(rows), 1e-4, 1e-5)
    assert [batcher.size for batcher in model.batchers.values()] == [64]


def test_mixed_shapes_and_forms():
    model = fw.load(dense(), "numpy")
    items = [random(rows, 8, seed=i) for i, rows in enumerate([2] * 9 + [3, 1] + [2] * 9)]
    forms = [(x, (x,), {"x": x})[i % 3] for i, x in enumerate(items)]
    for x, result in zip(items, model.map(forms), strict=True):
        assert_allclose(result["y"], dense_reference(x), 1e-4, 1e-5)
    assert list(model.map([])) == []


def test_state_goes_from_item_to_item():
    net = network(
        [spec("x", (1,))],
        "y",
        op("Add", "total x", "total", ops.add),
        op("Read", "total", "y", lambda total: total),
        state={"total": np.zeros(1, np.float32)},
    )
    results = fw.Model(net, "numpy").map(np.ones((20, 1), np.float32))
    assert [result["y"].item() for result in results] == list(range(1, 21))


@pytest.mark.parametrize("bad", [np.int32([9]), np.float32([0])])
def test_an_error_comes_after_the_items_before_it(device, bad):
    net = network(
        [spec("i", (1,), "int32")],
        "y",
        op("Gather", "table i", "y", lambda table, i: ops.take(table, i, 0)),
        constants={"table": np.float32([5, 6, 7])},
    )
    items, seen = [np.int32([i % 3]) for i in range(10)], []
    with pytest.raises(fw.InputError):
        for result in fw.Model(net, device).map([*items, bad, *items], batch_size=4):
            seen.append(result["y"].item())
    assert_array_equal(seen, 5 + np.arange(10) % 3)


@pytest.mark.parametrize("name", ["blazeface_short.tflite", "kws_dscnn.tflite", "ultraface.onnx"])
def test_real_models(name, corpus):
    model = fw.load(corpus(name), "numpy")
    shape = tuple(extent or 1 for extent in model.inputs[0].shape)
    items = [random_array(shape, model.inputs[0].dtype, seed) for seed in range(2)]
    for item, results in zip(items, model.map(items, batch_size=2), strict=True):
        for key, expected in model(item).items():
            assert_allclose(results[key], expected, 1e-3, 1e-3)
    assert all(model.batchers.values())
