"""The code on the toolkit's pages, which asserts its own results."""

import re
from pathlib import Path

import pytest

import fusewright as fw

DOCS = Path(__file__).parents[2] / "docs"


def code_of(page):
    return "".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("page", ["custom-kernels.md", "kernel-language.md", "shaders.md"])
def test_the_examples_are_right(page, device, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DEVICE", device)
    assert "assert " in code_of(page)
    exec(compile(code_of(page), page, "exec"), {})


@pytest.mark.parametrize("kept", [0, 1])
def test_the_tutorial_s_product_races_without_either_barrier(kept, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DEVICE", "numpy")
    before, between, after = code_of("custom-kernels.md").split("k.barrier()")
    calls = ["k.barrier()" if position == kept else "pass" for position in (0, 1)]
    with pytest.raises(fw.KernelError, match=r"tutorial:\d+: .*race"):
        exec(compile(before + calls[0] + between + calls[1] + after, "tutorial", "exec"), {})


def test_the_table_of_operations_names_real_ones():
    table = (DOCS / "custom-kernels.md").read_text().split("| Group |")[1].split("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) <= set(fw.ops.__all__)
