"""Random tensors: a hash of the seed and each position, so that every run draws alike."""

import math
import zlib

from fusewright.core.dtypes import F32, U32, DType
from fusewright.core.extent import Shape, product
from fusewright.frontends.onnx.files import to_dtype
from fusewright.frontends.onnx.registry import Ints, Node, lowers
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.lang.values import Value, cast


def _mix(bits: Value) -> Value:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def _uniform(shape: Shape, node: Node, stream: int) -> Tensor:
    """Strictly between 0 and 1."""
    key = zlib.crc32(repr((node.attributes.get("seed", node.identity), stream)).encode())

    def draw(position: Value) -> Value:
        return (cast(_mix(_mix(cast(position, U32)) + key) >> 9, F32) + 0.5) / (1 << 23)

    return ops.elementwise(draw, ops.arange(product(shape)).reshape(shape))


def _layout(like: Tensor | None, shape: Ints, dtype: int) -> tuple[Shape, DType]:
    if like is None:
        return tuple(shape), to_dtype(dtype) if dtype else F32
    return like.shape, to_dtype(dtype) if dtype else like.dtype


@lowers("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Tensor | None = None,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Ints = (),
    node: Node,
) -> Tensor:
    extents, kind = _layout(like, shape, dtype)
    return ops.astype(low + (high - low) * _uniform(extents, node, 0), kind)


@lowers("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Tensor | None = None,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Ints = (),
    node: Node,
) -> Tensor:
    extents, kind = _layout(like, shape, dtype)
    radius = ops.sqrt(-2 * ops.log(_uniform(extents, node, 0)))
    return ops.astype(mean + scale * radius * ops.cos(math.tau * _uniform(extents, node, 1)), kind)


@lowers("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: int = 0, seed: float | None = None, node: Node) -> Tensor:
    extents, kind = _layout(chance, (), dtype)
    return ops.astype(_uniform(extents, node, 0) < chance, kind)
