"""The discrete Fourier transform as a few small matrix products.

A length of `a * b` is `b` transforms of length `a`, a rotation by twiddle factors, and `a`
transforms of length `b`. The last rotation folds into the matrices that follow it, so common
lengths take two products and nothing else. Products run on every device, and on tensor cores.
"""

from __future__ import annotations

import math

import numpy as np

from fusewright.core.dtypes import DType, HostArray, register_dtype
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor

_DIRECT_LENGTH = 128
_MAX_RADIX = 64
_MAX_FOLDED_ENTRIES = 1 << 19
_MAX_PRIME = 4096


def fft(
    real: Tensor, imaginary: Tensor | None = None, axis: int = -1, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of the transform, scaled as in NumPy."""
    parts = [ops.moveaxis(part, axis, -1) for part in (real, imaginary) if part is not None]
    length = int(parts[0].shape[-1])
    first, second = (
        ops.moveaxis(part / length if inverse else part, -1, axis)
        for part in _last_axis(parts, length, 1 if inverse else -1)
    )
    return first, second


def rfft(x: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis, without the frequencies that only mirror the others."""
    first, second = _last_axis([x], int(x.shape[-1]) // 2 + 1, -1)
    return first, second


def _last_axis(parts: list[Tensor], count: int, sign: int) -> list[Tensor]:
    *batch, length = parts[0].shape
    if length == 0:
        raise ModelError("a Fourier transform needs at least one element")
    z = ops.reshape(ops.stack(parts, -1), [-1, length, len(parts)])
    return [ops.reshape(part, [*batch, count]) for part in _transform(z, count, sign)]


def _transform(z: Tensor, count: int, sign: int) -> list[Tensor]:
    """The first `count` frequencies of [rows, length, parts], as two tensors [rows, count]."""
    rows, length, parts = z.shape[0], int(z.shape[1]), int(z.shape[2])
    dtype = register_dtype(z.dtype)

    def roots(times: HostArray, frequencies: HostArray) -> HostArray:
        return np.asarray(np.exp(sign * 2j * np.pi / length * (times * frequencies % length)))

    a = _radix(length)
    b = length // a
    if a == 1:
        factors = roots(np.arange(length)[:, None], np.arange(count))
        flat = ops.reshape(z, [rows, length * parts])
        return [flat @ matrix for matrix in _real_matrices(factors, parts, dtype)]

    # Time is t * b + u, and frequency is k + a * j.
    u, k, steps = np.arange(b), np.arange(a), -(-count // a)
    matrix = np.stack(_real_matrices(roots(k[:, None] * b, k), parts, dtype), -1)
    columns = z.reshape(rows, a, b, parts).transpose(0, 2, 1, 3).reshape(rows, b, a * parts)
    y = (columns @ matrix.reshape(a * parts, 2 * a)).reshape(rows, b, a, 2)
    if length * steps <= _MAX_FOLDED_ENTRIES:
        factors = roots(u[:, None], k[:, None, None] + a * np.arange(steps))
        y = y.transpose(2, 0, 1, 3).reshape(a, rows, 2 * b)
        results = [(y @ each).transpose(1, 2, 0) for each in _real_matrices(factors, 2, dtype)]
    else:
        twiddles = roots(u[:, None], k)
        cos, sin = twiddles.real.astype(dtype), twiddles.imag.astype(dtype)
        p, q = y[..., 0], y[..., 1]
        y = ops.stack([p * cos - q * sin, p * sin + q * cos], -1).transpose(0, 2, 1, 3)
        inner = _transform(y.reshape(rows * a, b, 2), steps, sign)
        results = [part.reshape(rows, a, steps).transpose(0, 2, 1) for part in inner]
    return [part.reshape(rows, steps * a)[:, :count] for part in results]


def _radix(length: int) -> int:
    """The length of the first transforms; 1 where a single product serves."""
    if length <= _DIRECT_LENGTH:
        return 1
    divisors = [d for d in range(2, math.isqrt(length) + 1) if length % d == 0]
    if not divisors and length > _MAX_PRIME:
        raise UnsupportedError(f"a transform's length has the prime factor {length}, over 4096")
    return max((d for d in divisors if d <= _MAX_RADIX), default=min(divisors, default=1))


def _real_matrices(factors: HostArray, parts: int, dtype: DType) -> list[HostArray]:
    """For [..., n, m] complex factors, the [..., n * parts, m] matrices that give each part."""
    *batch, n, m = factors.shape
    rows = np.stack([factors, 1j * factors][:parts], -2).reshape(*batch, n * parts, m)
    return [rows.real.astype(dtype), rows.imag.astype(dtype)]
