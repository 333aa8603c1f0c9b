"""Quantisation, and products that keep quantised operands in integers.

`DequantizeLinear` returns a float tensor that remembers its integers. A product that is handed one
multiplies those instead, so QDQ models keep their weights packed and use integer arithmetic.
"""

from typing import Any

from fusewright.core.dtypes import F32, I8, I16, I32, INTEGER_RANGES, U8, DType
from fusewright.core.errors import ModelError
from fusewright.frontends.onnx.files import to_dtype
from fusewright.frontends.onnx.operators.movement import along
from fusewright.frontends.onnx.registry import MICROSOFT, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.lang import maths
from fusewright.lang.values import Value, cast, select


class Dequantized(Tensor):
    """`(integers - zero) * scale` of bytes. `axis` is None where one scale serves the tensor."""

    __slots__ = ("axis", "integers", "scale", "zero")

    def __init__(
        self, real: Tensor, integers: Tensor, scale: Tensor, zero: Tensor | None, axis: int | None
    ) -> None:
        super().__init__(real.op, real.inputs, real.shape, real.dtype)
        shape = () if axis is None else (-1,)
        self.integers, self.axis = integers, axis
        self.scale = ops.astype(scale, F32).reshape(shape)
        self.zero = None if zero is None else zero.reshape(shape)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, shaped to broadcast over `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return ops.take(parameter, ops.arange(x.shape[axis]) // block_size, axis)
    if parameter.shape != (x.shape[axis],):
        raise ModelError(f"{parameter} does not hold one value for each index of axis {axis}")
    return along(parameter, axis, x.ndim)


def _saturate(real: Value, zero: Any, dtype: DType) -> Value:
    low, high = INTEGER_RANGES[dtype]
    whole = maths.round_half_even(real) + zero
    return cast(select(whole > low, maths.minimum(whole, high), low), I32)


@lowers("QuantizeLinear")
@lowers("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else to_dtype(output_dtype) if output_dtype else U8
    exact = to_dtype(precision) if precision else scale.dtype if scale.dtype.kind == "f" else F32
    operands = [ops.astype(t, exact) for t in (x, _spread(scale, x, axis, block_size))]
    ratio = ops.elementwise(maths.exact_divide, *operands)
    offset = 0 if zero is None else _spread(zero, x, axis, block_size)
    return ops.elementwise(lambda v, z: _saturate(v, z, dtype), ratio, offset, dtype=dtype)


@lowers("DequantizeLinear")
@lowers("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    real = ops.elementwise(
        lambda v, z, s: cast(v - z, F32) * s,
        x,
        0 if zero is None else _spread(zero, x, axis, block_size),
        _spread(scale, x, axis, block_size),
        dtype=to_dtype(output_dtype) if output_dtype else scale.dtype,
    )
    if x.dtype not in (I8, U8) or block_size:
        return real
    return Dequantized(real, x, scale, zero, None if scale.size == 1 else axis % x.ndim)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> Tensors:
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.elementwise(
        lambda a, b: select(a == b, 1.0, maths.exact_divide(b - a, 255.0)), low, high
    )
    zero = quantize(-low, scale)
    return quantize(x, scale, zero), scale, zero


def _signed(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """Int8 values and an int32 zero point with the same difference."""
    offset = ops.constant(0) if zero is None else ops.astype(zero, I32)
    if x.dtype == U8:
        return ops.elementwise(lambda v: v - 128, x, dtype=I8), offset - 128
    return x, offset


def _is_zero(x: Tensor) -> bool:
    return x.data is not None and not x.data.any()


@lowers("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The zero points' share is added afterwards, so that the product itself is of bytes."""
    if b.ndim == 1:
        return ops.squeeze(integer_matmul(a, b[:, None], a_zero, b_zero), -1)
    if a.ndim == 1:
        return ops.squeeze(integer_matmul(a[None], b, a_zero, b_zero), -2)
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    a_zero = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    total = a @ b
    if not _is_zero(a_zero):
        total = total - a_zero * (ops.sum(b, -2, keepdims=True) - b_zero * b.shape[-2])
    return total if _is_zero(b_zero) else total - ops.sum(a, -1, keepdims=True) * b_zero


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    """`x - zero` in the narrowest type that holds it."""
    return x if _is_zero(zero) else ops.astype(x - zero, I16)


def _filters(w: Tensor, zero: Tensor | None) -> Tensor:
    w, zero = _signed(ops.moveaxis(w, 1, -1), zero)
    return _centred(w, along(zero, 0, w.ndim))


def integer_conv(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, **options: Any
) -> Tensor:
    """The operands are channels-first and the result channels-last."""
    x, x_zero = _signed(ops.moveaxis(x, 1, -1), x_zero)
    w = _filters(w, w_zero)
    if x_zero.data is None:
        return ops.conv(_centred(x, x_zero.reshape(())), w, **options)
    fill = int(x_zero.data.item())
    return ops.conv(x, w, fill=fill, **options) - ops.sum(w, range(1, w.ndim)) * fill


def requantize(
    total: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = ops.elementwise(
        lambda a, b, y: maths.exact_divide(a * b, y), a_scale, b_scale, scale, dtype=F32
    )
    return ops.elementwise(
        lambda v, f, z: _saturate(v * f, z, zero.dtype), total, factor, zero, dtype=zero.dtype
    )


@lowers("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    a_scale = a_scale[:, None] if a_scale.ndim == 1 and a.ndim > 1 else a_scale
    return requantize(integer_matmul(a, b, a_zero, b_zero), a_scale, b_scale, y_scale, y_zero)


def float_matmul(a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    columns = 0 if transposed else b.ndim - 1
    if not isinstance(b, Dequantized) or b.ndim < 2 or b.axis not in (None, columns):
        return a @ (b.transpose() if transposed else b)
    weights = b.integers.transpose() if transposed else b.integers
    if isinstance(a, Dequantized) and a.axis is None:
        return integer_matmul(a.integers, weights, a.zero, b.zero) * (a.scale * b.scale)
    return (a @ _centred(*_signed(weights, b.zero))) * b.scale


def float_conv(x: Tensor, w: Tensor, **options: Any) -> Tensor:
    """The operands are channels-first and the result channels-last."""
    if not isinstance(w, Dequantized) or w.axis not in (None, 0):
        return ops.conv(ops.moveaxis(x, 1, -1), ops.moveaxis(w, 1, -1), **options)
    if isinstance(x, Dequantized) and x.axis is None:
        return integer_conv(x.integers, w.integers, x.zero, w.zero, **options) * (x.scale * w.scale)
    return ops.conv(ops.moveaxis(x, 1, -1), _filters(w.integers, w.zero), **options) * w.scale
