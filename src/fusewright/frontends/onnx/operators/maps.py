"""Elementwise operators."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

import numpy as np

from fusewright.core.dtypes import register_dtype
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.files import to_dtype
from fusewright.frontends.onnx.registry import (
    MICROSOFT,
    Flag,
    Floats,
    Node,
    Tensors,
    call_lowering,
    lowers,
)
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.lang import affine, maths
from fusewright.lang.values import Value, apply, bitcast, cast, select, unify


def _cosine_of(v: Value) -> Value:
    return maths.sqrt((1 - v) * (1 + v))


def _with_sign_of(v: Value, size: Value) -> Value:
    return select(v < 0, -size, size)


def _half_exp(v: Value) -> Value:
    """Finite where exp itself overflows. Drivers would reorder a product of two halves."""
    return maths.exp(v - math.log(2))


def _sinh(v: Value) -> Value:
    grown = maths.expm1(abs(v))
    near = (grown + grown / (grown + 1)) / 2
    return _with_sign_of(v, select(abs(v) > 20, _half_exp(abs(v)), near))


def _cosh(v: Value) -> Value:
    return select(abs(v) > 20, _half_exp(abs(v)), (maths.exp(v) + maths.exp(-v)) / 2)


def _asinh(v: Value) -> Value:
    near = maths.log1p(abs(v) + v * v / (1 + maths.sqrt(1 + v * v)))
    return _with_sign_of(v, select(abs(v) > 1e9, maths.log(abs(v)) + math.log(2), near))


def _acosh(v: Value) -> Value:
    near = maths.log1p(v - 1 + maths.sqrt(v - 1) * maths.sqrt(v + 1))
    return select(v > 1e9, maths.log(v) + math.log(2), near)


def _of_values(function: Callable[..., Value]) -> Callable[..., Tensor]:
    return lambda *operands: ops.elementwise(function, *operands)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return a / b
    return ops.elementwise(lambda x, y: affine.truncate_divide(*unify(x, y)), a, b)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.absolute,
    "Acos": _of_values(lambda v: maths.atan2(_cosine_of(v), v)),
    "Acosh": _of_values(_acosh),
    "Asin": _of_values(lambda v: maths.atan2(v, _cosine_of(v))),
    "Asinh": _of_values(_asinh),
    "Atan": _of_values(lambda v: maths.atan2(v, 1.0)),
    "Atanh": _of_values(lambda v: (maths.log1p(v) - maths.log1p(-v)) / 2),
    "BitwiseNot": ops.invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": _of_values(_cosh),
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "HardSwish": ops.hard_swish,
    "Identity": lambda x: x,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "Neg": ops.negative,
    "Not": ops.invert,
    "Reciprocal": lambda x: 1 / x,
    "Relu": ops.relu,
    "Round": ops.rint,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": _of_values(_sinh),
    "Softplus": ops.softplus,
    "Softsign": _of_values(lambda v: v / (1 + abs(v))),
    "Sqrt": ops.sqrt,
    "Tan": _of_values(lambda v: maths.sin(v) / maths.cos(v)),
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": _divide,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Pow": ops.power,
    "PRelu": ops.leaky_relu,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}
_VARIADIC: dict[str, Callable[[Tensors], Tensor]] = {
    "Max": lambda parts: reduce(ops.maximum, parts),
    "Mean": lambda parts: reduce(ops.add, parts) / len(parts),
    "Min": lambda parts: reduce(ops.minimum, parts),
    "Sum": lambda parts: reduce(ops.add, parts),
}


@lowers(*_UNARY)
def unary(x: Tensor, *, node: Node) -> Tensor:
    return _UNARY[node.kind](x)


@lowers(*_BINARY)
def binary(a: Tensor, b: Tensor, *, node: Node) -> Tensor:
    return _BINARY[node.kind](a, b)


@lowers(*_VARIADIC)
def variadic(first: Tensor, *others: Tensor, node: Node) -> Tensor:
    return _VARIADIC[node.kind]([first, *others])


@lowers("Where")
def where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return ops.where(condition, then, otherwise)


@lowers("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return ops.astype(x, to_dtype(to))


@lowers("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return ops.astype(x, like.dtype)


@lowers("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = to_dtype(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if "f" not in (dtype.kind, x.dtype.kind):
        return ops.astype(x, dtype)
    return ops.elementwise(
        lambda v: cast(bitcast(cast(v, x.dtype), dtype), register_dtype(dtype)), x, dtype=dtype
    )


@lowers("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    bits = 8 * x.dtype.itemsize

    def shift(v: Value, by: Value) -> Value:
        safe = by & (bits - 1)
        if direction == "LEFT":
            return select(by == safe, v << safe, 0)
        return select(by == safe, v >> safe, v >> (bits - 1) >> 1)

    return ops.elementwise(shift, x, count)


@lowers("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Flag = 0) -> Tensor:
    if not fmod:
        return a % b
    if a.dtype.kind == "f":
        return ops.elementwise(lambda x, y: apply("mod", x, y), a, b)
    return a - _divide(a, b) * b


@lowers("IsInf")
def is_inf(x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    most = float(np.finfo(x.dtype).max)
    return ((x > most) & bool(detect_positive)) | ((x < -most) & bool(detect_negative))


@lowers("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    if min is not None and max is not None:
        return ops.clip(x, min.reshape(()), max.reshape(()))
    if min is not None:
        return ops.maximum(x, min.reshape(()))
    return x if max is None else ops.minimum(x, max.reshape(()))


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, alpha)


@lowers("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elementwise(lambda v: select(v > alpha, v, 0), x)


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.elementwise(lambda v: maths.clamp(alpha * v + beta, 0, 1), x)


@lowers("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return selu(x, alpha=alpha, gamma=1.0)


@lowers("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return ops.elementwise(lambda v: gamma * select(v < 0, alpha * maths.expm1(v), v), x)


@lowers("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elementwise(lambda v: select(v < 0, alpha * maths.expm1(v / alpha), v), x)


@lowers("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elementwise(lambda v: v * maths.sigmoid(alpha * v), x)


@lowers("Gelu")
@lowers("Gelu", domain=MICROSOFT)
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return ops.gelu(x, approximate == "tanh")


@lowers("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return ops.elementwise(
        lambda v: select(v < -lambd, v + bias, select(v > lambd, v - bias, 0)), x
    )


@lowers("Dropout")
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0
) -> Tensors:
    if training is not None and training.known() and (ratio is None or ratio.known()):
        raise UnsupportedError("dropout in training mode: export the model for inference")
    return x, ops.full(x.shape, True, bool)


def activation(kind: str, x: Tensor, parameters: Floats = ()) -> Tensor:
    """An operator of this module by name, with its alpha and beta."""
    attributes = dict(zip(("alpha", "beta"), parameters, strict=False))
    return call_lowering(Node("", kind, 0, attributes, (True,)), [x])[0]
