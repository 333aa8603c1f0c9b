"""`fw.fuse`, and what shaders and kernels fuse with."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusewright as fw
from fusewright import maths, ops
from fusewright.execution import stages


def check(function, device, arrays, expected, kernels):
    fused = fw.fuse(function, device=device)
    results = fused(*arrays)
    for found, wanted in zip(
        *[x if isinstance(x, tuple) else (x,) for x in (results, expected)], strict=True
    ):
        assert_allclose(found, wanted, 1e-4, 1e-5)
    if device != "numpy":
        assert len(fused.plan(*arrays).kernels) == kernels
    return fused


def test_a_diamond_with_two_outputs_is_one_kernel(device, random):
    def function(x, w):
        y = ops.matmul(x, w) + 1
        return y * ops.sigmoid(y), (y > 0).astype(np.int32)

    x, w = random(5, 8), random(8, 12)
    y = x @ w + 1
    check(function, device, [x, w], (y / (1 + np.exp(-y)), y > 0), kernels=1)


def test_the_plan_names_operations_and_says_why_groups_end(random):
    w = random(8, 3, 3, 4)

    @fw.fuse(device="cpu")
    def network(x):
        y = ops.max_pool(ops.relu(ops.conv(x, w, padding="same") * x[..., :1]), 2)
        return ops.softmax(ops.resize(y, (8, 8)).reshape(8, -1))

    x = random(1, 8, 8, 4)
    assert_allclose(network(x), network.on("numpy")(x), 1e-3, 1e-7)
    first, *_, last = network.plan(x).kernels
    assert {"conv", "mul", "relu"} <= set(first.operators) and "outputs" not in first.boundary
    assert "softmax" in last.operators and "outputs" in last.boundary


def test_results_keep_their_structure_and_keywords_specialise(random):
    fused = fw.fuse(
        lambda x, gain, *, n=1: {"parts": ops.split(x, [n] * (4 // n), 0), "all": x * gain}, "cpu"
    )
    x = random(4)
    assert [len(fused(x, 2.0, n=n)["parts"]) for n in (1, 2, 1)] == [4, 2, 4]
    assert_array_equal(fused(x, 3.0)["all"], x * 3)
    assert fw.fuse(lambda x: [x[i] for i in range(x.shape[0])], "numpy")([1, 2, 3]) == [1, 2, 3]


def test_device_arrays_stay_on_the_device(device, random):
    fused, x = fw.fuse(lambda x: x * 2), random(3, 5)
    resident, out = fw.to_device(x, device), fw.to_device(0 * x, device)
    for _ in range(2):
        assert fused(resident, out=out) is out
    assert_array_equal(fused(out).numpy(), 4 * x)


def test_one_function_follows_its_arrays_from_device_to_device(random):
    fused, x = fw.fuse(lambda x: x + 1), random(4)
    for name in ("cpu", "numpy", "cpu"):
        assert fused(fw.to_device(x, name)).device.startswith(name)


@fw.kernel
def soft_clip(k, x, limit, out):
    with k.threads(out.shape) as at:
        y = k.variable(x[at])
        with k.when(abs(y.value) > limit):
            y.value = limit * maths.tanh(y.value)
        out[at] = y.value + at[-1]


def test_elementwise_shaders_and_kernels_join_a_convolution(device, random):
    w, bias = random(6, 1, 1, 3), random(2, 4)
    scale = fw.Shader(
        "for (int i = 0; i < 2; i++) value_0 = value_0 * $gain$ + $bias[gid.z]$;",
        parameters={"gain": 2.0}, objects={"bias": bias},
    )  # fmt: skip
    link = fw.Shader("out_value = in_value * in2_value + (FLT4)(1, 2, 3, Y_COORD);")
    x, gate = random(2, 4, 5, 3), random(1, 4, 5, 1)
    lanes = np.stack([np.full((4, 1), n) for n in (1, 2, 3)] + [np.arange(4)[:, None]], -1)
    y = (4 * x @ w[:, 0, 0].T + 3 * bias.ravel()[:6]) * gate + lanes[..., [0, 1, 2, 3, 0, 1]]
    expected = np.where(abs(y) > 2, 2 * np.tanh(y), y) + np.arange(6)
    check(
        lambda x, g: soft_clip(link(scale(ops.conv(x, w)), g), 2.0), device, [x, gate], expected, 1
    )


def test_shaders_that_mix_channels_fuse_with_each_other(device, random):
    turn = fw.Shader("value_0 = value_0.yzwx;")
    grey = fw.Shader("value_0 = vec4(dot(value_0, value_1));")
    x = random(1, 2, 3, 7)
    padded = np.pad(x, [(0, 0)] * 3 + [(0, 1)]).reshape(1, 2, 3, 2, 4)
    dots = (np.roll(padded, -1, -1) * padded).sum(-1).repeat(4, -1)[..., :7]
    check(lambda x: grey(turn(x), x), device, [x], dots, kernels=1)


PRODUCERS = {
    "automatic": """value_0 = vec4(0); shared float unused_by_others[2];
        for (int i = 0; i <= gid.x; i++) value_0 += $input_data_0[i, gid.y, gid.z]$;""",
    "in_place": """vec4 acc = vec4(0);
        for (int i = 0; i <= gid.x; i++) acc += $input_data_0[i, gid.y, gid.z]$;
        $inplace_update:acc$ $output_data_0[gid.x, gid.y, gid.z] = acc$;""",
    "linear": """MAIN_FUNCTION($0) { int X = GLOBAL_ID_0, Y = GLOBAL_ID_1, S = GLOBAL_ID_2;
        FLT4 acc = INIT_FLT4(0);
        for (int i = 0; i <= X; i++) acc += args.src.Read(i, Y, S);
        args.dst.WriteLinear(acc + 0.0f, args.dst.GetAddress(X, Y, S)); }""",
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_shader_with_its_own_kernel_takes_prologues_and_epilogues(device, random, producer):
    running_sum, halve = fw.Shader(PRODUCERS[producer]), fw.Shader("value_0 *= 0.5;")

    def function(x):
        total = running_sum(halve(x))
        return total, halve(total) + x

    x = random(2, 3, 5, 6)
    total = np.cumsum(x / 2, 2)
    check(function, device, [x], (total, total / 2 + x), kernels=1)


def test_what_a_shader_leaves_unwritten_is_zero_inside_a_graph_too(device, random):
    sparse = fw.Shader("if (value_0.x > 0.0) $output_data_1[gid.x, 0, 0] = value_0$;")
    x = random(6, 4)
    check(lambda x: sparse(x)[1] + 1, device, [x], x * (x[:, :1] > 0) + 1, kernels=4)


def test_settings_reach_a_fused_shader_and_uniforms_do_not_compile(random, monkeypatch):
    shader = fw.Shader(
        "value_0 = value_0 * $gain$ + $w[0]$;", parameters={"gain": 2.0}, objects={"w": np.ones(4)}
    )
    fused, x = fw.fuse(lambda x: shader(x) + 1, "cpu"), random(4)
    assert_allclose(fused(x), 2 * x + 2, 1e-5)
    shader.set(w=np.zeros(4))
    assert_allclose(fused(x), 2 * x + 1, 1e-5)
    monkeypatch.setattr(stages.Stage, "__init__", None)
    for gain in (3.0, 4.0):
        shader.set(gain=gain)
        assert_allclose(fused(x), gain * x + 1, 1e-5)
        assert_allclose(fused(fw.to_device(x, "cpu")).numpy(), gain * x + 1, 1e-5)


def test_misuse_is_an_error(random):
    for call, message in [
        (lambda: fw.fuse(lambda x: x if x[0] > 0 else -x)(random(2)), "use ops.where"),
        (lambda: fw.fuse(lambda x: None)(random(2)), "not None"),
        (lambda: fw.fuse(lambda x, w: x)(random(2), w=random(2)), "hashable"),
        (lambda: fw.fuse(lambda x, y: x + y)(random(2), random(3)), "do not broadcast"),
        (lambda: fw.fuse(lambda x: x)("text"), "array of numbers"),
        (lambda: fw.fuse(3), "expected a function"),
        (lambda: fw.fuse(abs, precision="fp8"), "unknown precision"),
    ]:
        with pytest.raises(fw.Error, match=message):
            call()


def test_a_fused_shader_follows_changing_shapes(random):
    shift = fw.Shader("value_0 = $input_data_0[input_data_0_w - 1 - gid.x, 0, gid.z]$;")
    fused = fw.fuse(lambda x: shift(x) * 2, "cpu")
    for rows in (2, 3, 4, 5, 3):
        x = random(rows, 5)
        assert_array_equal(fused(x), 2 * x[::-1])


@fw.kernel(outputs=lambda x: x, workgroup=4)
def copy_and_leave(k, x, out):
    i = k.thread_index
    with k.loop(2) as step:
        with k.when(step == 1):
            k.return_()
        out[i] = x[i]


def test_a_kernel_that_returns_early_still_reports_a_bad_index(device, random):
    fused = fw.fuse(lambda x, at: copy_and_leave(ops.take(x, at, 0)), device=device)
    x = random(6)
    assert_array_equal(fused(x, np.int32([5, 0, 2, 1])), x[[5, 0, 2, 1]])
    with pytest.raises(fw.InputError, match="out of range"):
        fused(x, np.int32([5, 0, 6, 1]))
