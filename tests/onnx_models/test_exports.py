"""Forms that exporters and quantisers leave in a model."""

import numpy as np
import pytest
from support.onnx_models import assert_matches, build, integers, load, random

import fusewright as fw

SCATTER = "(float[3,4,7] x, float{} u) => (float[3,4,7] y) {{ y = ScatterND(x, at, u) }}"


def scatter(at):
    shape = [*at.shape[:-1], *(3, 4, 7)[at.shape[-1] :]]
    return build(SCATTER.format(shape), at=at), random(3, 4, 7), random(*shape, seed=1)


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).astype(np.int64)


def scatters(plan):
    return any("scatter" in kernel.schedule for kernel in plan.kernels)


@pytest.mark.long_tail
@pytest.mark.parametrize(
    "at", [grid(range(3), range(4), [2, 3]), grid([1], [0, 3], [1, 3, 5])[0], grid([0, 1, 2])]
)
def test_an_assigned_slice_needs_no_scatter(device, at):
    assert not scatters(assert_matches(*scatter(at), device=device, tolerance=0))


@pytest.mark.parametrize(
    "at",
    [
        grid([0, 1], [0, 1, 3]),
        grid([2, 0]),
        grid([-1], [1]),
        grid([0, 1], [1, 2]).transpose(1, 0, 2).copy(),
        np.array([[0, 0], [1, 1], [2, 2]]),
    ],
)
def test_other_known_indices_are_not_taken_for_a_slice(at):
    assert_matches(*scatter(at), tolerance=0)


def test_a_slice_past_the_end_raises():
    model, *inputs = scatter(grid([2, 3]))
    with pytest.raises(fw.Error, match="out of range"):
        load(model).run(inputs)


@pytest.mark.long_tail
@pytest.mark.parametrize(("steps", "columns"), [(3, ()), (35, (24,))])
def test_a_dynamically_quantised_lstm(device, steps, columns):
    text = f"""(float[{steps},1,5] x) => (float[{steps},2,1,6] y, float[2,1,6] h, float[2,1,6] c) {{
        y, h, c = com.microsoft.DynamicQuantizeLSTM<hidden_size=6, direction="bidirectional">(
            x, w, r, b, , , , , scale, zero, scale, zero) }}"""
    model = build(
        text,
        w=integers(np.int8, 2, 5, 24, low=-63, high=63),
        r=integers(np.int8, 2, 6, 24, low=-63, high=63),
        b=random(2, 48),
        scale=(1 + abs(random(2, *columns))) / 200,
        zero=np.zeros((2, *columns), np.int8),
    )
    assert_matches(model, random(steps, 1, 5), device=device)
