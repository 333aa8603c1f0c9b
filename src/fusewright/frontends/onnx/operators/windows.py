"""Convolutions and pools. Each works channels-last, between transposes that a rewrite cancels."""

from collections.abc import Sequence
from itertools import product as combinations
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, ceil_div, larger
from fusewright.frontends.onnx.operators import quantised
from fusewright.frontends.onnx.operators.movement import positions
from fusewright.frontends.onnx.operators.reductions import widened
from fusewright.frontends.onnx.registry import Flag, Ints, Node, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.shapes import extents, integers
from fusewright.graph.tensor import Tensor

AutoPad: TypeAlias = Literal["", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Widths: TypeAlias = list[tuple[Extent, Extent]]

_MOST_TAPS = 1 << 12  # For operators that spell out each tap.


def channels_last(x: Tensor) -> Tensor:
    return ops.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return ops.moveaxis(x, -1, 1)


def _per_axis(values: Ints, rank: int) -> list[int]:
    if values and (len(values) != rank or min(values) < 1):
        raise ModelError(f"{list(values)} must be {rank} positive numbers")
    return list(values or [1] * rank)


def _spans(size: Sequence[Extent], dilations: Ints) -> list[Extent]:
    return [(n - 1) * d + 1 for n, d in zip(size, dilations, strict=True)]


def _explicit(pads: Ints, rank: int) -> Widths:
    pads = pads or [0] * 2 * rank
    if len(pads) != 2 * rank or any(abs(width) >= 1 << 30 for width in pads):
        raise ModelError(f"pads {list(pads)} do not fit {rank} axes")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _split(total: Extent, extra_last: bool) -> tuple[Extent, Extent]:
    small, large = total // 2, total - total // 2
    return (small, large) if extra_last else (large, small)


def geometry(
    x: Tensor, size: Sequence[Extent], auto_pad: AutoPad, pads: Ints, strides: Ints, dilations: Ints
) -> dict[str, Any]:
    """The stride, dilation and padding of a window over a channels-first tensor."""
    rank = x.ndim - 2
    strides, dilations = _per_axis(strides, rank), _per_axis(dilations, rank)
    widths = _explicit(() if auto_pad == "VALID" else pads, rank)
    if auto_pad.startswith("SAME"):
        widths = [
            _split(larger((ceil_div(n, step) - 1) * step + span - n, 0), auto_pad == "SAME_UPPER")
            for n, step, span in zip(x.shape[2:], strides, _spans(size, dilations), strict=True)
        ]
    return {"stride": strides, "dilation": dilations, "padding": widths}


def _filter_geometry(x: Tensor, w: Tensor, kernel_shape: Ints, *how: Any) -> dict[str, Any]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ModelError(f"kernel_shape {list(kernel_shape)} differs from the weights' shape")
    options = geometry(x, w.shape[2:], *how)
    spans = _spans(w.shape[2:], options["dilation"])
    for n, span, (before, after) in zip(x.shape[2:], spans, options["padding"], strict=True):
        if n + before + after < span:
            raise ModelError("the input is smaller than the window")
    return options


@lowers("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    options = _filter_geometry(x, w, kernel_shape, auto_pad, pads, strides, dilations)
    y = quantised.float_conv(x, w, groups=group, **options)
    return channels_first(ops.astype(y if bias is None else y + bias.reshape(w.shape[0]), x.dtype))


@lowers("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    options = _filter_geometry(x, w, kernel_shape, auto_pad, pads, strides, dilations)
    return channels_first(quantised.integer_conv(x, w, x_zero, w_zero, groups=group, **options))


@lowers("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    options = _filter_geometry(x, w, kernel_shape, auto_pad, pads, strides, dilations)
    total = quantised.integer_conv(x, w, x_zero, w_zero, groups=group, **options)
    total = total if bias is None else total + bias
    return channels_first(quantised.requantize(total, x_scale, w_scale, y_scale, y_zero))


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank, window = x.ndim - 2, w.shape[2:]
    strides, dilations = _per_axis(strides, rank), _per_axis(dilations, rank)
    axes = zip(
        x.shape[2:], strides, _spans(window, dilations), output_padding or [0] * rank, strict=True
    )
    whole = [(n - 1) * step + span + extra for n, step, span, extra in axes]
    widths = _explicit(() if auto_pad == "VALID" else pads, rank)
    size = [n - before - after for n, (before, after) in zip(whole, widths, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        size = [*output_shape[-rank:]] or [n * s for n, s in zip(x.shape[2:], strides, strict=True)]
        widths = [
            _split(max(have - want, 0), auto_pad == "SAME_UPPER")
            for have, want in zip(whole, size, strict=True)
        ]
    grouped = w.reshape(group, w.shape[0] // group, *w.shape[1:])
    filters = ops.moveaxis(grouped, 1, -1).reshape(-1, *window, w.shape[0] // group)
    crops = [before for before, _ in widths]
    y = ops.conv_transpose(channels_last(x), filters, size, strides, crops, dilations, group)
    return channels_first(ops.astype(y if bias is None else y + bias.reshape(y.shape[-1]), x.dtype))


def _pool_geometry(
    x: Tensor, size: Ints, ceil_mode: int, *how: Any
) -> tuple[dict[str, Any], Widths]:
    """Also the declared padding, which leaves out what rounding the output's size up adds."""
    options = geometry(x, size, *how)
    declared = options["padding"]
    options["padding"] = []
    axes = zip(
        x.shape[2:], options["stride"], _spans(size, options["dilation"]), declared, strict=True
    )
    for n, step, span, (before, after) in axes:
        room = n + before + after - span
        if ceil_mode:
            last = ceil_div(room, step)
            last = last - 1 if last * step >= n + before else last  # It would start in the padding.
            after = last * step + span - n - before
        elif -step < room < 0:  # ONNX Runtime rounds towards zero, which leaves one short window.
            after = after - room
        options["padding"].append((before, after))
    return {"size": size, **options}, declared


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
    node: Node,
) -> Tensors:
    options, _ = _pool_geometry(x, kernel_shape, ceil_mode, auto_pad, pads, strides, dilations)
    y = channels_first(ops.max_pool(channels_last(x), **options))
    return [y, _winners(x, y, options, bool(storage_order))] if node.wants(1) else [y]


def _taps(size: Ints) -> list[tuple[int, ...]]:
    if prod(size) > _MOST_TAPS:
        raise ModelError(f"the window {list(size)} has more than {_MOST_TAPS} taps")
    return list(combinations(*map(range, size)))


def _winners(x: Tensor, y: Tensor, options: dict[str, Any], column_major: bool) -> Tensor:
    """The flat index of the first element in each window that equals its maximum."""
    axes = range(2, x.ndim)
    number = positions(x.shape, 0) * x.shape[1] + positions(x.shape, 1)
    for axis in reversed(axes) if column_major else axes:
        number = number * x.shape[axis] + positions(x.shape, axis)
    widths = [(0, 0), (0, 0), *options["padding"]]
    values, numbers = ops.pad(x, widths), ops.pad(number, widths, value=-1)
    winner = ops.constant(-1)
    for tap in reversed(_taps(options["size"])):
        steps = zip(tap, options["dilation"], options["stride"], y.shape[2:], strict=True)
        key = (..., *(slice(t * d, t * d + n * s, s) for t, d, s, n in steps))
        winner = ops.where((values[key] == y) & (numbers[key] >= 0), numbers[key], winner)
    return winner


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    options, given = _pool_geometry(x, kernel_shape, ceil_mode, auto_pad, pads, strides, dilations)
    counted = given if count_include_pad else None
    return channels_first(ops.average_pool(channels_last(x), counted=counted, **options))


@lowers("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    options, _ = _pool_geometry(x, kernel_shape, ceil_mode, auto_pad, pads, strides, dilations)
    total, _ = ops.sum_pool(abs(widened(channels_last(x))) ** float(p), **options)
    return channels_first(total ** (1 / p))


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(x: Tensor, *, node: Node) -> Tensor:
    reduction = ops.max if node.kind == "GlobalMaxPool" else ops.mean
    return channels_first(reduction(channels_last(x), range(1, x.ndim - 1), keepdims=True))


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return ops.sum(abs(widened(x)) ** float(p), range(2, x.ndim), keepdims=True) ** (1 / p)


@lowers("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """A transposed convolution whose filters each place one tap."""
    size, block = extents(image_shape), integers(block_shape)
    rank, taps = len(size), len(_taps(block))
    strides, dilations = _per_axis(strides, rank), _per_axis(dilations, rank)
    widths = _explicit(pads, rank)
    axes = zip(size, widths, _spans(block, dilations), strides, strict=True)
    cells = [(n + before + after - span) // step + 1 for n, (before, after), span, step in axes]
    batch, channels = x.shape[0], x.shape[1] // taps
    columns = channels_last(x.reshape(batch * channels, taps, *cells))
    filters = np.eye(taps, dtype=x.dtype).reshape(1, *block, taps)
    crops = [before for before, _ in widths]
    image = ops.conv_transpose(columns, filters, size, strides, crops, dilations)
    return image.reshape(batch, channels, *size)
