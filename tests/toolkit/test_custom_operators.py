"""Custom operators in TFLite files. The tutorial covers ONNX."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from support.flatbuffer import File

import fusewright as fw


def model():
    file = File()
    graph = file.main
    x = graph.input((2, 4))
    results = [graph.tensor((2, 4)) for _ in range(2)]
    options = flexbuffers.Dumps({"gain": 3.0, "unrelated": 1})
    graph.op("ScaleAndSwap", x, out=results, custom=options)
    graph.output(graph.op("ADD", *results, shape=(2, 4)))
    return file.bytes()


@fw.kernel(outputs=lambda x: [x, x])
def as_kernel(k, x, scaled, swapped, *, gain):
    with k.threads(x.shape) as (i, j):
        scaled[i, j], swapped[i, j] = x[i, j] * gain, x[i, 3 - j]


def test_a_function_a_kernel_or_a_shader_will_do(device, random):
    text = "value_1 = value_0.wzyx; value_0 *= $gain$;"
    shader, x = fw.Shader(text, parameters={"gain": 1.0}, inputs=1, outputs=2), random(2, 4)
    for implementation in (lambda x, gain=1: (x * gain, x[:, ::-1]), as_kernel, shader):
        loaded = fw.load(model(), device, custom_ops={"ScaleAndSwap": implementation})
        shader.set(gain=9.0)
        np.testing.assert_allclose(loaded.run([x])[0], 3 * x + x[:, ::-1], 1e-5, 1e-6)


@pytest.mark.parametrize(
    "implementation, message",
    [(3, "not a int"), (lambda x: x, "1 results"), (lambda x: None, "must return tensors")],
)
def test_a_bad_implementation_is_an_error(implementation, message, random):
    with pytest.raises(fw.Error, match=message):
        fw.load(model(), "numpy", custom_ops={"ScaleAndSwap": implementation})(random(2, 4))
