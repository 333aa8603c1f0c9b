"""Small .onnx files, for testing what is built on `fw.load`."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def value(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def model_bytes(nodes, inputs, outputs, **weights):
    initial = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initial)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()


def dense_weights(seed=0):
    return np.random.default_rng(seed).standard_normal((8, 5), np.float32)


def dense(shape=("batch", 8), seed=0, name="product"):
    """y = relu(x @ dense_weights(seed))"""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["p"], name),
        helper.make_node("Relu", ["p"], ["y"], "activation"),
    ]
    outputs = [value("y", [*shape[:-1], 5])]
    return model_bytes(nodes, [value("x", shape)], outputs, w=dense_weights(seed))


def dense_reference(x, seed=0):
    return np.maximum(x @ dense_weights(seed), 0)


def identity(shape, kind=TensorProto.FLOAT):
    node = helper.make_node("Identity", ["x"], ["y"])
    return model_bytes([node], [value("x", shape, kind)], [value("y", shape, kind)])
