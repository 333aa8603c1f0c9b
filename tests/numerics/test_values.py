"""Simplification never changes a value: random expressions, built twice, against NumPy."""

import operator
import random

import numpy as np
import pytest

from fusewright.core.dtypes import BOOL, F16, F32, I8, I32, I64, U8, U32
from fusewright.lang import affine, maths
from fusewright.lang.formula import evaluate_step
from fusewright.lang.indexing import flatten, reshape_coords, unflatten
from fusewright.lang.values import cast, const, iota, join, leaf, select, splat, substitute, walk

SAMPLES = 64
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def value_of(root, leaves):
    """[samples, lanes]. Every step must lie within the bounds that it claims."""
    known = dict(leaves)
    for value in walk([root]):
        if value in known:
            continue
        args = [np.broadcast_to(known[arg], (SAMPLES, arg.width)) for arg in value.args]
        with np.errstate(all="ignore"):
            if value.op == "iota":
                result = np.arange(value.width, dtype=I32)
            elif value.op == "join":
                result = np.concatenate(args, -1)
            elif value.op == "slice":
                result = args[0][:, value.data : value.data + value.width]
            else:
                result = evaluate_step(value, args)
        known[value] = result
        if value.dtype.kind in "iu":
            assert value.low <= int(result.min()) <= int(result.max()) <= value.high, value
    return np.broadcast_to(known[root], (SAMPLES, root.width))


def assert_same(value, want, leaves):
    got = value_of(value, leaves)
    np.testing.assert_array_equal(*np.broadcast_arrays(got, want), err_msg=repr(value)[:2000])


def indices(rng, seed):
    """Leaves with bounds, and samples that include both ends."""
    leaves = {}
    for number in range(4):
        low, high = rng.choice([0, 0, 0, -3, 2]), rng.choice([3, 7, 15, 31, 48, 200])
        samples = np.random.default_rng([seed, number]).integers(low, high + 1, (SAMPLES, 1))
        samples[:2, 0] = low, high
        leaves[leaf(f"i{number}", I32, bounds=(low, high))] = samples.astype(I32)
    return leaves


def index_step(rng, pool):
    (a, x), (b, y) = rng.choice(pool[-6:]), rng.choice(pool)
    n = rng.choice([1, 2, 3, 4, 4, 6, 7, 8, 8, 12, 16, 32])
    match rng.randrange(14):
        case 0 | 1 | 2:
            return a * n + b, x * n + y
        case 3:
            return a - b - n, x - y - n
        case 4 | 5:
            return a // n, x // n
        case 6 | 7:
            return a % n, x % n
        case 8:
            return rng.choice(
                [(maths.minimum(a, b), np.minimum(x, y)), (maths.maximum(a, n), np.maximum(x, n))]
            )
        case 9:
            compare = rng.choice(COMPARISONS)
            return select(compare(a, b + n), a, b), np.where(compare(x, y + n), x, y)
        case 10:
            return a * b, x * y
        case 11:
            return rng.choice(
                [(a // (abs(b) + 1), x // (abs(y) + 1)), (a % (abs(b) + 1), x % (abs(y) + 1))]
            )
        case 12:
            return a // n * n + a % n + b, x + y
    return rng.choice(
        [(a >> 2, x >> 2), (a << 1, x << 1), (a & n, x & n), (a ^ b, x ^ y), (a | n, x | n)]
    )


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_index_arithmetic(first):
    for seed in range(first, first + 200):
        rng = random.Random(seed)
        leaves = indices(rng, seed)
        pool = [(iota(4), np.arange(4)[None])] * (seed % 2)
        pool += [(value, samples.astype(I64)) for value, samples in leaves.items()]
        for _ in range(12):
            value, want = index_step(rng, pool)
            if max(-value.low, value.high) < 1 << 15:
                pool.append((value, want))
        for value, want in pool[-4:]:
            assert_same(value, want, leaves)
            assert_same(value < 9, want < 9, leaves)
            factor = affine.known_factor(value)
            assert not (want % factor if factor else want).any(), value
            if value.width == 4:
                assert_same(value[1:3], np.broadcast_to(want, (SAMPLES, 4))[:, 1:3], leaves)
                if (start := affine.first_lane(value)) is not None:
                    assert_same(start, want - np.arange(4), leaves)
        value, want = pool[-1]
        name, samples = next(iter(leaves.items()))
        fixed = substitute(value, {name: const(int(samples[5, 0]))})
        assert (
            value_of(fixed, leaves)[5] == np.broadcast_to(want, (SAMPLES, want.shape[1]))[5]
        ).all()


def wrapping_step(rng, pool, dtype):
    (a, x), (b, y) = rng.choice(pool[-4:]), rng.choice(pool)
    match rng.randrange(6):
        case 0 | 1:
            op = rng.choice(
                [
                    operator.add,
                    operator.sub,
                    operator.mul,
                    operator.and_,
                    operator.or_,
                    operator.xor,
                ]
            )
            return op(a, b), op(x, y)
        case 2:
            op = rng.choice([operator.floordiv, operator.mod])
            return select(b == 0, 0, op(a, b)), np.where(y == 0, dtype.type(0), op(x, y))
        case 3:
            compare = rng.choice(COMPARISONS)
            return select(compare(a, b), a, b), np.where(compare(x, y), x, y)
        case 4:
            narrow = rng.choice([I8, U8, U32, I32, I64, BOOL])
            return cast(cast(a, narrow), dtype), x.astype(narrow).astype(dtype)
    count = rng.randrange(32)
    return rng.choice([
        (a >> count, x >> count), (a << count, x << count), (abs(a), abs(x)), (-a, -x), (~a, ~x),
        (maths.minimum(a, b), np.minimum(x, y)), (maths.maximum(a, b), np.maximum(x, y)),
    ])  # fmt: skip


@pytest.mark.parametrize("dtype", [I32, U32, I64], ids=str)
def test_integers_wrap(dtype):
    info = np.iinfo(dtype)
    edges = np.array([info.min, info.min + 1, info.max, info.max - 1, 0, 1, 2, 255], dtype)
    for seed in range(300):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        options = [
            *edges,
            *numbers.integers(info.min, info.max, 8, dtype),
            *np.arange(-4, 0).astype(dtype),
        ]
        leaves = {leaf(name, dtype): numbers.choice(options, (SAMPLES, 1)) for name in "ab"}
        pool = [(const(n), np.full((1, 1), n)) for n in numbers.choice(options, 3)]
        pool += leaves.items()
        with np.errstate(all="ignore"):
            for _ in range(8):
                pool.append(wrapping_step(rng, pool, dtype))
        for value, want in pool[-3:]:
            assert_same(value, want, leaves)


def test_floats_keep_nan_infinity_and_rounding():
    options = np.array([0, 1, -1, 0.5, 3, 1e-8, 70000, 2049, np.inf, -np.inf, np.nan], F32)
    steps = [
        *((op, op) for op in (operator.add, operator.sub, operator.mul, operator.truediv)),
        (maths.minimum, np.minimum),
        (maths.maximum, np.maximum),
        (lambda a, b: select(a == a, a, b), lambda x, y: np.where(x == x, x, y)),
        (lambda a, b: select(~(a < b), a, b), lambda x, y: np.where(~(x < y), x, y)),
        (lambda a, b: cast(cast(a, F16), F32), lambda x, y: x.astype(F16).astype(F32)),
    ]
    for seed in range(300):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        leaves = {leaf(name, F32): numbers.choice(options, (SAMPLES, 1)) for name in "ab"}
        pool = [
            *((const(n), np.full((1, 1), n)) for n in numbers.choice(options, 3)),
            *leaves.items(),
        ]
        with np.errstate(all="ignore"):
            for traced, plain in rng.choices(steps, k=5):
                (a, x), (b, y) = rng.choices(pool, k=2)
                pool.append((traced(a, b), plain(x, y)))
                assert_same(*pool[-1], leaves)


def test_lanes_survive_joining_and_slicing():
    for seed in range(200):
        rng = random.Random(seed)
        dtype = rng.choice([I32, F32])
        samples = np.random.default_rng(seed).integers(-99, 99, (SAMPLES, 8)).astype(dtype)
        leaves = {leaf("v", dtype, 8): samples}
        pool = [*leaves.items(), (cast(iota(4), dtype), np.tile(np.arange(4), (SAMPLES, 1)))]
        for _ in range(6):
            (a, x), (b, y) = rng.choices(pool, k=2)
            start = rng.randrange(a.width)
            part = slice(start, rng.randrange(start, a.width) + 1, rng.choice([1, 1, 2]))
            value, want = rng.choice([
                (join([a, b]), np.concatenate([x, y], -1)),
                (a[part], x[:, part]),
                (a * 3 + b[0], x * 3 + y[:, :1]),
                (select(a < b[-1], a, 1), np.where(x < y[:, -1:], x, 1)),
            ])  # fmt: skip
            pool.append((splat(value, want.shape[1]), want))
            assert_same(*pool[-1], leaves)


def test_reshaped_coordinates_name_the_same_element():
    for seed in range(200):
        rng = random.Random(seed)
        primes = rng.choices([1, 2, 2, 2, 3, 5], k=6)

        def shape(rng=rng, primes=primes):
            extents = [1] * rng.randrange(1, 5)
            for prime in primes:
                extents[rng.randrange(len(extents))] *= prime
            return extents

        old, new, size = shape(), shape(), int(np.prod(primes))
        index = leaf("i", I32, bounds=(0, size - 1))
        leaves = {index: np.random.default_rng(seed).integers(size, size=(SAMPLES, 1), dtype=I32)}
        coords = reshape_coords(unflatten(index, old), old, new)
        for coord, want in zip(coords, np.unravel_index(leaves[index], new), strict=True):
            assert_same(coord, want, leaves)
        assert_same(flatten(coords, new), leaves[index], leaves)
