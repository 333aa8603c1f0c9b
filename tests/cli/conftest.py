from pathlib import Path

import pytest
from support.onnx_files import dense


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dense.onnx").write_bytes(dense())
