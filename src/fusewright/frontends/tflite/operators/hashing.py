"""Locality-sensitive hashing, whose bits come from FarmHash fingerprints. It runs on the host."""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import F32, F64, I32, I64, U8, U64, HostArray
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.frontends.tflite.registry import lowers
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor

_K1, _K2 = np.uint64(0xB492B66FBE98F273), np.uint64(0x9AE16A3B2F90404F)
_MAX_KEY_BYTES = 64


@lowers("LSH_PROJECTION", moves=True, on_host="it hashes its input's bytes")
def project(seeds: Tensor, items: Tensor, weights: Tensor | None, *, type: int) -> Tensor:
    """Each seed gives one bit: the sign of the weighted sum of the items' fingerprints."""
    functions, bits = map(int, seeds.shape)
    if type not in (1, 2) or bits > 32 or seeds.dtype != F32:
        raise ModelError("the type must be SPARSE or DENSE, with up to 32 float seeds a function")
    rows = np.ascontiguousarray(items.known()).reshape(int(items.shape[0]), -1).view(U8)
    factors = np.ones(len(rows)) if weights is None else weights.known().astype(F64)
    signs = []
    for seed in np.ascontiguousarray(seeds.known()).reshape(-1, 1).view(U8):
        keys = np.hstack([np.tile(seed, (len(rows), 1)), rows])
        signs.append(_fingerprints(keys).view(I64).astype(F64) @ factors > 0)
    if type == 2:
        return ops.constant(signs, I32)
    buckets = np.reshape(signs, (functions, bits)) @ (1 << np.arange(bits)[::-1])
    return ops.constant((buckets + (np.arange(functions) << bits)).astype(I32))


def _fingerprints(keys: HostArray) -> HostArray:
    """Of each row of four or more bytes."""
    length = keys.shape[1]
    if length > _MAX_KEY_BYTES:
        raise UnsupportedError(f"an item of more than {_MAX_KEY_BYTES - 4} bytes cannot be hashed")
    factor = _K2 + np.uint64(2 * length)

    def word(start: int, size: int = 8) -> HostArray:
        return keys[:, start:][:, :size].copy().view(f"<u{size}")[:, 0].astype(U64)

    def turn(x: HostArray, count: int) -> HostArray:
        return (x >> count) | (x << (64 - count))

    def mix(u: HostArray, v: HostArray) -> HostArray:
        a = (u ^ v) * factor
        b = (v ^ a ^ (a >> 47)) * factor
        return np.asarray((b ^ (b >> 47)) * factor)

    if length < 8:
        return mix((word(0, 4) << 3) + length, word(-4, 4))
    if length <= 16:
        a, b = word(0) + _K2, word(-8)
        return mix(turn(b, 37) * factor + a, (turn(a, 25) + b) * factor)
    a, b, c = word(0) * (_K1 if length <= 32 else _K2), word(8), word(-8) * factor
    y = turn(a + b, 43) + turn(c, 30) + word(-16) * _K2
    z = mix(y, a + turn(b + _K2, 18) + c)
    if length <= 32:
        return z
    e, f, g = word(16) * factor, word(24), (y + word(-32)) * factor
    return mix(turn(e + f, 43) + turn(g, 30) + (z + word(-24)) * factor, e + turn(f + a, 18) + g)
