"""Formulas: small functions of scalars, traced once, then spliced into kernels or run in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from fusewright.core.dtypes import I32, DType, HostArray
from fusewright.lang import affine, semantics
from fusewright.lang.values import Operand, Value, as_value, leaf, substitute, walk


@cache
def placeholder(position: int, dtype: DType) -> Value:
    """Formulas share their placeholders, so that equal formulas have identical results."""
    return leaf(f"x{position}", dtype)


@cache
def coordinate(axis: int) -> Value:
    return leaf(f"i{axis}", I32, bounds=(0, affine.INDEX_MAX))


class Formula:
    def __init__(self, parameters: Sequence[Value], results: Sequence[Operand]) -> None:
        self.parameters = tuple(parameters)
        self.results = tuple(map(as_value, results))
        self._key = (len(self.parameters), *map(id, self.parameters + self.results))

    @staticmethod
    def trace(function: Callable[..., Any], parameters: Sequence[Value]) -> Formula:
        results = function(*parameters)
        return Formula(parameters, results if isinstance(results, tuple | list) else [results])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{self.parameters} -> {self.results}"

    @cached_property
    def steps(self) -> list[Value]:
        return walk(self.results)

    def __call__(self, *arguments: Operand) -> tuple[Value, ...]:
        bound = dict(zip(self.parameters, map(as_value, arguments), strict=True))
        return tuple(substitute(result, bound) for result in self.results)

    def evaluate(self, *arrays: HostArray) -> list[HostArray]:
        """The results on broadcast arrays. Run-time extents take their hints, and are pinned."""
        known: dict[Value, Any] = dict(zip(self.parameters, arrays, strict=True))
        with np.errstate(all="ignore"):
            for value in self.steps:
                if value not in known:
                    known[value] = evaluate_step(value, [known[arg] for arg in value.args])
        return [known[result] for result in self.results]


def evaluate_step(value: Value, args: Sequence[HostArray]) -> HostArray:
    """One operation that treats every lane alike."""
    match value.op:
        case "const":
            return np.array(value.data, value.dtype)
        case "extent":
            return np.array(int(value.data), I32)
        case "sum":
            total = np.array(value.data[1], I32)
            for arg, coefficient in zip(args, value.data[0], strict=True):
                total = total + arg * np.int32(coefficient)
            return np.asarray(total)
        case "cast":
            return semantics.convert(np.asarray(args[0]), value.dtype)
        case "bitcast":
            return np.asarray(args[0]).view(value.dtype)
        case "assume":
            return args[0]
    return np.asarray(semantics.FUNCTIONS[value.op](*args), value.dtype)
