"""Each expansion, expanded all the way down, against NumPy in float64."""

import numpy as np
import pytest

from fusewright.core.dtypes import F32, F64, I32, U32
from fusewright.lang import semantics
from fusewright.lang.expansions import EXPANSIONS
from fusewright.lang.formula import Formula, placeholder
from fusewright.lang.values import rebuild, walk

EDGES = np.array(
    [0, 1e-40, 1e-30, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 1e9, 3e38, np.inf], F32
)
EDGES = np.concatenate([EDGES, -EDGES, np.array([np.nan], F32)])


def expand(value):
    done = {}
    for step in walk([value]):
        args = [done[arg] for arg in step.args]
        if step.op in EXPANSIONS and (step.op != "mod" or step.dtype == F32):
            done[step] = expand(EXPANSIONS[step.op](*args))
        else:
            done[step] = rebuild(step, args) if args else step
    return done[value]


def run(op, *arrays):
    parameters = [placeholder(n, array.dtype) for n, array in enumerate(arrays)]
    result = expand(EXPANSIONS[op](*parameters))
    constants = [step.data for step in walk([result]) if step.op == "const"]
    assert np.isfinite(constants).all()
    return Formula(parameters, [result]).evaluate(*arrays)[0]


def samples(seed):
    rng = np.random.default_rng(seed)
    any_bits = rng.integers(0, 1 << 32, 20000, dtype=U32).view(F32)
    ordinary = [rng.uniform(-limit, limit, 10000).astype(F32) for limit in (1, 5, 110)]
    return np.concatenate([any_bits, *ordinary])


def pairs():
    x, y = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    return np.concatenate([x, samples(1)]), np.concatenate([y, samples(2)])


def assert_within_ulps(op, arrays, ulps, absolute=0.0):
    with np.errstate(all="ignore"):
        expected = semantics.FUNCTIONS[op](*(x.astype(F64) for x in arrays)).astype(F32)
        actual = run(op, *arrays)
        allowed = ulps * np.spacing(np.abs(expected)) + absolute
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        wrong = ~(is_same | (np.abs(actual - expected) <= allowed))
    assert not wrong.any(), [x[wrong][:5] for x in (*arrays, actual, expected)]


@pytest.mark.parametrize(
    "op", ["exp", "exp2", "expm1", "log", "log2", "log1p", "sigmoid", "tanh", "erf", "rsqrt"]
)
def test_functions_are_within_a_few_ulp(op):
    assert_within_ulps(op, [np.concatenate([EDGES, samples(0)])], 3)


@pytest.mark.parametrize("op", ["sin", "cos"])
def test_angles_of_any_size(op):
    assert_within_ulps(op, [np.concatenate([EDGES, samples(0)])], 3, absolute=1e-11)


@pytest.mark.parametrize("op", ["rough_silu", "rough_gelu"])
def test_activations(op):
    assert_within_ulps(op, [np.concatenate([EDGES, samples(0)])], 5, absolute=1e-6)


@pytest.mark.parametrize("op", ["rint", "trunc", "isnan"])
def test_rounding_is_exact(op):
    x = np.concatenate([EDGES, samples(0), np.arange(-9, 9, 0.5, dtype=F32)])
    assert_within_ulps(op, [x], 0)


@pytest.mark.parametrize(("op", "ulps"), [("atan2", 3), ("mod", 0), ("quotient", 0)])
def test_functions_of_two_floats(op, ulps):
    assert_within_ulps(op, pairs(), ulps)


def test_power_follows_c():
    x, y = pairs()
    assert_within_ulps("pow", [x, y], 3 + np.minimum(np.abs(y), 300))
    assert_within_ulps("pow", [x, np.rint(y)], 3 + np.minimum(np.abs(y), 300))


@pytest.mark.parametrize("error", [-3, 3])
def test_quotient_mends_an_approximate_division(error, monkeypatch):
    monkeypatch.setitem(
        semantics.FUNCTIONS, "div", lambda a, b: a / b + error * np.spacing(np.abs(a / b))
    )
    a, b = np.random.default_rng(3).normal(size=(2, 100000)).astype(F32)
    np.testing.assert_array_equal(run("quotient", a, b), a / b)


@pytest.mark.parametrize(
    ("op", "count", "dtype"),
    [
        ("mulhi", 2, I32),
        ("mulhi", 2, U32),
        ("dot4", 3, I32),
        ("dot4u", 3, I32),
        ("dot2", 3, I32),
        ("clz", 1, I32),
    ],
)
def test_integer_operations_are_exact(op, count, dtype):
    near_powers = (2 ** np.arange(33)[:, None] - np.arange(2)).ravel().astype(dtype)
    arrays = [np.concatenate([near_powers, samples(n).view(dtype)]) for n in range(count)]
    np.testing.assert_array_equal(run(op, *arrays), semantics.FUNCTIONS[op](*arrays))
