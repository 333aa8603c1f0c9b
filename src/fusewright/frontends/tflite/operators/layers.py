"""Convolutions, dense layers, pooling, normalisation and resizing, in real numbers.

A product's geometry is a `Product`, which the integer rules share.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from fusewright.core.dtypes import F32
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.core.extent import Extent, larger
from fusewright.frontends.tflite.operators.arithmetic import activate
from fusewright.frontends.tflite.quantization import Stored, dequantize
from fusewright.frontends.tflite.registry import Ints, lowers
from fusewright.frontends.tflite.structure import Node
from fusewright.graph import ops
from fusewright.graph.ops.resampling import Alignment
from fusewright.graph.tensor import Tensor


def padding_name(padding: int) -> Literal["same", "valid"]:
    if padding not in (0, 1):
        raise ModelError(f"padding {padding} is neither SAME nor VALID")
    return "valid" if padding else "same"


@dataclass(frozen=True)
class Product:
    """`apply(x, weights, fill=, dtype=)` has output channels last; weights have them on `axis`."""

    apply: Callable[..., Tensor]
    axis: int = 0


def real_product(product: Product, x: Tensor, weights: Stored) -> Tensor:
    """Quantised weights stay packed: their scale applies to the result."""
    if x.dtype.kind != "f":
        raise UnsupportedError(f"an input of {x.dtype} needs quantisation parameters")
    w, info = weights.tensor, weights.info
    if not info.is_quantized:
        return product.apply(x, w)
    found = info.quantization
    assert found is not None
    if found.zero_points.any() or (len(found.scales) > 1 and found.axis != product.axis % w.ndim):
        return product.apply(x, dequantize(w, info))
    return product.apply(x, w) * weights.per_channel(product.axis)[0]


def layer(
    product: Product, x: Stored, weights: Stored, bias: Stored | None, activation: int, node: Node
) -> Tensor:
    if x.info.is_quantized and weights.info.is_quantized and node.output.is_quantized:
        from fusewright.frontends.tflite.operators.integer_layers import integer_layer

        return integer_layer(product, x, weights, bias, activation, node)
    y = real_product(product, real(x), weights)
    return activate(y if bias is None else y + channel_vector(real(bias), y), activation)


def real(x: Stored) -> Tensor:
    quantized = x.info.quantization is not None and x.tensor.dtype.kind != "f"
    return dequantize(x.tensor, x.info) if quantized else x.tensor


def channel_vector(bias: Tensor, y: Tensor) -> Tensor:
    if bias.size != y.shape[-1]:
        raise ModelError(f"a bias of {list(bias.shape)} does not fit {y.shape[-1]} channels")
    return ops.reshape(bias, [-1])


@lowers("CONV_2D", "DEPTHWISE_CONV_2D")
def conv_2d(
    x: Stored,
    weights: Stored,
    bias: Stored | None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: int,
    node: Node,
) -> Tensor:
    window: dict[str, Any] = {
        "stride": (stride_h, stride_w),
        "dilation": (dilation_h_factor, dilation_w_factor),
        "padding": padding_name(padding),
    }

    def grouped(x: Tensor, w: Tensor, **options: Any) -> Tensor:
        return ops.conv(x, w, groups=int(x.shape[-1] // w.shape[-1]), **window, **options)

    def depthwise(x: Tensor, w: Tensor, **options: Any) -> Tensor:
        return ops.depthwise_conv(x, ops.squeeze(w, 0), **window, **options)

    product = Product(grouped) if node.kind == "CONV_2D" else Product(depthwise, axis=3)
    return layer(product, x, weights, bias, fused_activation_function, node)


def _transposed(
    x: Tensor,
    w: Tensor,
    size: Sequence[Extent],
    stride: Sequence[int],
    padding: int,
    dilation: Sequence[int],
    **options: Any,
) -> Tensor:
    """The crop is the padding of the forward convolution, from `size` to the input."""
    before: list[Extent] = []
    for extent, taps, step, gap in zip(size, w.shape[1:-1], stride, dilation, strict=True):
        span = (taps - 1) * gap + 1
        count = (extent + step - (1 if padding_name(padding) == "same" else span)) // step
        before.append(larger((count - 1) * step + span - extent, 0) // 2)
    return ops.conv_transpose(x, w, size, stride, before, dilation, **options)


@lowers("TRANSPOSE_CONV")
def transpose_conv(
    shape: Ints,
    weights: Stored,
    x: Stored,
    bias: Stored | None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int,
    node: Node,
) -> Tensor:
    _, height, width, _ = shape
    geometry = {"size": (height, width), "stride": (stride_h, stride_w), "dilation": (1, 1)}
    product = Product(partial(_transposed, padding=padding, **geometry))  # type: ignore[arg-type]
    return layer(product, x, weights, bias, fused_activation_function, node)


def custom_integers(node: Node, count: int) -> tuple[int, ...]:
    """MediaPipe's operators store a C struct as their options."""
    if len(node.custom_options) < 4 * count:
        raise ModelError("the custom options are too short")
    return struct.unpack_from(f"<{count}i", node.custom_options)


@lowers("Convolution2DTransposeBias")
def transpose_conv_with_bias(x: Tensor, w: Tensor, bias: Tensor, *, node: Node) -> Tensor:
    padding, stride_w, stride_h = custom_integers(node, 3)
    size, before = [], []
    for extent, taps, step in zip(x.shape[1:3], w.shape[1:3], (stride_h, stride_w), strict=True):
        same = padding_name(padding - 1) == "same"
        crop = larger(taps - (extent - 1) % step - 1, 0) if same else 0
        size.append(step * (extent - 1) + taps - crop)
        before.append(crop // 2)
    y = ops.conv_transpose(x, w, size, (stride_h, stride_w), before)
    return y + channel_vector(bias, y)


@lowers("CONV_3D", "CONV_3D_TRANSPOSE")
def conv_3d(
    first: Tensor,
    w: Tensor,
    third: Tensor | None,
    fourth: Tensor | None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: int,
    node: Node,
) -> Tensor:
    """The inputs are (x, w, bias), or for the transposed form (shape, w, x, bias)."""
    stride = stride_d, stride_h, stride_w
    dilation = dilation_d_factor, dilation_h_factor, dilation_w_factor
    if node.kind == "CONV_3D":
        filters, bias = ops.moveaxis(w, 4, 0), third
        y = ops.conv(first, filters, stride, padding_name(padding), dilation)
    elif third is None:
        raise ModelError("the input is absent")
    else:
        size, bias = [int(n) for n in first.known().ravel()[1:-1]], fourth
        y = _transposed(third, ops.moveaxis(w, 3, 0), size, stride, padding, dilation)
    return activate(y if bias is None else y + channel_vector(bias, y), fused_activation_function)


def _rows_by_weights(x: Tensor, w: Tensor, fill: int = 0, dtype: Any = None) -> Tensor:
    return ops.matmul(x, ops.transpose(w, [1, 0]), dtype)


DENSE = Product(_rows_by_weights)


@lowers("FULLY_CONNECTED")
def fully_connected(
    x: Stored,
    weights: Stored,
    bias: Stored | None,
    *,
    fused_activation_function: int,
    weights_format: int,
    keep_num_dims: bool,
    node: Node,
) -> Tensor:
    if weights_format:
        raise UnsupportedError("shuffled weights are not supported")
    _, depth = weights.tensor.shape
    rows = x if keep_num_dims else Stored(ops.reshape(x.tensor, [-1, depth]), x.info)
    return layer(DENSE, rows, weights, bias, fused_activation_function, node)


@lowers("BATCH_MATMUL")
def batch_matmul(a: Stored, b: Stored, *, adj_x: bool, adj_y: bool, node: Node) -> Tensor:
    def multiply(x: Tensor, w: Tensor, fill: int = 0, dtype: Any = None) -> Tensor:
        return ops.matmul(x, ops.moveaxis(w, -1, -2) if adj_y else w, dtype)

    left = Stored(ops.moveaxis(a.tensor, -1, -2), a.info) if adj_x else a
    return layer(Product(multiply, axis=-2 if adj_y else -1), left, b, None, 0, node)


@lowers("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool_2d(
    x: Tensor,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    fused_activation_function: int,
    node: Node,
) -> Tensor:
    window = (filter_height, filter_width), (stride_h, stride_w), padding_name(padding)
    if node.kind == "L2_POOL_2D":
        y = ops.sqrt(ops.average_pool(x * x, *window))
    else:
        y = (ops.max_pool if node.kind == "MAX_POOL_2D" else ops.average_pool)(x, *window)
    return activate(y, fused_activation_function)


@lowers("SOFTMAX")
def softmax(x: Tensor, *, beta: float) -> Tensor:
    return ops.softmax(ops.astype(x, F32) * float(beta))


@lowers("LOG_SOFTMAX")
def log_softmax(x: Tensor) -> Tensor:
    return ops.log_softmax(ops.astype(x, F32))


@lowers("L2_NORMALIZATION")
def l2_normalization(x: Tensor) -> Tensor:
    return x / ops.maximum(ops.sqrt(ops.sum(x * x, -1, keepdims=True)), 1e-6)


@lowers("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    x: Tensor, *, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    reach = min(radius, int(x.shape[-1]))
    squares = ops.reshape(x * x, [-1, x.shape[-1], 1])
    sums, _ = ops.sum_pool(squares, 2 * reach + 1, 1, reach)
    return x * ops.power(bias + alpha * ops.reshape(sums, x.shape), -float(beta))


def alignment(align_corners: bool, half_pixel_centers: bool) -> Alignment:
    if align_corners and half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers exclude each other")
    return "corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"


@lowers("RESIZE_BILINEAR")
def resize_bilinear(
    x: Tensor, size: Ints, *, align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    return ops.resize(x, size, "linear", alignment(align_corners, half_pixel_centers))
