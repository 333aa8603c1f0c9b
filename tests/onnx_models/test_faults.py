"""Small models that broke other GPU runtimes."""

import numpy as np
import pytest
from support.onnx_models import assert_matches, build, load, random

F32 = np.float32


@pytest.mark.parametrize("channels", [5, 7])
def test_transposed_convolution_with_odd_channels(device, channels):
    text = f"(float[1,{channels},3,3] x) => (float[1,1,4,4] y) {{ y = ConvTranspose(x, w) }}"
    model = build(text, w=random(channels, 1, 2, 2))
    assert_matches(model, random(1, channels, 3, 3), device=device)


def test_positions_past_2048_at_half_precision(device):
    text = """(float[1,4,1,1500] x) => (float[1,3,1,3002] y) {
        y = ConvTranspose<strides=[1,2]>(x, w) }"""
    model = build(text, w=random(4, 3, 1, 4))
    assert_matches(model, random(1, 4, 1, 1500), device=device, precision="fp16", tolerance=2e-3)


def test_zero_points_and_rounding_ties(device):
    model = build(
        """(uint8[32] q, float[6] x) => (float[32] real, int8[6] rounded) {
        real = DequantizeLinear(q, half, middle)
        rounded = QuantizeLinear(x, one, zero) }""",
        half=F32(0.5),
        middle=np.uint8(128),
        one=F32(1),
        zero=np.int8(0),
    )
    ties = np.array([0.5, -0.5, 1.5, -1.5, 2.5, -2.5], F32)
    real, rounded = load(model, device).run([np.arange(0, 256, 8).astype(np.uint8), ties])
    np.testing.assert_array_equal(real, np.arange(-64, 64, 4))
    np.testing.assert_array_equal(rounded, [0, 0, 2, -2, 2, -2])


def test_a_decomposed_layer_norm_at_half_precision(device):
    model = build(
        """(float[1,768] x) => (float[1,768] y) {
        mean = ReduceMean<axes=[-1]>(x) centred = Sub(x, mean) squares = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(squares) safe = Add(variance, epsilon)
        spread = Sqrt(safe) y = Div(centred, spread) }""",
        13,
        two=F32(2),
        epsilon=F32(1e-5),
    )
    x = np.zeros((1, 768), F32)
    x[0, 5] = 795
    assert_matches(model, x, device=device, precision="fp16", tolerance=2e-3)


def test_extreme_masks_at_half_precision(device):
    model = build("""(float[1,2,6,8] q, float[1,2,8,6] k, float[1,2,6,8] v, float[1,1,6,6] mask)
        => (float[1,2,6,8] y) {
        scores = MatMul(q, k) masked = Add(scores, mask) weights = Softmax(masked)
        y = MatMul(weights, v) }""")
    mask = np.where(np.eye(6, dtype=bool), 0, [[-np.inf]] * 3 + [[-3.4e38]] * 3).astype(F32)
    v = random(1, 2, 6, 8, seed=1)
    [y] = load(model, device, "fp16").run(
        [random(1, 2, 6, 8), random(1, 2, 8, 6), v, mask[None, None]]
    )
    np.testing.assert_allclose(y, v, atol=4e-3)


def test_tanh_and_gelu_do_not_overflow(device):
    model = build("""(float[8] x) => (float[8] t, float[8] g) {
        t = Tanh(x) g = Gelu<approximate="tanh">(x) }""")
    x = np.array([13.24, 46, 100, 1000, -13.24, -46, -100, -1000], F32)
    t, g = load(model, device).run([x])
    np.testing.assert_allclose(t, np.sign(x), atol=1e-6)
    np.testing.assert_allclose(g, np.maximum(x, 0), rtol=1e-6, atol=1e-6)


def test_powers_of_negative_bases(device):
    exponents = np.array([0, 2, 3, 1.5], F32)
    text = """(float[4,1] x, float[4] e) => (float[4,4] fixed, float[4,4] given) {
        fixed = Pow(x, c) given = Pow(x, e) }"""
    x = np.array([[-4], [-1], [0], [2]], F32)
    with np.errstate(invalid="ignore"):
        expected = x**exponents
    for result in load(build(text, c=exponents), device).run([x, exponents]):
        np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_zero_padding_before_a_max_pool_counts(device):
    text = """(float[1,3,4,4] x) => (float[1,3,3,3] y) {
        padded = Pad(x, pads) y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(padded) }"""
    model = build(text, pads=np.array([0, 0, 1, 1] * 2))
    assert_matches(model, -1 - abs(random(1, 3, 4, 4)), device=device, tolerance=0)
