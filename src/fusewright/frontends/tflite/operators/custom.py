"""MediaPipe's custom operators."""

from __future__ import annotations

import math
import struct

from fusewright.core.dtypes import F32, I32
from fusewright.core.errors import ModelError
from fusewright.core.extent import larger
from fusewright.frontends.tflite.operators.arithmetic import activate
from fusewright.frontends.tflite.operators.layers import check_upsampling, padding_name
from fusewright.frontends.tflite.operators.products import channel_vector
from fusewright.frontends.tflite.registry import lowers
from fusewright.frontends.tflite.structure import Node
from fusewright.graph import ops
from fusewright.graph.sampling import sample
from fusewright.graph.tensor import Tensor

_MAX_TAPS = 256


def _integers(node: Node, count: int) -> tuple[int, ...]:
    """The options are a C struct, whose enumerations of padding start at 1."""
    if len(node.custom_options) < 4 * count:
        raise ModelError("the custom options are too short")
    return struct.unpack_from(f"<{count}i", node.custom_options)


@lowers("Convolution2DTransposeBias")
def transpose_conv_with_bias(x: Tensor, w: Tensor, bias: Tensor, *, node: Node) -> Tensor:
    padding, stride_w, stride_h = _integers(node, 3)
    check_upsampling((stride_h, stride_w))
    size, before = [], []
    for extent, taps, step in zip(x.shape[1:3], w.shape[1:3], (stride_h, stride_w), strict=True):
        same = padding_name(padding - 1) == "same"
        crop = larger(taps - (extent - 1) % step - 1, 0) if same else 0
        size.append(step * (extent - 1) + taps - crop)
        before.append(crop // 2)
    y = ops.conv_transpose(x, w, size, (stride_h, stride_w), before)
    return y + channel_vector(bias, y)


def _pool_options(node: Node) -> tuple[int, tuple[int, int], tuple[int, int], int]:
    """Padding, stride, window and activation."""
    padding, stride_w, stride_h, width, height, activation = _integers(node, 6)
    if min(stride_w, stride_h, width, height) < 1 or width * height > _MAX_TAPS:
        raise ModelError(f"the window and stride must be positive, with at most {_MAX_TAPS} taps")
    return padding - 1, (stride_h, stride_w), (height, width), activation


@lowers("MaxPoolingWithArgmax2D")
def max_pool_with_argmax(x: Tensor, *, node: Node) -> list[Tensor]:
    """The index is the tap's number in the window. MediaPipe's kernel adds 0.1 to it."""
    padding, stride, window, activation = _pool_options(node)
    shape = ops.max_pool(x, window, stride, padding_name(padding)).shape
    top, left = (
        larger((count - 1) * step + size - extent, 0) // 2
        for count, step, size, extent in zip(shape[1:3], stride, window, x.shape[1:3], strict=True)
    )

    def tap(dy: int, dx: int) -> Tensor:
        return ops.reindex(
            x,
            shape,
            lambda at: [at[0], at[1] * stride[0] + dy - top, at[2] * stride[1] + dx - left, at[3]],
            fill=-math.inf,
        )

    best, index = tap(0, 0), ops.constant(0.1)
    for number in range(1, window[0] * window[1]):
        value = tap(*divmod(number, window[1]))
        best, index = ops.maximum(best, value), ops.where(value > best, number + 0.1, index)
    return [activate(best, activation), ops.broadcast_to(index, shape)]


@lowers("MaxUnpooling2D")
def max_unpool(x: Tensor, indices: Tensor, *, node: Node) -> Tensor:
    padding, stride, window, _ = _pool_options(node)
    n, height, width, depth = x.shape
    if indices.shape != x.shape:
        raise ModelError("the indices must have the shape of the values")
    if indices.dtype.kind != "f":  # TensorFlow's form: positions in an image of the result.
        size = [
            extent * step + (taps - step if padding_name(padding) == "valid" else 0)
            for extent, step, taps in zip((height, width), stride, window, strict=True)
        ]
        images = ops.broadcast_to(ops.arange(n).reshape(-1, 1, 1, 1), x.shape)
        empty = ops.full([n, size[0] * size[1] * depth], 0, x.dtype)
        filled = ops.scatter_nd(empty, ops.stack([images, indices], -1), x, wrap=False)
        return filled.reshape(n, *size, depth)
    shape = [n, height * window[0], width * window[1], depth]
    top, left = (
        larger((extent - 1) * step + taps - extent * taps, 0) // 2
        for extent, step, taps in zip((height, width), stride, window, strict=True)
    )
    rows = ops.arange(shape[1]).reshape(-1, 1, 1) + top
    columns = ops.arange(shape[2]).reshape(-1, 1) + left

    def source(tensor: Tensor, up: int, back: int) -> Tensor:
        return ops.reindex(
            tensor,
            shape,
            lambda at: [
                at[0], (at[1] + top) // stride[0] - up, (at[2] + left) // stride[1] - back, at[3]
            ],
            fill=-1,
        )  # fmt: skip

    # Where windows overlap, the last one to name a pixel wins.
    result = ops.constant(0, F32)
    for up in reversed(range(-(-window[0] // stride[0]))):
        for back in reversed(range(-(-window[1] // stride[1]))):
            dy, dx = rows % stride[0] + up * stride[0], columns % stride[1] + back * stride[1]
            named = ops.astype(source(indices, up, back), I32) == dy * window[1] + dx
            result = ops.where(named & (dx < window[1]), source(x, up, back), result)
    return result


@lowers("Resampler")
def resample(x: Tensor, warp: Tensor) -> Tensor:
    """`warp` holds an (x, y) in pixels for each output."""
    if x.ndim != 4 or warp.ndim != 4 or warp.shape[-1] != 2 or warp.shape[0] != x.shape[0]:
        raise ModelError("an image [n, h, w, c] and positions [n, h, w, 2] are needed")
    return sample(x, [warp[..., 1], warp[..., 0]])
