"""Exact 64-bit integers for targets that have none: each becomes a pair of unsigned words.

The pass runs after `scalarize`, which has already split them on their way to and from memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.core.dtypes import BOOL, F32, I32, I64, U32, U64, DType
from fusewright.core.errors import UnsupportedError
from fusewright.lang import maths
from fusewright.lang.ir import Function, Statement, Variable, all_statements
from fusewright.lang.values import Value, apply, assume, bitcast, cast, const, leaf, node, select

_WIDE = (I64, U64)
_ZERO = const(0, U32)


class Pair(NamedTuple):
    low: Value
    high: Value


def uses_int64(function: Function) -> bool:
    pending = [x for statement in all_statements(function.body) for x in statement.operands]
    seen = set()
    while pending:
        if id(value := pending.pop()) not in seen:
            if value.dtype.itemsize == 8:
                return True
            seen.add(id(value))
            pending += value.args
    return False


def emulate_int64(function: Function) -> Function:
    return replace(function, body=_Emulation().block(function.body))


def _choose(condition: Value, a: Pair, b: Pair) -> Pair:
    return Pair(select(condition, a.low, b.low), select(condition, a.high, b.high))


def _add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    return Pair(low, a.high + b.high + cast(low < a.low, U32))


def _subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.low - b.low, a.high - b.high - cast(a.low < b.low, U32))


def _negate(a: Pair) -> Pair:
    return _subtract(Pair(_ZERO, _ZERO), a)


def _multiply(a: Pair, b: Pair) -> Pair:
    high = maths.multiply_high(a.low, b.low)
    for x, y in ((a.low, b.high), (b.low, a.high)):
        high = high if y is _ZERO else high + x * y
    return Pair(a.low * b.low, high)


def _is_negative(a: Pair) -> Value:
    return cast(a.high, I32) < 0


def _magnitude(a: Pair) -> Pair:
    return _choose(_is_negative(a), _negate(a), a)


def _less(a: Pair, b: Pair, top: DType = U32) -> Value:
    return (cast(a.high, top) < cast(b.high, top)) | ((a.high == b.high) & (a.low < b.low))


def _shift_left(a: Pair, count: Value) -> Pair:
    bits = count & 31  # Two shifts move 32 - bits, which one may not when that is 32.
    near = Pair(a.low << bits, a.high << bits | a.low >> 1 >> 31 - bits)
    return _choose(count < 32, near, Pair(_ZERO, near.low))


def _shift_right(a: Pair, count: Value, top: DType = U32) -> Pair:
    bits, high = count & 31, cast(a.high, top)
    near = Pair(a.low >> bits | a.high << 1 << 31 - bits, cast(high >> cast(bits, top), U32))
    return _choose(
        count < 32, near, Pair(near.high, cast(high >> 31, U32) if top == I32 else _ZERO)
    )


def _from_float(x: Value) -> Pair:
    """For `0 <= x < 2 ** 64`. Every step is exact."""
    high = cast(x * 2.0**-32, U32)
    return Pair(cast(x - cast(high, F32) * 2.0**32, U32), high)


def _to_float(a: Pair) -> Value:
    """Correctly rounded: the top 32 bits are converted, with one that stands for the rest."""
    count = 32 - apply("clz", a.high)
    top = _shift_right(a, count).low
    sticky = cast(_shift_left(Pair(top, _ZERO), count).low != a.low, U32)
    return cast(top | sticky, F32) * bitcast(count + 127 << 23, F32)


def _divide(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """Quotient and remainder. Each estimate errs low, and is right to 18 bits."""
    if a.high is b.high is _ZERO:
        return Pair(apply("div", a.low, b.low), _ZERO), Pair(apply("mod", a.low, b.low), _ZERO)

    def roughly(x: Pair) -> Value:
        return cast(x.high, F32) * 2.0**32 + cast(x.low, F32)

    quotient, inverse = Pair(_ZERO, _ZERO), (1 - 2.0**-19) / roughly(b)
    for _ in range(4):
        part = _from_float(roughly(a) * inverse)
        quotient, a = _add(quotient, part), _subtract(a, _multiply(part, b))
    is_done = _less(a, b)
    return _add(quotient, Pair(cast(~is_done, U32), _ZERO)), _choose(is_done, a, _subtract(a, b))


def _wordwise(op: str) -> Callable[..., Pair]:
    return lambda *pairs: Pair(*(apply(op, *words) for words in zip(*pairs, strict=True)))


# Operations that do not depend on the sign. Division sees no negative operand.
_OPERATIONS: dict[str, Callable[..., Pair | Value]] = {
    **{op: _wordwise(op) for op in ("and", "or", "xor", "not")},
    "add": _add,
    "sub": _subtract,
    "neg": _negate,
    "mul": _multiply,
    "fma": lambda a, b, c: _add(_multiply(a, b), c),
    "div": lambda a, b: _divide(a, b)[0],
    "mod": lambda a, b: _divide(a, b)[1],
    "shl": lambda a, b: _shift_left(a, b.low),
    "eq": lambda a, b: (a.low == b.low) & (a.high == b.high),
    "ne": lambda a, b: (a.low != b.low) | (a.high != b.high),
    "select": _choose,
}
# Those that also take the type of the high word.
_SIGNED_OPERATIONS: dict[str, Callable[..., Pair | Value]] = {
    "abs": lambda a, top: _magnitude(a) if top == I32 else a,
    "shr": lambda a, b, top: _shift_right(a, b.low, top),
    "lt": _less,
    "le": lambda a, b, top: ~_less(b, a, top),
    "min": lambda a, b, top: _choose(_less(a, b, top), a, b),
    "max": lambda a, b, top: _choose(_less(a, b, top), b, a),
}


def _convert(x: Pair | Value, source: DType, dtype: DType) -> Pair | Value:
    if isinstance(x, Pair):
        if dtype in _WIDE:
            return x
        if dtype != F32:
            return cast(x.low, dtype)
        if source == U64:
            return _to_float(x)
        size = _to_float(_magnitude(x))
        return select(_is_negative(x), -size, size)
    if source == F32:
        whole = _from_float(abs(x))
        return _choose(x < 0, _negate(whole), whole)
    return Pair(cast(x, U32), _ZERO if source in (BOOL, U32) else cast(x >> 31, U32))


class _Emulation:
    def __init__(self) -> None:
        self.new: dict[Value, Pair | Value] = {}
        self.variables: dict[Variable, list[Variable]] = {}

    def words(self, root: Value) -> Sequence[Value]:
        new, stack = self.new, [root]
        while stack:
            value = stack[-1]
            if value in new:
                stack.pop()
            elif missing := [arg for arg in value.args if arg not in new]:
                stack += missing
            else:
                new[stack.pop()] = self._rewrite(value, [new[arg] for arg in value.args])
        result = new[root]
        return result if isinstance(result, Pair) else (result,)

    def _rewrite(self, value: Value, args: list[Pair | Value]) -> Pair | Value:
        op, dtype = value.op, value.dtype
        plain = tuple(arg for arg in args if isinstance(arg, Value))
        if dtype not in _WIDE and len(plain) == len(args):
            if all(new is old for new, old in zip(plain, value.args, strict=True)):
                return value
            if op == "assume":
                return assume(plain[0], *value.data)
            return node(op, dtype, 1, plain, value.data, (value.low, value.high))
        if op == "const":
            return Pair(const(value.data, U32), const(value.data >> 32, U32))
        if op == "leaf":
            return Pair(leaf(f"{value.data}_low", U32), leaf(f"{value.data}_high", U32))
        source = value.args[-1].dtype
        if op in ("cast", "assume") or (op == "bitcast" and source in _WIDE):
            result = _convert(args[0], source, dtype)
        elif op in _OPERATIONS:
            result = _OPERATIONS[op](*args)
        elif op in _SIGNED_OPERATIONS:
            result = _SIGNED_OPERATIONS[op](*args, I32 if source == I64 else U32)
        else:
            raise UnsupportedError(f"this device cannot compute {op} of {source}")
        if isinstance(result, Pair) and value.low >= 0 and value.high < 1 << 32:
            return Pair(result.low, _ZERO)
        return result

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        return [new for statement in body for new in self._statement(statement)]

    def _statement(self, old: Statement) -> list[Statement]:
        operands = tuple(word for value in old.operands for word in self.words(value))
        results = tuple(word for value in old.results for word in self.words(value))
        if isinstance(old.subject, Variable) and old.subject.dtype in _WIDE:
            if old.op == "declare":
                self.variables[old.subject] = [replace(old.subject, dtype=U32) for _ in operands]
            return [
                Statement(old.op, results[i : i + 1], operands[i : i + 1], variable)
                for i, variable in enumerate(self.variables[old.subject])
            ]
        if old.op == "shuffle":
            *words, lane = operands
            pairs = zip(results, words, strict=True)
            return [Statement(old.op, (new,), (word, lane), data=old.data) for new, word in pairs]
        bodies = tuple(map(self.block, old.bodies))
        return [Statement(old.op, results, operands, old.subject, old.data, bodies)]
