"""Forms that exporters and quantisers leave in a model."""

import numpy as np
import onnx
import pytest
from support.onnx_models import (
    assert_close,
    assert_matches,
    build,
    integers,
    load,
    random,
    reference,
)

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


GROUPED = """(float[B,T,128] x, float[B,2,P,16] k0, float[B,2,P,16] v0, int64[B,S] mask)
    => (float[B,T,64] y, float[B,2,N,16] k1, float[B,2,N,16] v1) {{
    n = ReduceSum<keepdims=0>(mask, at1) m = Sub(n, at1) last = Cast<to=6>(m)
    s = Shape(mask) t = Gather(s, one) total = Cast<to=6>(t)
    q, k, v = Split<axis=2>(x, widths)
    y, k1, v1 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, {options}>(
        {operands}, k0, v0, last, total, cos, sin) }}"""


@pytest.mark.long_tail
@pytest.mark.parametrize(
    ("operands", "options"),
    [
        ("q, k, v", "do_rotary=1"),
        ("x, , ", "do_rotary=1, rotary_interleaved=1, local_window_size=3, scale=0.5"),
    ],
)
def test_grouped_attention_follows_its_cache(device, operands, options):
    model = build(
        GROUPED.format(operands=operands, options=options),
        at1=[1],
        one=1,
        widths=[64, 32, 32],
        cos=np.cos(random(16, 8)),
        sin=np.sin(random(16, 8)),
    )
    # New tokens, cached ones, and each row's length: a prompt, steps, uneven rows, a spare cache.
    calls = [(5, 0, [5, 5]), (1, 5, [6, 6]), (1, 6, [7, 4]), (1, 7, [3, 8]), (3, 9, [7])]
    with load(model, device) as loaded:
        for count, cached, lengths in calls:
            caches = [random(len(lengths), 2, cached, 16, seed=seed) for seed in (1, 2)]
            mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
            inputs = [random(len(lengths), count, 128), *caches, mask]
            assert_close(loaded.run(inputs), reference(model, *inputs))
        with pytest.raises(fw.InputError, match="out of range"):
            loaded.run([*inputs[:3], np.ones((1, 13), np.int64)])


@pytest.mark.long_tail
@pytest.mark.parametrize("zeros", ["", ", z"])
@pytest.mark.parametrize("stored", ["UINT8", "UINT4", "INT4"])
def test_a_four_bit_embedding(device, stored, zeros):
    call = f"com.microsoft.GatherBlockQuantized<block_size=16>(table, x, s{zeros})"
    model = build(f"(int64[2,2] x) => (float[2,2,64] y) {{ y = {call} }}", s=random(5, 4))
    for name, width in (("table", 32), ("z", 2)):
        shape = [5, width if stored == "UINT8" else 2 * width]
        data = integers(np.uint8, 5, width).tobytes()
        kind = getattr(onnx.TensorProto, stored)
        model.graph.initializer.append(onnx.helper.make_tensor(name, kind, shape, data, raw=True))
    assert_matches(model, np.array([[4, 0], [-2, 1]]), device=device)


def test_group_indices_go_with_four_bit_weights_only():
    def model(bits):
        call = f"com.microsoft.MatMulNBits<K=48, N=6, block_size=16, bits={bits}>(x, w, s, , g)"
        return build(
            f"(float[3,48] x) => (float[3,6] y) {{ y = {call} }}",
            w=integers(np.uint8, 6, 3, 2 * bits),
            s=random(6, 3),
            g=np.arange(48, dtype=np.int32) % 3,
        )

    assert_matches(model(4), random(3, 48))
    with pytest.raises(fw.UnsupportedError, match="4-bit"):
        load(model(2)).run([random(3, 48)])
