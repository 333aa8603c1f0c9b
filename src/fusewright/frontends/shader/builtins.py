"""The pure built-in functions of GLSL, OpenCL C and Metal, in terms of kernel values."""

from __future__ import annotations

import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence

from fusewright.core.dtypes import BOOL, F16, F32, I32, INTEGER_RANGES, U32
from fusewright.core.errors import KernelError
from fusewright.frontends.shader.types import Type, construct, convert, lanewise, pick, type_of
from fusewright.lang import maths as m
from fusewright.lang.values import Value, apply, bitcast, cast, const, join, select, unify

Builtin = Callable[..., Value]

CONSTANTS = {
    "true": const(True), "false": const(False), "INFINITY": const(math.inf), "NAN": const(math.nan),
    "FLT_MAX": const(3.4028234663852886e38), "MAXFLOAT": const(3.4028234663852886e38),
    "FLT_MIN": const(2.0**-126), "FLT_EPSILON": const(2.0**-23), "HALF_MAX": const(65504.0),
    "INT_MAX": const(2**31 - 1), "INT_MIN": const(-(2**31)), "M_PI_F": const(math.pi),
    "M_E_F": const(math.e),
}  # fmt: skip


def _copysign(x: Value, sign: Value) -> Value:
    return select(bitcast(sign, I32) < 0, -abs(x), abs(x))


def _smoothstep(low: Value, high: Value, x: Value) -> Value:
    t = m.clamp((x - low) / (high - low), 0, 1)
    return t * t * (3 - 2 * t)


def _sinh(x: Value) -> Value:
    grown = m.expm1(abs(x))
    return _copysign(0.5 * (grown + 1 / (1 + 1 / grown)), x)


def _asinh(x: Value) -> Value:
    a = abs(x)
    near = m.log1p(a + a * a / (1 + m.sqrt(1 + a * a)))
    return _copysign(select(a > 1e9, m.log(a) + math.log(2), near), x)


def _bit_count(x: Value) -> Value:
    bits = cast(x, U32)
    bits = bits - (bits >> 1 & 0x55555555)
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return cast((bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24, I32)


def _dot(a: Value, b: Value) -> Value:
    if a.width != b.width:
        raise KernelError(f"wrong type: {type_of(a)} and {type_of(b)} have no dot product")
    return m.fold_lanes(operator.add, lanewise(operator.mul, a, b))


def _length(x: Value) -> Value:
    return m.sqrt(_dot(x, x))


def _cross(a: Value, b: Value) -> Value:
    if a.width != 3 or b.width != 3:
        raise KernelError("wrong type: 'cross' takes vectors of three")
    return pick(a, (1, 2, 0)) * pick(b, (2, 0, 1)) - pick(a, (2, 0, 1)) * pick(b, (1, 2, 0))


def _mix(a: Value, b: Value, t: Value) -> Value:
    return select(t, b, a) if t.dtype == BOOL else a * (1 - t) + b * t


def _is_set(x: Value) -> Value:
    """OpenCL reads an integer vector's top bits as a mask."""
    return cast(x, I32) < 0 if x.width > 1 and x.dtype.kind in "iu" else cast(x, BOOL)


def _reinterpret(x: Value, source: Type, wanted: Type) -> Value:
    if BOOL in (source.dtype, wanted.dtype) or (
        source.width * source.dtype.itemsize != wanted.width * wanted.dtype.itemsize
    ):
        raise KernelError(f"wrong type: the bits of a {source} are not those of a {wanted}")
    return convert(bitcast(cast(convert(x, source), source.dtype), wanted.dtype), wanted)


def _bits(dtype: object) -> Builtin:
    return lambda x: _reinterpret(x, type_of(x), Type(dtype, x.width))  # type: ignore[arg-type]


def _one(function: Builtin) -> Builtin:
    return lambda x: function(x)


# Each table maps names, separated by spaces, to a function. Its kinds are those that it takes.
_FLOAT: dict[str, Builtin] = {
    **{
        name: _one(getattr(m, name))
        for name in (
            "floor", "ceil", "trunc", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2",
            "log1p", "sin", "cos", "tanh", "erf", "isnan",
        )
    },
    "fabs": lambda x: abs(x),
    "round": m.round_half_away,
    "roundEven rint": _one(m.round_half_even),
    "fract": lambda x: x - m.floor(x),
    "mod": lambda x, y: x - y * m.floor(m.exact_divide(x, y)),
    "fmod": lambda x, y: apply("mod", x, y),
    "fmin": lambda a, b: select(m.isnan(a) | (b < a), b, a),
    "fmax": lambda a, b: select(m.isnan(a) | (b > a), b, a),
    "saturate": lambda x: m.clamp(x, 0, 1),
    "step": lambda edge, x: select(x < edge, 0.0, 1.0),
    "smoothstep": _smoothstep,
    "inversesqrt": _one(m.rsqrt),
    "recip": lambda x: 1 / x,
    "divide": lambda a, b: a / b,
    "pow powr pown": lambda x, y: m.power(x, y),
    "exp10": lambda x: m.power(10.0, x),
    "log10": lambda x: m.log(x) * math.log10(math.e),
    "tan": lambda x: m.sin(x) / m.cos(x),
    "asin": lambda x: m.atan2(x, m.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: m.atan2(m.sqrt((1 - x) * (1 + x)), x),
    "atan atan2": lambda y, x=1.0: m.atan2(y, x),
    "sinh": _sinh,
    "cosh": lambda x: 0.5 * (m.exp(x) + m.exp(-x)),
    "asinh": _asinh,
    "acosh": lambda x: m.log(x + m.sqrt(x - 1) * m.sqrt(x + 1)),
    "atanh": lambda x: 0.5 * (m.log1p(x) - m.log1p(-x)),
    "radians": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "hypot": lambda x, y: m.sqrt(x * x + y * y),
    "copysign": _copysign,
    "fma mad": m.fma,
    "isinf": lambda x: abs(x) > CONSTANTS["FLT_MAX"],
    "isfinite": lambda x: abs(x) <= CONSTANTS["FLT_MAX"],
    "normalize": lambda x: x / _length(x),
    "cross": _cross,
    "reflect": lambda ray, normal: ray - 2 * _dot(normal, ray) * normal,
}  # fmt: skip
_NUMERIC: dict[str, Builtin] = {
    "abs": lambda x: abs(x),
    "sign": lambda x: select(x > 0, cast(1, x.dtype), select(x < 0, cast(-1, x.dtype), x)),
    "min": m.minimum,
    "max": m.maximum,
    "clamp": m.clamp,
    "lessThan isless": lambda a, b: a < b,
    "lessThanEqual islessequal": lambda a, b: a <= b,
    "greaterThan isgreater": lambda a, b: a > b,
    "greaterThanEqual isgreaterequal": lambda a, b: a >= b,
    "floatBitsToInt": _bits(I32),
    "floatBitsToUint": _bits(U32),
    "intBitsToFloat uintBitsToFloat": _bits(F32),
}
_INTEGER: dict[str, Builtin] = {
    "mul24": lambda a, b: a * b,
    "mad24": lambda a, b, c: a * b + c,
    "mul_hi mulhi": m.multiply_high,
    "clz": lambda x: apply("clz", x),
    "findMSB": lambda x: 31 - cast(apply("clz", select(x < 0, ~x, x)), I32),
    "findLSB": lambda x: 31 - cast(apply("clz", x & 0 - x), I32),
    "bitCount popcount": _bit_count,
}
_ANY: dict[str, Builtin] = {
    "equal isequal": lambda a, b: a == b,
    "notEqual isnotequal": lambda a, b: a != b,
    "not": lambda x: ~cast(x, BOOL),
    "mix": _mix,
    "select": lambda a, b, test: select(_is_set(test), *unify(b, a)),
}
# Their results have another width than their arguments.
_RESHAPING: dict[str, Builtin] = {
    "dot": lambda a, b: _dot(_float(a), _float(b)),
    "length": lambda x: _length(_float(x)),
    "distance": lambda a, b: _length(lanewise(operator.sub, _float(a), _float(b))),
    "any": lambda x: m.fold_lanes(operator.or_, _is_set(x)),
    "all": lambda x: m.fold_lanes(operator.and_, _is_set(x)),
    "packHalf2x16": lambda x: _reinterpret(x, Type(F16, 2), Type(U32)),
    "unpackHalf2x16": lambda x: _reinterpret(x, Type(U32), Type(F16, 2)),
}

FUNCTIONS = {
    name: (kinds, function)
    for kinds, table in (
        ("f", _FLOAT), ("fiu", _NUMERIC), ("iu", _INTEGER), ("fiub", _ANY), ("", _RESHAPING)
    )
    for names, function in table.items()
    for name in names.split()
}  # fmt: skip

_CONVERSION = re.compile(
    r"convert_(?P<to>[a-z]+[234]?)(?P<saturate>_sat)?(?P<rounding>_rt[ezpn])?|as_(?P<bits>\w+)"
    r"|(?:INIT|TO)_(?P<macro>[A-Z_]+[234]?)(?:v[234])?"
)
_ROUNDINGS = {"_rte": m.round_half_even, "_rtp": m.ceil, "_rtn": m.floor}


def _float(x: Value) -> Value:
    return convert(x, Type(F32, x.width))


def call(name: str, arguments: Sequence[Value], types: Mapping[str, Type]) -> Value | None:
    """None if there is no such function."""
    if (found := FUNCTIONS.get(re.sub("^(native|half|fast)_", "", name))) is None:
        match = _CONVERSION.fullmatch(name)
        return None if match is None else _conversion(match, arguments, types)
    kinds, function = found
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise KernelError(f"'{name}' does not take {len(arguments)} arguments") from None
    if not kinds:
        return function(*arguments)
    if kinds == "f":
        arguments = [_float(x) if x.dtype.kind in "iu" else x for x in arguments]
    for x in arguments:
        if x.dtype.kind not in kinds:
            raise KernelError(f"wrong type: '{name}' does not take {type_of(x)}")
    return lanewise(function, *arguments)


def _conversion(
    match: re.Match[str], arguments: Sequence[Value], types: Mapping[str, Type]
) -> Value | None:
    if macro := match["macro"]:
        macro = macro.replace("ACCUM_TYPE", "ACCUM_FLT4")
        wanted = types.get(macro) or types.get(macro.lower())
        return None if wanted is None else construct(wanted, arguments)
    if (wanted := types.get(match["to"] or match["bits"])) is None:
        return None
    if len(arguments) != 1:
        raise KernelError(f"'{match[0]}' takes one argument")
    [x] = arguments
    if match["bits"]:
        return _reinterpret(x, type_of(x), wanted)
    if wanted.dtype.kind in "iu" and x.dtype == F32 and match["rounding"] in _ROUNDINGS:
        x = lanewise(_ROUNDINGS[match["rounding"]], x)
    if match["saturate"] and wanted.dtype.kind in "iu" and x.dtype != BOOL:
        return convert(join([_saturate(x[lane], wanted) for lane in range(x.width)]), wanted)
    return convert(x, wanted)


def _saturate(x: Value, wanted: Type) -> Value:
    low, high = INTEGER_RANGES[wanted.dtype]
    if x.dtype != F32:
        least, most = INTEGER_RANGES[x.dtype]
        return m.clamp(x, max(low, least), min(high, most))
    inside = convert(select(x > low, x, float(low)), Type(wanted.dtype))
    return select(m.isnan(x), 0, select(x >= high, const(high, inside.dtype), inside))
