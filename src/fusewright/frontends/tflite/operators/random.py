"""Random operators. With a seed they draw LiteRT's numbers, from a Philox 4x32-10 generator.

The generator is a variable of six words: the counter, from its lowest word, then the key.
"""

from __future__ import annotations

import math
import os

import numpy as np

from fusewright.core.dtypes import F32, I32, I64, U32, HostArray
from fusewright.core.errors import ModelError
from fusewright.frontends.tflite.registry import Ints, lowers
from fusewright.frontends.tflite.structure import Node
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.lang import maths
from fusewright.lang.values import Value, bitcast, cast, select


def _generator(node: Node) -> HostArray:
    seeds = [node.table.Seed2(), node.table.Seed()] if hasattr(node.table, "Seed2") else [0, 0]
    words = np.array(seeds).astype(I32).astype(I64).view(U32)  # LiteRT keeps 32 bits of each.
    if not words.any():
        words = np.frombuffer(os.urandom(16), U32)
    return np.concatenate([np.zeros(2, U32), words])


def _draw(memory: Tensor, blocks: int) -> Tensor:
    """The next [blocks, 4] words."""

    def philox(block: Value, lane: Value, *state: Value) -> Value:
        a, b, c, d, first, second = state
        a, b = a + cast(block, U32), b + cast(a + cast(block, U32) < a, U32)
        for _ in range(10):
            a, b, c, d = (
                maths.multiply_high(c, 0xCD9E8D57) ^ b ^ first, c * 0xCD9E8D57,
                maths.multiply_high(a, 0xD2511F53) ^ d ^ second, a * 0xD2511F53,
            )  # fmt: skip
            first, second = first + 0x9E3779B9, second + 0xBB67AE85
        return select(lane < 2, select(lane == 0, a, b), select(lane == 2, c, d))

    words = (memory[position] for position in range(6))
    return ops.elementwise(philox, ops.arange(blocks)[:, None], ops.arange(4), *words)


def _advanced(memory: Tensor, blocks: int) -> Tensor:
    low = memory[:1] + np.uint32(blocks & 0xFFFFFFFF)
    high = memory[1:2] + np.uint32(blocks >> 32) + ops.astype(low < memory[:1], U32)
    return ops.concatenate([low, high, memory[2:]])


def _unit(word: Value) -> Value:
    return bitcast((word & 0x7FFFFF) | 0x3F800000, F32) - 1


@lowers("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", memory=_generator)
def random_numbers(shape: Ints, *, memory: Tensor, node: Node) -> list[Tensor]:
    count = math.prod(shape)
    blocks = -(-count // 4)
    numbers = ops.elementwise(_unit, _draw(memory, blocks))
    if node.kind == "RANDOM_STANDARD_NORMAL":  # By Box and Muller's transform.
        pairs = numbers.reshape(2 * blocks, 2)
        radius = ops.sqrt(-2 * ops.log(ops.maximum(pairs[:, :1], 1e-7)))
        angle = 2 * math.pi * pairs[:, 1:]
        numbers = radius * ops.where(ops.arange(2) == 0, ops.sin(angle), ops.cos(angle))
    return [numbers.reshape(4 * blocks)[:count].reshape(shape), _advanced(memory, blocks)]


@lowers("MULTINOMIAL", memory=_generator)
def multinomial(logits: Tensor, count: int, *, memory: Tensor) -> list[Tensor]:
    rows, classes = map(int, logits.shape)
    if count < 0 or not classes:
        raise ModelError(f"cannot draw {count} samples from {classes} classes")
    finite = abs(logits) < math.inf
    top = ops.max(ops.where(finite, logits, -math.inf), -1, keepdims=True)
    edges = ops.cumsum(ops.where(finite, ops.exp(logits - top), 0.0))
    pairs = _draw(memory, -(-rows * count // 2)).reshape(-1, 2)[: rows * count]
    # The top 24 of the 52 bits that LiteRT puts in a float64.
    shares = ops.elementwise(
        lambda high, low: cast(((high & 0xFFFFF) << 4) | (low >> 28), F32) / (1 << 24),
        pairs[:, 0],
        pairs[:, 1],
    )
    targets = shares.reshape(rows, count) * edges[:, -1:]
    drawn = ops.sum(ops.astype(edges[:, None, :-1] <= targets[..., None], I32), -1)
    return [drawn, _advanced(memory, rows * -(-count // 4) * 4 * 512)]
