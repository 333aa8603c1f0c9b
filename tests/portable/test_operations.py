"""Every operation, in every dialect, against the table that defines it."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.programs import buffer, program, threads

from fusewright.core.dtypes import F16, F32, I32, I64, U32, U64
from fusewright.lang import maths
from fusewright.lang.semantics import FUNCTIONS
from fusewright.lang.values import apply, cast, iota, select


def compute(runtime, operands, formulas, dtype, target=None):
    """One kernel, with a row of results for each formula."""
    target, count = target or runtime.target, len(operands[0])
    k, i = threads(target, count)
    x = k.buffer("x", operands[0].dtype, count * len(operands), "input")
    y = k.buffer("y", dtype, count * len(formulas), "output")
    values = [x.load(i + row * count, i < count) for row in range(len(operands))]
    for row, formula in enumerate(formulas.values()):
        y.store(i + row * count, formula(*values), i < count)
    buffers = [
        buffer("x", "input", (len(operands), count), operands[0].dtype),
        buffer("y", "output", (len(formulas), count), dtype),
    ]
    [rows] = runtime.load(program(target, buffers, [k.finish()]), {}).run([np.stack(operands)])
    return dict(zip(formulas, rows, strict=True))


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def integers(dtype, count=40):
    rng, bits = np.random.default_rng(0), 8 * dtype.itemsize
    edges = [
        sign * (1 << n) + d
        for n in (0, 16, 31, 32, bits - 1)
        for d in (-1, 0, 1)
        for sign in (1, -1)
    ]
    random = [int.from_bytes(rng.bytes(8)) >> int(rng.integers(64)) for _ in range(count)]
    numbers = edges + random + [-n for n in random[:10]]
    return np.array([n % (1 << bits) for n in numbers], f"u{dtype.itemsize}").view(dtype)


def test_float_operations(runtime):
    unary = (
        "neg abs floor ceil trunc rint sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh "
        "sigmoid erf isnan"
    )
    binary = "add sub mul div quotient mod min max pow atan2 lt le eq ne"
    formulas = {op: lambda a, b, op=op: apply(op, a) for op in unary.split()}
    formulas |= {op: lambda a, b, op=op: apply(op, a, b) for op in binary.split()}
    sizes = [1e-6, 0.01, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 13.24, 46, 100, 1000]
    a, b = pairs(np.array([0, *sizes, *np.negative(sizes)], F32))
    for op, result in compute(runtime, [a, b], formulas, F32).items():
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[op](
                *(x.astype(float) for x in ([a] if op in unary.split() else [a, b]))
            )
            expected = exact.astype(F32)
        is_exact = op in ("quotient", "mod", "rint", "floor", "ceil", "trunc")
        tolerance = 0 if is_exact else 1e-4 if op == "pow" else 1e-5
        assert_allclose(result, expected, rtol=tolerance, atol=2e-38, err_msg=op)


def test_nan_and_infinity_pass_through_activations(runtime):
    formulas = {
        "relu": lambda a, b: maths.maximum(a, 0.0),
        "relu6": lambda a, b: maths.clamp(a, 0.0, 6.0),
        "max": maths.maximum,
        "min": maths.minimum,
        "tanh": lambda a, b: maths.tanh(a),
        "sigmoid": lambda a, b: maths.sigmoid(a),
        "exp": lambda a, b: maths.exp(a),
        "isnan": lambda a, b: maths.isnan(a),
        "literal": lambda a, b: select(a < 0, -np.inf, select(a == 0, np.nan, np.inf)),
    }
    a, b = pairs(np.array([np.nan, np.inf, -np.inf, 0, 1, -3.4e38], F32))
    results = compute(runtime, [a, b], formulas, F32)
    with np.errstate(all="ignore"):
        expected = [
            np.maximum(a, 0), np.clip(a, 0, 6), np.maximum(a, b), np.minimum(a, b), np.tanh(a),
            1 / (1 + np.exp(-a)), np.exp(a), np.isnan(a),
            np.where(a < 0, -np.inf, np.where(a == 0, np.nan, np.inf)),
        ]  # fmt: skip
    for (name, result), right in zip(results.items(), expected, strict=True):
        assert_allclose(result, right, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", [I32, U32, I64, U64], ids=str)
def test_integer_operations(runtime, dtype):
    bits = 8 * dtype.itemsize
    # NumPy arrays and kernel values spell these alike.
    formulas = {
        "add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b,
        "neg": lambda a, b: -a, "abs": lambda a, b: abs(a), "not": lambda a, b: ~a,
        "bits": lambda a, b: (a & b) ^ (a | 5),
        "shl": lambda a, b: a << (b & bits - 1), "shr": lambda a, b: a >> (b & bits - 1),
        "constant shifts": lambda a, b: (a << 1) + (a >> 31) + (b << bits - 1) + (b >> bits - 7),
        "lt": lambda a, b: a < b, "le": lambda a, b: a <= b,
        "eq": lambda a, b: a == b, "ne": lambda a, b: a != b,
        "floor division": lambda a, b: a // b, "by a constant": lambda a, b: a % 1000,
        "int32": lambda a, b: a.astype(I32), "uint32": lambda a, b: a.astype(U32),
        "int8": lambda a, b: a.astype(np.int8),
    }  # fmt: skip
    a, b = pairs(integers(dtype))
    with np.errstate(all="ignore"):
        expected = {name: formula(a, b).astype(dtype) for name, formula in formulas.items()}
    for op in ("min", "max", *(("mulhi", "clz") if bits == 32 else ())):
        count = 1 if op == "clz" else 2
        formulas[op] = lambda *values, op=op, count=count: apply(op, *values[:count])
        expected[op] = FUNCTIONS[op](*(a, b)[:count])
    if dtype == I32:
        formulas["dot4"], expected["dot4"] = (
            lambda a, b: apply("dot4", a, b, a),
            FUNCTIONS["dot4"](a, b, a),
        )
    for name, result in compute(runtime, [a, b], formulas, dtype).items():
        assert_array_equal(result, expected[name], err_msg=name)


@pytest.mark.parametrize("dtype", [I64, U64], ids=str)
def test_wide_integers_convert_exactly(runtime, dtype):
    ties = np.array([(1 << 40) + (1 << 16) + d for d in (-1, 0, 1, 1 << 17)], dtype)
    x = np.concatenate([integers(dtype, 200), ties])
    floats = compute(runtime, [x], {"": lambda a: cast(a, F32)}, F32)[""]
    assert_array_equal(floats, x.astype(F32))
    floats = np.concatenate([floats[abs(floats) < 2.0**63], np.array([0.9, 7.5, 2.0**31], F32)])
    assert_array_equal(
        compute(runtime, [floats], {"": lambda a: a}, dtype)[""], floats.astype(dtype)
    )


def test_wide_integers_accumulate_in_variables(runtime):
    k, i = threads(runtime.target, 64)
    x, total = k.buffer("x", I32, 64 * 9, "input"), k.variable(np.int64(-5))
    with k.loop(9) as step:
        total.value += cast(x[i * 9 + step], I64) * cast(x[i * 9], I64)
    k.buffer("y", I64, 64, "output")[i] = total.value
    buffers = [buffer("x", "input", (64, 9), I32), buffer("y", "output", 64, I64)]
    data = np.random.default_rng(0).integers(-(1 << 29), 1 << 29, (64, 9))
    [y] = runtime.load(program(runtime.target, buffers, [k.finish()]), {}).run([data.astype(I32)])
    assert_array_equal(y, (data * data[:, :1]).sum(1) - 5)


def test_atomics(runtime):
    kinds = {
        "add": np.add, "min": np.minimum, "max": np.maximum,
        "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    }  # fmt: skip
    k, i = threads(runtime.target, 192)
    x, cells = k.buffer("x", I32, 192, "input")[i], k.buffer("cells", I32, 8, "output")
    for position, kind in enumerate(kinds):
        cells.atomic(kind, position, x)
    swapped = cells.atomic("exchange", 6, x)
    won = cells.atomic("compare_exchange", 7, i + 10, i >= 3, 7) == 7
    k.buffer("y", I32, 192, "output")[i] = swapped
    k.buffer("won", I32, 192, "output")[i] = won & (i >= 3)
    buffers = [buffer("x", "input", 192, I32), buffer("cells", "state", 8, I32)]
    buffers += [buffer(name, "output", 192, I32) for name in ("y", "won")]
    state, final = runtime.allocate(32), np.full(8, 7, I32)
    state.write(final)
    data = np.random.default_rng(0).integers(-999, 999, 192).astype(I32) | 2
    y, won = runtime.load(program(runtime.target, buffers, [k.finish()]), {"cells": state}).run(
        [data]
    )
    state.read(final)
    assert list(final[:6]) == [combine.reduce(data, initial=7) for combine in kinds.values()]
    assert sorted([*y, final[6]]) == sorted([*data, 7])
    assert list(np.flatnonzero(won)) == [final[7] - 10]


@pytest.mark.parametrize("half_type", [True, False])
def test_neighbouring_threads_store_single_halves(runtime, half_type):
    if runtime.target.is_serial:
        pytest.skip("a workgroup is one thread")
    target = replace(runtime.target, half_type=half_type and runtime.target.half_type)
    k, i = threads(target, 64)
    tile = k.shared("tile", F16, 64)
    tile[63 - i] = k.buffer("x", F32, 64, "input")[i]
    k.barrier()
    y = k.buffer("y", F16, 128, "output")
    y.store(i, tile.load(i + 1, i < 63, -np.inf))
    y.store(64 + 4 * i + iota(4), tile.load(4 * i + iota(4), i < 15, 7), i < 16)
    built = program(
        target, [buffer("x", "input", 64), buffer("y", "output", 128, F16)], [k.finish()]
    )
    assert not (target.half_type and "atomic" in built.dispatches[0].source)
    x = np.geomspace(1e-4, 6e4, 64).astype(F16)
    [result] = runtime.load(built, {}).run([x.astype(F32)])
    assert_array_equal(result, [*x[::-1][1:], -np.inf, *x[::-1][:60], 7, 7, 7, 7])


def test_a_cast_to_half_rounds(runtime):
    halves = np.arange(0, 0x7C00, 37, dtype=np.uint16).view(F16)
    ties = (halves.astype(F32) + np.nextafter(halves, F16.type(np.inf))) / 2
    x = np.concatenate(
        [ties, -ties, ties * F32.type(1.000001), [65519, 65520, -1e9, np.nan]], dtype=F32
    )
    result = compute(runtime, [x], {"": lambda a: cast(cast(a, F16), F32)}, F32)[""]
    with np.errstate(over="ignore"):
        assert_array_equal(result, x.astype(F16))


def test_gles_works_without_persistent_mapping(runtime):
    if runtime.target.dialect != "glsl":
        pytest.skip("the extension is OpenGL ES's")
    device = type(runtime)(0)
    device._extensions.discard("GL_EXT_buffer_storage")
    x = np.arange(99, dtype=F32)
    assert_array_equal(compute(device, [x], {"": lambda a: a + 1}, F32)[""], x + 1)


def test_halves_are_added_in_single_precision(runtime):
    a, b = np.array([[40000, 2048, 1], [40000, 1, 2.0**-14]], F16)
    result = compute(runtime, [a, b], {"": lambda a, b: a + b}, F32)[""]
    assert_array_equal(result, a.astype(F32) + b)
