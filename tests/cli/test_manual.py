"""The manual's `python` and `sh` blocks run, in order, beside the files that they name."""

import re
import shlex
from pathlib import Path

import pytest
from support.command import fusewright

PAGES = [
    "models",
    "devices",
    "precision",
    "cli",
    "export",
    "batch-jobs",
    "limits",
    "onnxruntime",
    "litert",
]


@pytest.mark.parametrize("page", PAGES)
def test_the_page_runs(page, corpus, cpu, request):
    text = (request.config.rootpath / "docs" / f"{page}.md").read_text("utf-8")
    for name in ("selfie_segmentation.tflite", "silero_vad.onnx", "astronaut.png"):
        Path(name).symlink_to(corpus(name).resolve())
    blocks, names = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL), {}
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                fusewright(*shlex.split(line)[1:])
