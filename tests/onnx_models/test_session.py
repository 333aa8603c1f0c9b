"""The drop-in for ONNX Runtime: each script runs against both."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import build, random

import fusewright as fw
import fusewright.onnxruntime

X, N = random(2, 3), np.array([4, 5])


@pytest.fixture(params=[onnxruntime, fusewright.onnxruntime], ids=["theirs", "ours"])
def ort(request, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DEVICE", "numpy")
    return request.param


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    text = """(float[batch,3] x, int64[?] n) => (float[batch,3] y, int64[?] m) {
        y = Mul(x, w) m = Neg(n) }"""
    model = build(text, w=np.float32(2))
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 3
    onnx.helper.set_model_props(model, {"characters": "a\nb"})
    path = tmp_path_factory.mktemp("session") / "model.onnx"
    onnx.save(model, path)
    return path


def test_a_typical_script(ort, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert "CPUExecutionProvider" in ort.get_available_providers()
    for source in (path, str(path), path.read_bytes()):
        session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        assert session.get_providers()[-1] == "CPUExecutionProvider"
        y, m = session.run(None, {"n": N, "x": X}, ort.RunOptions())
        np.testing.assert_array_equal(y, 2 * X)
        np.testing.assert_array_equal(m, -N)
    m, y = session.run(["m", "y"], {"x": [[1, 2, 3]], "n": [7]})
    assert (m.tolist(), y.tolist(), y.dtype) == ([-7], [[2, 4, 6]], np.float32)


def test_descriptions(ort, path):
    session = ort.InferenceSession(path)
    assert [(a.name, a.type, a.shape) for a in session.get_inputs() + session.get_outputs()] == [
        ("x", "tensor(float)", ["batch", 3]),
        ("n", "tensor(int64)", [None]),
        ("y", "tensor(float)", ["batch", 3]),
        ("m", "tensor(int64)", [None]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.description) == ("maker", "g", "about")
    assert (meta.version, meta.custom_metadata_map) == (3, {"characters": "a\nb"})


def test_binding_on_the_host(ort, path):
    session = ort.InferenceSession(path)
    binding, y = session.io_binding(), np.zeros_like(X)
    n = ort.OrtValue.ortvalue_from_numpy(N)
    binding.bind_cpu_input("x", X)
    binding.bind_input("n", n.device_name(), 0, np.int64, n.shape(), n.data_ptr())
    binding.bind_output("m")
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], -N)
    np.testing.assert_array_equal(y, 2 * X)
    assert binding.get_outputs()[0].data_type() == "tensor(int64)"


def test_binding_on_a_device(device, path):
    ort = fusewright.onnxruntime
    session = ort.InferenceSession(path, device=device)
    x, n, y, m = (ort.OrtValue(fw.to_device(a, device)) for a in (X, N, 0 * X, 0 * N))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_input("n", n)
    binding.bind_ortvalue_output("y", y)
    binding.bind_ortvalue_output("m", m)
    for scale in (1, 3):
        x.update_inplace(scale * X)
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y.numpy(), 2 * (scale * X))
    binding.clear_binding_outputs()
    binding.bind_output("m", "gpu")
    session.run_with_iobinding(binding)
    [result] = binding.get_outputs()
    assert isinstance(result.array, fw.Array)
    np.testing.assert_array_equal(result.numpy(), -N)


def test_running_in_the_background(path):
    results = queue.Queue()
    session = fw.InferenceSession(path, device="numpy")
    session.run_async(["m"], {"x": X, "n": N}, lambda *given: results.put(given), "mine")
    [m], data, error = results.get(timeout=60)
    assert (m.tolist(), data, error) == ([-4, -5], "mine", "")


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"x": X}, "inputs are"),
        (None, {"x": X, "n": N, "other": N}, "inputs are"),
        (["z"], {"x": X, "n": N}, "outputs are"),
        (None, {"x": X.T, "n": N}, "'x'"),
        (None, {"x": X, "n": X[0]}, "'n'"),
        (None, {"x": [["a"]], "n": N}, "'x'"),
    ],
)
def test_bad_calls_are_named(path, names, feed, message):
    with pytest.raises(fw.Error, match=message):
        fw.InferenceSession(path, device="numpy").run(names, feed)


def test_a_bare_address_is_refused(path):
    binding = fw.InferenceSession(path, device="numpy").io_binding()
    with pytest.raises(fw.Error, match="from_dlpack"):
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
