"""The benchmark's architectures against PyTorch. `FUSEWRIGHT_EXPORTS` names the folder of exports.

`python -m benchmarks.architectures FOLDER NAME...` writes them, with the reference's results.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from support.onnx_models import assert_close, build, load, random

from fusewright.frontends.onnx import read
from fusewright.graph import primitives as p
from fusewright.graph.network import inline
from fusewright.graph.rewrites import optimize
from fusewright.graph.tensor import Graph, placeholder, topological_order

FOLDER = os.environ.get("FUSEWRIGHT_EXPORTS")
EXPORTS = sorted(Path(FOLDER).glob("*_b1*.onnx")) if FOLDER else []

if EXPORTS:

    @pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
    def test_an_export_matches_pytorch(path, device):
        with np.load(path.with_suffix(".npz")) as saved, load(path, device) as model:
            assert_close(model.run([saved["x"]]), [saved["y"]], 1e-3)
            assert not model.plan().host_steps


def test_a_cnn_keeps_only_the_transpose_of_its_input():
    model = build(
        """(float[1,3,16,16] x) => (float[1,16] y) {
        a = Conv<pads=[1,1,1,1]>(x, w) b = BatchNormalization(a, v, v, v, v) c = PRelu(b, slope)
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) e = Resize<mode="linear">(d, , twice)
        f = Concat<axis=1>(c, e) g, h = Split<axis=1, num_outputs=2>(f) i = Pad(g, pads)
        j = Conv<group=8>(i, depthwise) k = GlobalAveragePool(h) l = Sigmoid(k) m = Mul(j, l)
        n = InstanceNormalization(m, v, v) o = ConvTranspose<strides=[2,2]>(n, up)
        q = ReduceMean<keepdims=0>(o, spatial) y = Softmax(q) }""",
        w=random(8, 3, 3, 3),
        v=abs(random(8)),
        slope=random(8, 1, 1),
        twice=np.float32([1, 1, 2, 2]),
        pads=[0, 0, 1, 1] * 2,
        depthwise=random(8, 1, 3, 3),
        up=random(8, 16, 2, 2),
        spatial=[2, 3],
    )
    x = placeholder("x", (1, 3, 16, 16), np.dtype("f4"))
    graph = optimize(Graph([x], {"y": inline(read(model.SerializeToString()), [x])[0]}))
    order = topological_order(graph.results)
    # Interleaving a transposed convolution's phases leaves the channels last.
    moving = [t for t in order if isinstance(t.op, p.Transpose) and t.op.order[-1] != t.ndim - 1]
    assert [t.inputs[0].op for t in moving] == [x.op]
