"""Small ONNX models from text, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import fusewright as fw

onnxruntime.set_default_logger_severity(4)


def build(text, opset=21, **constants):
    """`text` is a graph in ONNX's own syntax. Further arrays become initialisers."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


def source_of(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)


def reference(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without this, x86 processors that lack VNNI saturate sums of byte products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(source_of(model), options)
    return session.run(None, {a.name: x for a, x in zip(session.get_inputs(), inputs, strict=True)})


def load(model, device="numpy", precision="fp32"):
    return fw.load(source_of(model), device, precision)


def relative_error(result, expected):
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(result - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(results, expected, tolerance=1e-4):
    """Relative L2 error for floats. Integers must be equal."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            assert relative_error(result, wanted) <= tolerance
        else:
            np.testing.assert_array_equal(result, wanted)


def assert_matches(model, *inputs, device="numpy", precision="fp32", tolerance=1e-4):
    """Compare with ONNX Runtime, and give the plan."""
    with load(model, device, precision) as loaded:
        assert_close(loaded.run(inputs), reference(model, *inputs), tolerance)
        return loaded.plan(*inputs)
