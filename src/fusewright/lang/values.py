"""Values: immutable, typed expressions that simplify as they are built.

Equal expressions are one object. A value has `width` lanes, and a scalar operand broadcasts over a
vector. Besides the elementwise operations of `semantics.FUNCTIONS`, `Value.op` is one of:

    const      data: the number
    iota       0, 1, ... width - 1
    extent     data: a `Symbolic`, passed to the kernel as a scalar
    sum        int32 only; data: (coefficients, constant), args: the terms
    cast       convert each lane
    bitcast    reinterpret the bits; the width changes with the size of the dtype
    join       the lanes of args, side by side
    slice      data: the first lane
    assume     args[0], with a narrower range
    leaf       a placeholder, argument, thread index or a statement's result; data: its name

Int32 arithmetic is kept as affine sums with ranges, so that divisions, remainders and bounds checks
cancel: see `affine`.
"""

from __future__ import annotations

import math
import weakref
import zlib
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from fusewright.core.dtypes import BOOL, F32, I32, INTEGER_RANGES, DType, register_dtype
from fusewright.core.errors import KernelError
from fusewright.core.extent import Symbolic
from fusewright.lang import semantics

Number: TypeAlias = bool | int | float | np.generic
Operand: TypeAlias = "Value | Number | Symbolic"


class Scope:
    """A block of statements. Values made from its results may be used only while it is open."""

    __slots__ = ("depth", "open")

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.open = True


# The scope of constants, arguments and thread indices.
EVERYWHERE = Scope(0)


class Value:
    __slots__ = (
        "__weakref__", "args", "data", "dtype", "high", "is_index", "low", "op", "rank", "scope",
        "width",
    )  # fmt: skip
    __array_ufunc__ = None

    op: str
    dtype: DType
    width: int
    args: tuple[Value, ...]
    data: Any
    low: int  # Bounds of an integer, inclusive.
    high: int
    is_index: bool  # Built from indices and extents alone, so it is taken not to overflow.
    scope: Scope
    rank: int  # A structural hash, the same in every process, that orders the terms of a sum.

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise KernelError(
            "a kernel's value has no truth value while tracing: "
            "use `with k.when(condition)`, `select`, `&` or `|`"
        )

    def __repr__(self) -> str:
        if self.op in ("const", "leaf", "extent"):
            return str(self.data)
        details = [] if self.data is None else [repr(self.data)]
        return f"{self.op}({', '.join([*map(repr, self.args), *details])})"

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self if self.dtype.kind == "f" else cast(self, F32), other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self if self.dtype.kind == "f" else cast(self, F32))

    def __floordiv__(self, other: Operand) -> Value:
        return affine.floor_divide(*unify(self, other))

    def __rfloordiv__(self, other: Operand) -> Value:
        return affine.floor_divide(*unify(other, self))

    def __mod__(self, other: Operand) -> Value:
        return affine.floor_remainder(*unify(self, other))

    def __rmod__(self, other: Operand) -> Value:
        return affine.floor_remainder(*unify(other, self))

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __lshift__(self, other: Operand) -> Value:
        return apply("shl", self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return apply("shl", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return apply("shr", self, other)

    def __rrshift__(self, other: Operand) -> Value:
        return apply("shr", other, self)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("ne", self, other)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __getitem__(self, lanes: int | slice) -> Value:
        chosen = range(self.width)[lanes]
        if isinstance(chosen, int):
            return take_lanes(self, chosen, 1)
        if chosen.step != 1:
            return join([take_lanes(self, lane, 1) for lane in chosen])
        return take_lanes(self, chosen.start, len(chosen))

    def astype(self, dtype: Any) -> Value:
        return cast(self, np.dtype(dtype))


# As a WeakValueDictionary, without its cost in Python calls.
_interned: dict[Any, weakref.ref[Value]] = {}
_OPAQUE = frozenset({"leaf", "bitcast", "slice"})


@cache
def _name_rank(name: str) -> int:
    return zlib.crc32(name.encode())


def node(
    op: str,
    dtype: DType,
    width: int,
    args: tuple[Value, ...] = (),
    data: Any = None,
    bounds: tuple[int, int] | None = None,
) -> Value:
    """The one value with this structure. It is not simplified."""
    # repr tells -0.0 from 0.0, finds NaN, and compares extents without a guard.
    label = repr(data) if isinstance(data, float | Symbolic) else data
    extra = data.hint if op == "extent" else bounds
    key = (op, dtype, width, label, extra, *map(id, args))
    if (known := _interned.get(key)) is not None and (value := known()) is not None:
        return value
    value = Value()
    value.op, value.dtype, value.width, value.args, value.data = op, dtype, width, args, data
    scope, is_index = EVERYWHERE, True
    rank = _name_rank(op) + width + (_name_rank(label) if type(label) is str else hash(label or 0))
    for arg in args:
        if arg.scope.depth > scope.depth or not arg.scope.open:
            scope = arg.scope
        is_index = is_index and arg.is_index
        rank = rank * 1000003 + arg.rank
    value.scope, value.is_index, value.rank = scope, is_index, rank % 0x1FFFFFFFFFFFFFFF
    least, most = INTEGER_RANGES.get(dtype, (0, 0))
    if bounds is None:
        value.low, value.high = least, most
    elif is_index:
        value.low, value.high = max(bounds[0], least), min(bounds[1], most)
    else:
        value.low, value.high = bounds if least <= bounds[0] <= bounds[1] <= most else (least, most)
    _interned[key] = weakref.ref(value, partial(_interned.pop, key))
    return value


def leaf(
    name: str,
    dtype: DType,
    width: int = 1,
    bounds: tuple[int, int] | None = None,
    scope: Scope = EVERYWHERE,
) -> Value:
    """A new unknown. One with `bounds` is an index."""
    value = Value()
    value.op, value.dtype, value.width, value.args, value.data = "leaf", dtype, width, (), name
    value.scope, value.is_index, value.rank = scope, bounds is not None, zlib.crc32(name.encode())
    value.low, value.high = bounds or INTEGER_RANGES.get(dtype, (0, 0))
    return value


def const(number: Number, dtype: DType | None = None) -> Value:
    if dtype is None:
        if type(number) is int:
            return _integer(number, I32)
        if isinstance(number, np.generic):
            dtype = number.dtype
        else:
            dtype = BOOL if isinstance(number, bool) else I32 if isinstance(number, int) else F32
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return node("const", dtype, 1, data=float(dtype.type(number)))
    if dtype.kind == "b":
        return node("const", dtype, 1, data=bool(number))
    return _integer(int(number), dtype)


@lru_cache(maxsize=4096)
def _integer(number: int, dtype: DType) -> Value:
    least, most = INTEGER_RANGES[dtype]
    wrapped = (number - least) % (most - least + 1) + least
    return node("const", dtype, 1, data=wrapped, bounds=(wrapped, wrapped))


TRUE = const(True)
FALSE = const(False)
_OPERAND_TYPES = (Value, bool, int, float, np.generic, Symbolic)


def iota(width: int) -> Value:
    """Lane numbers. `c + iota(4)` is the coordinate of four adjacent elements."""
    return node("iota", I32, width, bounds=(0, width - 1)) if width > 1 else const(0)


def as_value(x: Operand) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, Symbolic):
        return affine.from_extent(x)
    if not isinstance(x, _OPERAND_TYPES):
        raise KernelError(f"a kernel cannot compute with a {type(x).__name__}")
    return const(x)


def unify(*operands: Operand) -> list[Value]:
    """Operands in one register dtype. Python numbers adapt, as in NumPy; integers turn float."""
    dtype: DType | None = None
    for x in operands:
        if isinstance(x, Value) and x.dtype is not dtype:
            dtype = register_dtype(x.dtype) if dtype is None else _common(dtype, x.dtype)
    if dtype is None:
        return unify(*map(as_value, operands))
    for x in operands:
        if dtype.kind != "f" and not isinstance(x, Value):
            if isinstance(x, float | np.floating):
                dtype = F32
            elif dtype.kind == "b" and not isinstance(x, bool | np.bool_):
                dtype = I32
    return [x if isinstance(x, Value) and x.dtype is dtype else cast(x, dtype) for x in operands]


def _common(a: DType, b: DType) -> DType:
    return max(a, register_dtype(b), key=lambda t: (t.kind == "f", t.itemsize, t.kind == "u"))


def apply(op: str, *operands: Operand) -> Value:
    """An operation of `semantics.FUNCTIONS`, simplified."""
    if op == "select":
        return select(*operands)
    if len(operands) == 2:  # Index arithmetic is most of tracing, so it takes a short cut.
        a, b = operands
        if type(a) is Value and a.dtype is I32:
            b = _integer(b, I32) if type(b) is int else b
            is_int = type(b) is Value and b.dtype is I32
            if is_int and (simpler := affine.simplify(op, a, b)) is not None:
                return simpler
        elif op == "and" and (a is TRUE or a is True) and type(b) is Value and b.dtype is BOOL:
            return b
        elif op == "and" and (b is TRUE or b is True) and type(a) is Value and a.dtype is BOOL:
            return a
    args = unify(*operands)
    dtype = args[0].dtype
    result = BOOL if op in semantics.PREDICATES else dtype
    if dtype == I32 and (simpler := affine.simplify(op, *args)) is not None:
        return simpler
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            folded = semantics.FUNCTIONS[op](*(np.array([arg.data], dtype) for arg in args))
        return const(folded[0], result)
    if (simpler := _identity(op, args)) is not None:
        return simpler
    bounds = affine.bounds(op, args) if result.kind in "iu" else None
    return node(op, result, common_width(args), tuple(args), bounds=bounds)


def _identity(op: str, args: list[Value]) -> Value | None:
    a = args[0]
    if op == "not" and a.op == "not":
        return a.args[0]
    if op == "fma" and args[2].op == "const" and args[2].data == 0:
        return a * args[1]
    if len(args) != 2:
        return None
    b = args[1]
    if a is b and op in ("and", "or", "min", "max"):
        return a
    if a.op == "const" and op in ("add", "mul", "and", "or", "xor", "min", "max"):
        a, b = b, a
    if b.op != "const":
        return None
    if a.dtype == BOOL and op in ("and", "or"):
        return a if b.data == (op == "and") else b
    neutral = {"mul": 1, "div": 1, "min": math.inf, "max": -math.inf}.get(op)
    if op in ("add", "sub", "or", "xor", "shl", "shr"):
        neutral = 0
    return a if b.data == neutral else None


def common_width(args: Sequence[Value]) -> int:
    width = 1
    for arg in args:
        if arg.width != 1:
            if width not in (1, arg.width):
                raise KernelError(f"vectors of {width} and {arg.width} lanes cannot be combined")
            width = arg.width
    return width


def select(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    test = cast(condition, BOOL)
    a, b = unify(then, otherwise)
    if test.op == "const" or a is b:
        return a if a is b or test.data else b
    bounds = (min(a.low, b.low), max(a.high, b.high))
    return node("select", a.dtype, common_width((test, a, b)), (test, a, b), bounds=bounds)


def cast(x: Operand, dtype: DType) -> Value:
    if not isinstance(x, Value):
        if isinstance(x, Symbolic) or not isinstance(x, _OPERAND_TYPES):
            return cast(as_value(x), dtype)
        return const(x, dtype)
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x != 0
    if x.op == "const":
        with np.errstate(all="ignore"):
            return const(semantics.convert(np.array([x.data], x.dtype), dtype)[0], dtype)
    if x.op == "cast" and _is_exact(x.args[0], x.dtype) and x.args[0].dtype == dtype:
        return x.args[0]
    if x.op == "join":
        return join([cast(part, dtype) for part in x.args])
    # Narrow types convert only to and from their register type.
    for narrow, other in ((x.dtype, dtype), (dtype, x.dtype)):
        if register_dtype(narrow) not in (narrow, other):
            return cast(cast(x, register_dtype(narrow)), dtype)
    bounds = (0, 1) if x.dtype == BOOL else (x.low, x.high) if x.dtype.kind in "iu" else None
    if bounds and dtype.kind in "iu" and not _is_exact(x, dtype):
        bounds = None
    return node("cast", dtype, x.width, (x,), bounds=bounds)


def _is_exact(x: Value, dtype: DType) -> bool:
    if x.dtype.kind in "iu" and dtype.kind in "iu":
        least, most = INTEGER_RANGES[dtype]
        return least <= x.low and x.high <= most
    return x.dtype == BOOL or (x.dtype.kind == dtype.kind and x.dtype.itemsize < dtype.itemsize)


def bitcast(x: Value, dtype: DType) -> Value:
    if x.op == "bitcast":
        x = x.args[0]
    if x.dtype == dtype:
        return x
    width, rest = divmod(x.width * x.dtype.itemsize, dtype.itemsize)
    if rest:
        raise KernelError(f"{x.width} lanes of {x.dtype} do not fill whole lanes of {dtype}")
    if x.op == "const" and width == 1:
        return const(np.array([x.data], x.dtype).view(dtype)[0], dtype)
    return node("bitcast", dtype, width, (x,))


def assume(x: Value, low: int, high: int) -> Value:
    """`x`, which the caller knows to lie in `low..high` wherever the result matters."""
    if low <= x.low and x.high <= high:
        return x
    value = node(
        "assume", x.dtype, x.width, (x,), (low, high), (max(low, x.low), min(high, x.high))
    )
    value.is_index = True
    return value


def join(parts: Sequence[Operand]) -> Value:
    """A vector of the parts' lanes."""
    values = [as_value(part) for part in parts]
    if any(value.dtype != values[0].dtype for value in values):
        values = unify(*parts)
    flat = [piece for value in values for piece in (value.args if value.op == "join" else (value,))]
    if len(flat) == 1:
        return flat[0]
    bounds = (min(piece.low for piece in flat), max(piece.high for piece in flat))
    return node(
        "join", flat[0].dtype, sum(piece.width for piece in flat), tuple(flat), None, bounds
    )


def splat(x: Operand, width: int) -> Value:
    value = as_value(x)
    return value if value.width == width else join([value] * width)


def take_lanes(x: Value, start: int, count: int, memo: dict[Value, Value] | None = None) -> Value:
    """`count` lanes from `start`. Indices and masks are rebuilt, so that they simplify again.

    A scalar stands for every lane and comes back as it is, so the result may be a scalar.
    """
    if x.width in (1, count):
        return x
    if x.op == "iota":
        return iota(count) + start
    if x.op == "slice":
        return take_lanes(x.args[0], x.data + start, count)
    if x.op == "join":
        parts = []
        for part in x.args:
            first, last = max(start, 0), min(start + count, part.width)
            if first < last:
                parts.append(splat(take_lanes(part, first, last - first), last - first))
            start -= part.width
        return join(parts)
    if x.op in _OPAQUE or not (x.is_index or x.op == "cast" or x.dtype in (BOOL, I32)):
        return node("slice", x.dtype, count, (x,), start, (x.low, x.high))
    memo = {} if memo is None else memo
    if x not in memo:
        memo[x] = rebuild(x, [take_lanes(arg, start, count, memo) for arg in x.args])
    return memo[x]


def rebuild(x: Value, args: Sequence[Value]) -> Value:
    """The operation of `x` on other arguments, simplified afresh."""
    match x.op:
        case "sum":
            return affine.combine(zip(args, x.data[0], strict=True), x.data[1])
        case "cast":
            return cast(args[0], x.dtype)
        case "bitcast":
            return bitcast(args[0], x.dtype)
        case "join":
            return join([splat(new, old.width) for new, old in zip(args, x.args, strict=True)])
        case "slice":
            return take_lanes(args[0], x.data, x.width)
        case "assume":
            return assume(args[0], *x.data)
        case "div" if x.dtype == I32:
            return affine.divide(*args)
        case "mod" if x.dtype == I32:
            return affine.remainder(*args)
    return apply(x.op, *args)


def substitute(x: Value, replacements: dict[Value, Value]) -> Value:
    """`x` with some values replaced. The dict also serves as the memo, and grows."""
    if (known := replacements.get(x)) is not None:
        return known
    if x.args:
        replacements[x] = rebuild(x, [substitute(arg, replacements) for arg in x.args])
    return replacements.get(x, x)


def walk(roots: Sequence[Value]) -> list[Value]:
    """Every value under `roots`, each after its arguments."""
    order: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, ready = stack.pop()
        if ready:
            order[value] = None
        elif value not in order:
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args))
    return list(order)


from fusewright.lang import affine  # noqa: E402  (it builds values, and values use its rules)
