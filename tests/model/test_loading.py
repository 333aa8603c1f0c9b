"""Model files, the disk cache and warm starts."""

import gzip
import io
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from support import onnx_files
from support.networks import network, op, random, spec
from support.onnx_files import dense, dense_reference

import fusewright as fw
from fusewright.core import cache
from fusewright.execution import compiled
from fusewright.graph import ops


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(name, b"")
    return data.getvalue()


MISTAKES = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "web page": b"\n\n<!DOCTYPE html><html>",
    "'hand_detector.tflite'": b"\0\0" + zipped("hand_detector.tflite"),
    "PyTorch checkpoint": zipped("archive/data.pkl"),
    "damaged zip": zipped("model.onnx")[:40],
    "unpack it": gzip.compress(b"model"),
    "Keras": b"\x89HDF\r\n\x1a\n",
    "safetensors": b'\x08\x01\0\0\0\0\0\0{"weight"',
    "is empty": b"",
    "text file": b"404: Not Found",
    "an image": b"\x89PNG\r\n",
    "may be damaged": bytes(64),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_file_that_is_no_model_is_named_by_cause(cause, tmp_path):
    (tmp_path / "model.tflite").write_bytes(MISTAKES[cause])
    with pytest.raises(fw.ModelError, match=cause):
        fw.load(tmp_path / "model.tflite", "numpy")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("absent.onnx", "No such file"), ("hf://only/two", "hf://owner"), (7, "path or bytes")],
)
def test_a_source_that_cannot_be_read(source, cause):
    with pytest.raises(fw.ModelError, match=cause):
        fw.load(source)


def test_the_content_decides_the_format(tmp_path):
    (tmp_path / "model.tflite").write_bytes(dense())
    x = random(2, 8)
    assert_allclose(fw.load(tmp_path / "model.tflite", "numpy")(x)["y"], dense_reference(x), 1e-5)


def test_hugging_face_names(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(dense())
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda *names, revision: asked.append((*names, revision)) or tmp_path / "model.onnx",
    )
    assert fw.load("hf://owner/repo@v2/onnx/model.onnx", "numpy").inputs[0].name == "x"
    assert asked == [("owner/repo", "onnx/model.onnx", "v2")]


def test_external_data_comes_from_the_hub_too(tmp_path, monkeypatch):
    (remote := tmp_path / "remote" / "onnx").mkdir(parents=True)
    proto = onnx.load_from_string(dense())
    onnx.save(proto, remote / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)

    def download(repo, name, revision, local_dir=tmp_path / "links"):
        (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote.parent / name, local_dir / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *names: tmp_path / "assets")
    check_dense("hf://owner/repo/onnx/m.onnx", "numpy")


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (network([], "b", op("Neg", "b", "a", abs), op("Neg", "a", "b", abs)), "cycle"),
        (network([spec("x", (1,) * 17)], "x"), "rank 17"),
        (network([spec("x", (1 << 16, 1 << 15))], "x"), "2\\^31"),
        (network([spec("x")], "y", *[op("Abs", "x", "y", abs)] * 200_001), "200001 operators"),
    ],
)
def test_limits(net, cause):
    with pytest.raises(fw.ModelError, match=cause):
        fw.Model(net, "numpy")


def test_a_failing_operator_is_named():
    net = network([spec("x", (2, 3))], "y", op("Odd", "x", "y", lambda x: x.shape[5]))
    with pytest.raises(fw.ModelError, match=r"Odd y\(float32\[2, 3\]\): IndexError"):
        fw.Model(net, "numpy")(random(2, 3))


def test_a_long_chain_needs_no_recursion():
    chain = [op("Add", f"t{i}", f"t{i + 1}", lambda x: ops.add(x, 1)) for i in range(3000)]
    model = fw.Model(network([spec("t0", (1,))], "t3000", *chain), "numpy")
    assert model(np.zeros(1, np.float32))["t3000"] == 3000


WARM = """
import sys, numpy as np, fusewright as fw
assert "numpy" in sys.modules and "fusewright.model" not in sys.modules
model = fw.load(sys.argv[2], sys.argv[1])
print([float(model(np.ones((n, 8), np.float32))["y"].sum()) for n in (2, 3, 4, 5)])
print([name for name in ("onnx", "fusewright.graph", "fusewright.lang") if name in sys.modules])
"""


@pytest.mark.long_tail
def test_a_warm_start_reads_no_model_and_traces_nothing(runtime, python, tmp_path, empty_cache):
    (tmp_path / "model.onnx").write_bytes(dense())
    command = [*python(WARM, runtime.name), tmp_path / "model.onnx"]
    cold, warm = (subprocess.check_output(command, text=True).splitlines() for _ in range(2))
    assert "onnx" in cold[1]
    assert warm == [cold[0], "[]"]


def check_dense(source, device, seed=0):
    x = random(3, 8)
    assert_allclose(fw.load(source, device)(x)["y"], dense_reference(x, seed), 1e-4, 1e-5)


def test_nothing_stale_is_served(cpu, tmp_path, empty_cache, compiles, monkeypatch):
    path = tmp_path / "model.onnx"
    for seed in (0, 1, 0):
        path.write_bytes(dense(seed=seed))
        os.utime(path, (0, 0))
        check_dense(path, cpu, seed)
    assert len(compiles) == 2
    monkeypatch.setattr(fw, "__version__", "another")
    monkeypatch.setattr("fusewright.loading.code_version", compiled.code_version.__wrapped__)
    check_dense(path, cpu)
    assert len(compiles) == 3


def test_changed_external_weights_are_seen(cpu, tmp_path, empty_cache):
    path = tmp_path / "model.onnx"
    proto = onnx.load_from_string(dense())
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    check_dense(path, cpu)
    (tmp_path / "w.bin").write_bytes(onnx_files.dense_weights(1).tobytes())
    check_dense(path, cpu, seed=1)


def test_a_file_replaced_after_loading_changes_nothing(cpu, tmp_path, empty_cache):
    (path := tmp_path / "model.onnx").write_bytes(dense())
    fw.load(path, cpu)
    model, x = fw.load(path, cpu), random(1, 8)
    path.write_bytes(dense(seed=1))
    for copy in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(copy(x)["y"], dense_reference(x), 1e-4, 1e-5)


def test_damaged_entries_are_rebuilt(cpu, empty_cache, compiles):
    check_dense(dense(), cpu)
    entries = sorted(path for path in empty_cache.rglob("*") if path.is_file())
    contents = [path.read_bytes() for path in entries]
    for damaged in ([data[:-1] for data in contents], contents[1:] + contents[:1]):
        for path, data in zip(entries, damaged, strict=True):
            path.write_bytes(data)
        check_dense(dense(), cpu)
    assert len(compiles) == 3


def test_an_unusable_cache_costs_only_time(cpu, empty_cache):
    empty_cache.write_text("a file where the folder should be")
    check_dense(dense(), cpu)


def test_the_cache_is_private(empty_cache):
    key = cache.key("entry")
    cache.write(key, b"code")
    [folder] = empty_cache.iterdir()
    assert not (folder.stat().st_mode | (folder / key).stat().st_mode) & 0o077
    assert cache.read(key) == b"code"
    folder.chmod(0o777)
    assert cache.read(key) is None


def test_the_cache_is_bounded_and_keeps_what_is_used(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 5000)
    monkeypatch.setattr(cache, "_SWEEP_EVERY", 0)
    keys = [cache.key(str(number)) for number in range(20)]
    for age, key in enumerate(keys):
        cache.write(key, bytes(1000))
        os.utime(next(empty_cache.rglob(key)), (age, age))
        assert cache.read(keys[0])
    assert len(list(empty_cache.glob("*/*"))) == 4


def test_parallel_writers_never_show_half_an_entry(empty_cache):
    script = (
        "from fusewright.core import cache; import sys\n"
        "for _ in range(100):\n"
        "    cache.write('0' * 64, sys.argv[1].encode() * 200_000)\n"
        "    assert len(set(cache.read('0' * 64)[::999])) == 1\n"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, letter]) for letter in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(list(empty_cache.glob("*/*"))) == 1
