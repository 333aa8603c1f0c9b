"""Normalisations."""

from collections.abc import Callable
from typing import Literal

from fusewright.core.dtypes import F32
from fusewright.core.extent import Extent, product
from fusewright.frontends.onnx.operators.movement import along
from fusewright.frontends.onnx.operators.reductions import widened
from fusewright.frontends.onnx.registry import Flag, Ints, Node, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor


def _over_last_axes(norm: Callable[..., Tensor], x: Tensor, axis: int, epsilon: float) -> Tensor:
    axis = ops.normalize_axis(axis, x.ndim)
    return norm(x.reshape(*x.shape[:axis], product(x.shape[axis:])), epsilon).reshape(x.shape)


def _moments(x: Tensor, axes: Ints) -> tuple[Tensor, Tensor]:
    mean = ops.mean(widened(x), axes, keepdims=True)
    return mean, ops.mean(ops.square(x - mean), axes, keepdims=True)


@lowers("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node | None = None,
) -> Tensors:
    y = _over_last_axes(ops.layer_norm, x, axis, epsilon) * scale
    y = ops.astype(y if bias is None else y + bias, x.dtype)
    if node is None or len(node.wanted) == 1:
        return [y]
    mean, variance = _moments(x, range(ops.normalize_axis(axis, x.ndim), x.ndim))
    return y, ops.astype(mean, F32), ops.astype(ops.rsqrt(variance + epsilon), F32)


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return ops.astype(_over_last_axes(ops.rms_norm, x, axis, epsilon) * scale, scale.dtype)


@lowers("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Flag = 0,
) -> Tensors:
    running = []
    if training_mode:
        found = [m.reshape(-1) for m in _moments(x, [0, *range(2, x.ndim)])]
        pairs = zip((mean, variance), found, strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
        mean, variance = found
    factor = widened(scale) / ops.sqrt(widened(variance) + epsilon)
    offset = bias - mean * factor
    channel = min(1, x.ndim - 1)
    return [x * along(factor, channel, x.ndim) + along(offset, channel, x.ndim), *running]


def _normalize_groups(x: Tensor, groups: Extent, epsilon: float) -> Tensor:
    """Works channels-last, like the convolutions on either side."""
    pixels = ops.moveaxis(x, 1, -1)
    grouped = pixels.reshape(*pixels.shape[:-1], groups, x.shape[1] // groups)
    mean, variance = _moments(grouped, [*range(1, x.ndim - 1), x.ndim])
    normal = (grouped - mean) * ops.rsqrt(variance + epsilon)
    return ops.moveaxis(normal.reshape(pixels.shape), -1, 1)


@lowers("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    # PyTorch exports a group norm at rank 3, with each group as a row.
    normal = (
        ops.layer_norm(x, epsilon) if x.ndim == 3 else _normalize_groups(x, x.shape[1], epsilon)
    )
    return normal * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@lowers("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    def per_channel(vector: Tensor) -> Tensor:  # Before opset 21 there is one value per group.
        return along(ops.tile(vector[:, None], [1, x.shape[1] // vector.size]), 1, x.ndim)

    return _normalize_groups(x, num_groups, epsilon) * per_channel(scale) + per_channel(bias)


@lowers("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    total = ops.sum(abs(x) if p == 1 else ops.square(widened(x)), axis, keepdims=True)
    return ops.where(total == 0, 0.0, x / (total if p == 1 else ops.sqrt(total)))


@lowers("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    pixels = ops.moveaxis(x, 1, -1)
    squares = ops.square(widened(pixels)).reshape(product(pixels.shape[:-1]), x.shape[1], 1)
    total, _ = ops.sum_pool(squares, size, 1, [((size - 1) // 2, size // 2)])
    return ops.moveaxis(pixels / (bias + alpha / size * total.reshape(pixels.shape)) ** beta, -1, 1)
