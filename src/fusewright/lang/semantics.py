"""What each elementwise operation means, as NumPy code.

Constant folding, the graph evaluator and the checking interpreter all read this one table.
Operands share a dtype. Integers wrap. `min` and `max` propagate NaN. Integer `div` and `mod` only
ever see non-negative operands and a divisor above zero; `lang.values` builds the signed forms.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.core.dtypes import F64, I8, I16, I32, I64, U8, U32, U64, DType, HostArray


def _divide(a: HostArray, b: HostArray) -> Any:
    return a / b if a.dtype.kind == "f" else a // b


def _fma(a: HostArray, b: HostArray, c: HostArray) -> Any:
    return a * b + c


def _erf(x: HostArray) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x.astype(F64)), x.dtype)


def _multiply_high(a: HostArray, b: HostArray) -> Any:
    wide = I64 if a.dtype == I32 else U64
    return ((a.astype(wide) * b.astype(wide)) >> 32).astype(a.dtype)


def _dot(left: DType, right: DType) -> Callable[..., Any]:
    def dot(a: HostArray, b: HostArray, total: HostArray) -> Any:
        for shift in range(0, 32, 8 * left.itemsize):
            x, y = (a >> shift).astype(left), (b >> shift).astype(right)
            total = total + x.astype(I32) * y.astype(I32)
        return total

    return dot


def _leading_zeros(x: HostArray) -> Any:
    return (32 - np.frexp(x.astype(U32).astype(F64))[1]).astype(x.dtype)


def convert(x: HostArray, dtype: DType) -> HostArray:
    """`cast`: floats round to nearest even, or towards zero into integers; integers wrap."""
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8:
        x = x.astype(I64)
    return x.astype(dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "mod": np.fmod,
    "fma": _fma,  # Fused or not, as the device prefers.
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,  # Counts are below the type's width.
    "shr": np.right_shift,  # Arithmetic for signed types.
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "mulhi": _multiply_high,  # The top half of a 32 x 32-bit product.
    "dot4": _dot(I8, I8),  # The products of the elements packed in two int32, plus a third.
    "dot4u": _dot(U8, I8),
    "dot2": _dot(I16, I16),
    "clz": _leading_zeros,  # Of a 32-bit integer.
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,  # Ties to even.
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "quotient": np.divide,  # Float division, correctly rounded; `div` may be two ulps off.
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "pow": np.power,  # As C's.
    "sin": np.sin,
    "cos": np.cos,
    "atan2": np.arctan2,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "rough_silu": lambda x: x / (1 + np.exp(-x)),  # These two may be as coarse as half precision.
    "rough_gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "isnan": np.isnan,
}

PREDICATES = frozenset({"lt", "le", "eq", "ne", "isnan"})
