"""Chains of maps as polynomials in tensors, to recognise a function however it is spelt."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable
from functools import reduce
from typing import TypeAlias

from fusewright.core.extent import same_shape
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor
from fusewright.lang.values import Value

Monomial: TypeAlias = frozenset[tuple[Tensor, int]]  # Powers may be negative.

_MOST_TERMS = 16
_MOST_LEVELS = 8
_ONE: Monomial = frozenset()


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        total: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0.0) + coefficient
        self.terms = {monomial: c for monomial, c in total.items() if c}

    @staticmethod
    def of(x: Polynomial | Tensor | float, power: int = 1) -> Polynomial:
        if isinstance(x, Tensor):
            return Polynomial([(frozenset([(x, power)]), 1.0)])
        return x if isinstance(x, Polynomial) else Polynomial([(_ONE, x)])

    @property
    def constant(self) -> float:
        return self.terms.get(_ONE, 0.0)

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self + Polynomial.of(other) * -1.0

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        right = Polynomial.of(other).terms.items()
        return Polynomial((_times(m, n), a * b) for m, a in self.terms.items() for n, b in right)

    def is_close(self, other: Polynomial | float, tolerance: float = 2e-6) -> bool:
        terms = Polynomial.of(other).terms
        return self.terms.keys() == terms.keys() and all(
            math.isclose(c, terms[m], rel_tol=tolerance) for m, c in self.terms.items()
        )

    def as_multiple(self, core: Polynomial) -> tuple[Polynomial, Polynomial] | None:
        """(a, b), both free of the core's tensors, such that this is `a * core + b`."""
        own = {tensor for monomial in core.terms for tensor, _ in monomial}
        groups: dict[Monomial, list[tuple[Monomial, float]]] = {}
        for monomial, coefficient in self.terms.items():
            part = frozenset(factor for factor in monomial if factor[0] in own)
            groups.setdefault(part, []).append((monomial - part, coefficient))
        rest = Polynomial(groups.pop(_ONE, []))
        if groups.keys() != core.terms.keys():
            return None
        first, *others = (Polynomial(groups[part]) * (1 / c) for part, c in core.terms.items())
        return (first, rest) if all(first.is_close(other) for other in others) else None

    def build(self) -> Tensor | float:
        total: Tensor | float = self.constant
        for monomial, coefficient in self.terms.items():
            term: Tensor | float = coefficient
            # Sets have no order of their own, and the same model must give the same source.
            for x, power in sorted(monomial, key=lambda f: (f[0].depth, f[0].origin, repr(f))):
                for _ in range(abs(power)):
                    term = term * x if power > 0 else term / x
            total = total + term if monomial else total
        return total


def _times(a: Monomial, b: Monomial) -> Monomial:
    powers = dict(a)
    for tensor, power in b:
        powers[tensor] = powers.get(tensor, 0) + power
    return frozenset(factor for factor in powers.items() if factor[1])


class Expansion:
    """Polynomials in `base`, the tensors no deeper than it, and the `opaque` ones."""

    def __init__(self, base: Tensor, opaque: Collection[Tensor] = ()) -> None:
        self._depth = base.depth
        self._known = {tensor: Polynomial.of(tensor) for tensor in opaque}

    def of(self, tensor: Tensor, levels: int = _MOST_LEVELS) -> Polynomial:
        if tensor not in self._known:
            result, found = formula_of(tensor), None
            if result is not None and levels and tensor.depth > self._depth:
                found = self.inside(tensor, result, levels - 1)
            self._known[tensor] = found or Polynomial.of(tensor)
        return self._known[tensor]

    def inside(self, tensor: Tensor, value: Value, levels: int = _MOST_LEVELS) -> Polynomial | None:
        """A value in a map's formula."""
        assert isinstance(tensor.op, p.Map)
        formula = tensor.op.formula
        inputs = dict(zip(formula.parameters, tensor.inputs, strict=True))
        found: dict[Value, Polynomial | None] = {}
        for step in formula.steps:
            if step.dtype.kind != "f":
                found[step] = None
            elif step in inputs:
                found[step] = self.of(inputs[step], levels)
            else:
                found[step] = _step(step, [found[arg] for arg in step.args])
        return found[value]


def _step(step: Value, operands: list[Polynomial | None]) -> Polynomial | None:
    args = [arg for arg in operands if arg is not None]
    if len(args) < len(operands):
        return None
    match step.op:
        case "const" if math.isfinite(step.data):
            result = Polynomial.of(step.data)
        case "add" | "sub" | "mul":
            result = reduce(getattr(operator, step.op), args)
        case "cast":
            result = args[0]
        case "neg":
            result = args[0] * -1.0
        case "fma":
            result = args[0] * args[1] + args[2]
        case "div" | "quotient" if len(args[1].terms) == 1:
            [(monomial, c)] = args[1].terms.items()
            result = args[0] * Polynomial([(frozenset((t, -n) for t, n in monomial), 1 / c)])
        case _:
            return None
    is_tame = all(abs(n) <= 4 for monomial in result.terms for _, n in monomial)
    return result if is_tame and len(result.terms) <= _MOST_TERMS else None


def formula_of(tensor: Tensor) -> Value | None:
    """The expression of a map with a float result."""
    op = tensor.op
    return op.formula.results[0] if isinstance(op, p.Map) and tensor.dtype.kind == "f" else None


def operand(tensor: Tensor, value: Value) -> Tensor | None:
    """The input that a value in a map's formula stands for."""
    assert isinstance(tensor.op, p.Map)
    return dict(zip(tensor.op.formula.parameters, tensor.inputs, strict=True)).get(value)


def without_casts(tensor: Tensor) -> Tensor:
    """The tensor behind any conversions between float types."""
    while (value := formula_of(tensor)) is not None and len(tensor.inputs) == 1:
        value = value.args[0] if value.op == "cast" else value
        is_copy = value.op == "leaf" and value.dtype.kind == "f"
        if not is_copy or not same_shape(tensor.inputs[0].shape, tensor.shape):
            break
        [tensor] = tensor.inputs
    return tensor


def ancestors(tensor: Tensor, levels: int) -> list[Tensor]:
    """The tensors that a few levels of maps lead back to, nearest first."""
    found, frontier = {tensor: None}, [tensor]
    for _ in range(levels):
        maps = [t for t in frontier if isinstance(t.op, p.Map)]
        frontier = list({s: None for t in maps for s in t.inputs if s not in found})[:8]
        found.update(dict.fromkeys(frontier))
    return list(found)


def standing_for(tensor: Tensor, replacement: Tensor) -> Tensor:
    return ops.broadcast_to(ops.astype(replacement, tensor.dtype), tensor.shape)
