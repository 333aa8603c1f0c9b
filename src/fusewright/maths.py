"""Functions of the values inside a `fw.kernel`. Each works lane by lane."""

from fusewright.lang.maths import (
    atan2,
    ceil,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    fold_lanes,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    power,
    round_half_away,
    round_half_even,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
)  # fmt: skip
from fusewright.lang.values import iota as lanes
from fusewright.lang.values import join, splat
from fusewright.lang.values import select as where

__all__ = [
    "atan2", "ceil", "clamp", "cos", "erf", "exp", "exp2", "expm1", "floor", "fma", "fold_lanes",
    "isnan", "join", "lanes", "log", "log1p", "log2", "maximum", "minimum", "power",
    "round_half_away", "round_half_even", "rsqrt", "sigmoid", "sin", "splat", "sqrt", "tanh",
    "trunc", "where",
]  # fmt: skip
