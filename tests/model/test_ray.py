"""The Ray predictor, alone and on a real local Ray that can reach nothing but loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.networks import random
from support.onnx_files import dense, dense_reference

import fusewright as fw
from fusewright.ray import Predictor


def test_columns():
    batch = {"id": np.arange(20), "features": random(20, 8)}
    result = Predictor(dense((1, 8)), inputs={"x": "features"}, device="numpy")(batch)
    assert list(result) == ["id", "y"]
    assert_allclose(result["y"], dense_reference(batch["features"]), 1e-4, 1e-5)
    with pytest.raises(fw.InputError, match="pass inputs="):
        Predictor(dense(), device="numpy")(batch)


JOB = """
import json, os, signal, sys, time
from pathlib import Path
import numpy as np, ray, fusewright as fw
from fusewright.ray import Predictor

folder = Path(sys.argv[1])

class Mortal(Predictor):
    def __call__(self, batch):
        result = super().__call__(batch)
        (folder / f"worker-{os.getpid()}").touch()
        if 100 in batch["id"] and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.1)
        return result

ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=100 << 20,
         _node_ip_address="127.0.0.1", _temp_dir=sys.argv[2])
x = np.load(folder / "x.npy")
rows = ray.data.from_items([{"id": i, "x": row} for i, row in enumerate(x)], override_num_blocks=16)
results = rows.map_batches(
    Mortal, fn_constructor_args=[fw.load(folder / "model.onnx", "cpu")], batch_size=16,
    compute=ray.data.ActorPoolStrategy(size=2),
).take_all()
(folder / "results.json").write_text(json.dumps([[int(r["id"]), r["y"].tolist()] for r in results]))
ray.shutdown()
"""


def test_a_killed_worker_loses_and_repeats_no_row(tmp_path, cpu, missing):
    isolated = [
        "unshare",
        "--map-root-user",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    if not (find_spec("ray") and shutil.which("unshare") and shutil.which("ip")):
        missing("this needs fusewright[ray], and the unshare and ip commands")
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("this machine does not allow a private network namespace")
    np.save(tmp_path / "x.npy", x := random(256, 8))
    (tmp_path / "model.onnx").write_bytes(dense((1, 8)))
    command = [*isolated, "sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable, "-c", JOB]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    # Each of Ray's processes imports thousands of modules, so they share their bytecode.
    environment |= {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode"),
    }
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths have a length limit.
        subprocess.run([*command, tmp_path, short], env=environment, check=True, timeout=400)
    ids, ys = zip(*sorted(json.loads(Path(tmp_path, "results.json").read_text())), strict=True)
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("worker-*"))) >= 2
    assert ids == tuple(range(256))
    assert_allclose(ys, dense_reference(x), 1e-4, 1e-5)
