"""Extents: sizes that are constants, or expressions of sizes known only at run time.

A `Symbolic` is a polynomial over symbols, floor divisions, minima and maxima. Each symbol carries
the value it had when tracing began, its *hint*. Code may branch on a symbolic extent as if it were
an int: the hint decides, and the outcome is recorded as a `Guard`. A program serves every later
shape that passes its guards. `int(extent)` therefore pins the extent, and `hint(extent)` reads it
without a guard, for choices that affect only speed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from math import gcd
from numbers import Integral
from typing import Any, Literal, TypeAlias

# ("symbol", name, hint), or (function name, left extent, right extent).
Factor: TypeAlias = tuple[str, Any, Any]
Monomial: TypeAlias = tuple[Factor, ...]

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "min": min, "max": max}
_RELATIONS: dict[str, Callable[[int, int], bool]] = {"==": operator.eq, "<": operator.lt}


class Symbolic:
    __slots__ = ("_text", "hint", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: repr(term[0])))
        self.hint = self._evaluate(None)
        self._text = " + ".join(_term_text(*term) for term in self.terms.items())

    def _evaluate(self, values: Mapping[str, int] | None) -> int:
        total = 0
        for monomial, term in self.terms.items():
            for kind, a, b in monomial:
                if kind == "symbol":
                    term *= b if values is None else values[a]
                elif values is None:
                    term *= _FUNCTIONS[kind](hint(a), hint(b))
                else:
                    term *= _FUNCTIONS[kind](evaluate(a, values), evaluate(b, values))
            total += term
        return total

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __add__(self, other: Extent) -> Extent:
        if not isinstance(other, Symbolic | Integral):
            return NotImplemented
        terms = dict(self.terms)
        for monomial, coefficient in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _polynomial(terms)

    def __mul__(self, other: Extent) -> Extent:
        if not isinstance(other, Symbolic | Integral):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right, key=repr))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other if isinstance(other, Symbolic | Integral) else NotImplemented

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _divide(self, other) if isinstance(other, Symbolic | Integral) else NotImplemented

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _divide(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbolic | Integral):
            return NotImplemented
        right: Any = other
        return same(self, right) or _decide(self - right, "==")

    def __lt__(self, other: Extent) -> bool:
        if not isinstance(other, Symbolic | Integral):
            return NotImplemented
        return _decide(self - other, "<")

    def __gt__(self, other: Extent) -> bool:
        if not isinstance(other, Symbolic | Integral):
            return NotImplemented
        return _decide(other - self, "<")

    def __le__(self, other: Extent) -> bool:
        return not self > other if isinstance(other, Symbolic | Integral) else NotImplemented

    def __ge__(self, other: Extent) -> bool:
        return not self < other if isinstance(other, Symbolic | Integral) else NotImplemented

    def __bool__(self) -> bool:
        return not _decide(self, "==")

    def __index__(self) -> int:
        _decide(self - self.hint, "==")
        return self.hint


Extent: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Extent, ...]


@dataclass(frozen=True)
class Guard:
    """While tracing, `extent <relation> 0` came out as `outcome`."""

    extent: Extent
    relation: Literal["==", "<"]
    outcome: bool

    def holds(self, values: Mapping[str, int]) -> bool:
        try:
            return _RELATIONS[self.relation](evaluate(self.extent, values), 0) == self.outcome
        except ZeroDivisionError:
            return False


_guards: ContextVar[dict[str, Guard] | None] = ContextVar("guards", default=None)


@contextmanager
def recording_guards() -> Iterator[dict[str, Guard]]:
    guards: dict[str, Guard] = {}
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def symbol(name: str, hint: int) -> Symbolic:
    return Symbolic({(("symbol", name, hint),): 1})


def hint(extent: Extent) -> int:
    return extent.hint if isinstance(extent, Symbolic) else extent


def evaluate(extent: Extent, values: Mapping[str, int]) -> int:
    return extent._evaluate(values) if isinstance(extent, Symbolic) else extent


def same(a: Extent, b: Extent) -> bool:
    """Whether two extents are equal for every value of their symbols. Records no guard."""
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return repr(a) == repr(b)
    return a == b


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def product(extents: Iterable[Extent]) -> Extent:
    total: Extent = 1
    for extent in extents:
        total = total * extent
    return total


def ceil_div(a: Extent, b: Extent) -> Extent:
    return (a + b - 1) // b


def smaller(a: Extent, b: Extent) -> Extent:
    return _extremum("min", a, b)


def larger(a: Extent, b: Extent) -> Extent:
    return _extremum("max", a, b)


def known_factor(extent: Extent) -> int:
    """The largest number known to divide the extent."""
    return reduce(gcd, _terms(extent).values(), 0)


def to_json(extent: Extent) -> Any:
    """A number, a symbol's name, or a list of a function's name and its operands."""
    if not isinstance(extent, Symbolic):
        return int(extent)
    terms = []
    for monomial, coefficient in extent.terms.items():
        factors: list[Any] = [coefficient] if coefficient != 1 or not monomial else []
        factors += [a if f == "symbol" else [f, to_json(a), to_json(b)] for f, a, b in monomial]
        terms.append(["*", *factors] if len(factors) > 1 else factors[0])
    return ["+", *terms] if len(terms) > 1 else terms[0]


def from_json(tree: Any, hints: Mapping[str, int]) -> Extent:
    if type(tree) is int:
        return tree
    if isinstance(tree, str):
        return symbol(tree, hints[tree])
    name, *operands = tree
    functions: dict[str, Callable[[Any, Any], Extent]] = {
        "+": operator.add, "*": operator.mul, "//": operator.floordiv, "min": smaller, "max": larger
    }  # fmt: skip
    return reduce(functions[name], (from_json(operand, hints) for operand in operands))


def _extremum(name: str, a: Extent, b: Extent) -> Extent:
    gap = a - b
    if isinstance(gap, Symbolic):
        return Symbolic({((name, a, b),): 1})
    return b + _FUNCTIONS[name](gap, 0)


def _terms(extent: Extent) -> dict[Monomial, int]:
    return extent.terms if isinstance(extent, Symbolic) else {(): int(extent)}


def _polynomial(terms: Mapping[Monomial, int]) -> Extent:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def _divide(a: Extent, b: Extent) -> Extent:
    """Terms that `b` divides exactly leave the division; the rest stay under one `//`."""
    if same(a, b):
        return 1
    if same(b, 0):
        raise ZeroDivisionError("an extent is divided by zero")
    if len(_terms(b)) > 1:
        return Symbolic({(("//", a, b),): 1})
    [(factors, divisor)] = _terms(b).items()
    names = [repr(factor) for factor in factors]
    quotient: dict[Monomial, int] = {}
    for monomial, coefficient in _terms(a).items():
        rest = list(monomial)
        for name in names:
            rest = next(
                (rest[:i] + rest[i + 1 :] for i, f in enumerate(rest) if repr(f) == name), rest
            )
        if len(rest) == len(monomial) - len(names) and (coefficient % divisor == 0 or not monomial):
            quotient[tuple(rest)] = coefficient // divisor
    whole = _polynomial(quotient)
    left = a - whole * b
    if isinstance(left, Symbolic) or (left and isinstance(b, Symbolic)):
        common = gcd(known_factor(left), divisor)
        if common > 1:
            left, b = left // common, b // common
        if isinstance(b, int) and b > 0 and (nested := _nested_division(left, b)) is not None:
            return whole + nested
        return whole + Symbolic({(("//", left, b),): 1})
    return whole


def _nested_division(a: Extent, b: int) -> Extent | None:
    """(x // d + c) // b is (x + c * d) // (d * b), which keeps chains of strides short."""
    for monomial, coefficient in _terms(a).items():
        match monomial:
            case [("//", x, int(d))] if coefficient == 1 and d > 0:
                return _divide(x + (a - Symbolic({monomial: 1})) * d, d * b)
    return None


def _decide(extent: Extent, relation: Literal["==", "<"]) -> bool:
    outcome = _RELATIONS[relation](hint(extent), 0)
    guards = _guards.get()
    if guards is not None and isinstance(extent, Symbolic):
        guards[f"{extent} {relation} 0"] = Guard(extent, relation, outcome)
    return outcome


def _term_text(monomial: Monomial, coefficient: int) -> str:
    parts = [str(coefficient)] if coefficient != 1 or not monomial else []
    for kind, a, b in monomial:
        if kind == "symbol":
            parts.append(a)
        else:
            parts.append(f"(({a}) // ({b}))" if kind == "//" else f"{kind}({a}, {b})")
    return "*".join(parts)
