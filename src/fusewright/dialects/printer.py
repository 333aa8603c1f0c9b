"""The one printer. It writes a C-like language; a dialect overrides what it spells otherwise.

A pure value is computed where it is first needed, and is named if it is needed again. It is spelt
by the method `spell_<op>(value, args)` if there is one, else by a template in `OPS`, else it is
rewritten by `lang.expansions`. A statement is written by the method `emit_<op>(statement)`.
Expression texts are always safe as operands: infix templates carry their own parentheses.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fusewright.core.dtypes import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    INTEGER_RANGES,
    U8,
    U16,
    U32,
    U64,
    DType,
)
from fusewright.core.errors import UnsupportedError
from fusewright.core.extent import evaluate
from fusewright.core.program import Kernel, Parameter, Scalar
from fusewright.core.target import Target
from fusewright.dialects.scalarize import scalarize
from fusewright.dialects.usage import Usage
from fusewright.lang import affine, ir
from fusewright.lang.ir import Function, Memory, Statement
from fusewright.lang.values import TRUE, Value, const, node
from fusewright.lang.writer import identifier

_LONGEST_INLINE = 72
_UNSIGNED = {I32: U32, I64: U64}
_MAY_OVERFLOW = frozenset({"sum", "add", "sub", "mul", "neg", "shl", "fma"})


@dataclass(frozen=True)
class Printed:
    kernel: Kernel
    memories: tuple[Memory, ...]  # One for each of `kernel.parameters`.
    scalars: tuple[Value, ...]  # One for each of `kernel.scalars`: a leaf or an `extent`.


class Printer(ABC):
    TYPES: ClassVar[dict[DType, str]] = {
        BOOL: "bool", U8: "uchar", U16: "ushort", I32: "int", U32: "uint", I64: "long",
        U64: "ulong", F32: "float", F64: "double",
    }  # fmt: skip
    SUFFIXES: ClassVar[dict[DType, str]] = {U32: "u", I64: "l", U64: "ul", F32: "f"}
    # Keys are tried as "min.float32", "min.f", "min", by the last operand's dtype. `{T}` is the
    # result's type and `{data}` the value's data. None asks for the expansion.
    OPS: ClassVar[dict[str, str | None]] = {
        "add": "({0} + {1})", "sub": "({0} - {1})", "mul": "({0} * {1})", "div": "({0} / {1})",
        "mod.i": "({0} % {1})", "mod.u": "({0} % {1})", "neg": "(-{0})",
        "fma": "({0} * {1} + {2})", "abs.u": "{0}",
        "and": "({0} & {1})", "or": "({0} | {1})", "xor": "({0} ^ {1})", "not": "(~{0})",
        "and.b": "({0} && {1})", "or.b": "({0} || {1})", "xor.b": "({0} != {1})", "not.b": "(!{0})",
        "min.b": "({0} && {1})", "max.b": "({0} || {1})",
        "shl": "({0} << {1})", "shr": "({0} >> {1})",
        "lt": "({0} < {1})", "le": "({0} <= {1})", "eq": "({0} == {1})", "ne": "({0} != {1})",
        "select": "({0} ? {1} : {2})",
    }  # fmt: skip
    # Definitions, by a name that starts with "fw_". Those that the kernel mentions are printed.
    HELPERS: ClassVar[dict[str, str]] = {}
    BUILTINS: ClassVar[dict[str, str]] = {}  # "thread_x", "workgroup_y" ... as int expressions.
    ATOMICS: ClassVar[dict[str, str]] = {}  # By kind, over `{element}`, `{value}`, `{expected}`.
    SHUFFLES: ClassVar[dict[str, str]] = {}  # By mode, over the value `{0}` and the lane `{1}`.
    BARRIER: ClassVar[str] = ""
    SIGNED_WRAPS: ClassVar[bool] = False  # If not, sums that may overflow go through unsigned.
    POINTER_CASTS: ClassVar[bool] = True  # If not, memories are arrays of `usage.element(memory)`.

    def __init__(self, function: Function, target: Target, fixed: Mapping[str, int]) -> None:
        self.target, self.fixed = target, fixed
        self.function = self.prepare(function)
        self.name = f"k_{identifier(function.name)}"
        self.lines: list[str] = []
        self.texts: dict[Value, str] = {}
        self.variables: dict[ir.Variable, str] = {}
        self._depth, self._count = 1, 0
        self._aliases: dict[Value, Value | None] = {}
        self._templates: dict[tuple[str, DType], str | None] = {}
        self.usage = usage = Usage(self.function.body, self._needs)
        used = [
            memory
            for memory in self.function.memories
            if memory.always_bound or memory in usage.read or memory in usage.written
        ]
        self.arguments = [memory for memory in used if memory.is_argument]
        self.shared = [memory for memory in used if memory.space == "shared"]
        self.locals = [memory for memory in used if memory.space == "local"]
        self.names = dict(zip(used, _unique("m", [memory.name for memory in used]), strict=True))
        leaves = [scalar for scalar in self.function.scalars if scalar in usage.counts]
        extents = [x for x in usage.counts if x.op == "extent" and self._alias(x) is None]
        scalars = leaves + sorted(extents, key=repr)
        self.scalars = dict(zip(scalars, _unique("s", map(repr, scalars)), strict=True))
        self.builtins = [name for x, name in self.function.builtins.items() if x in usage.counts]

    def print(self) -> Printed:
        for scalar, name in self.scalars.items():
            self.texts[scalar] = self.scalar_text(scalar, name)
        for value, name in self.function.builtins.items():
            if name in self.builtins:
                self.line(self.declaration(name, I32, 1, self.BUILTINS[name]))
                self.texts[value] = name
        self.statements(self.function.body)
        comment = "".join(f"// {_comment(text)}\n" for text in self.function.header)
        source = self.source("\n".join(self.lines), comment)
        parameters = tuple(
            Parameter(
                self.names[memory], self.slot(memory), memory in self.usage.read,
                memory in self.usage.written, memory.space == "constant", memory.texture,
            )
            for memory in self.arguments
        )  # fmt: skip
        scalars = tuple(
            Scalar(name, scalar.dtype, 4 * position)
            for position, (scalar, name) in enumerate(self.scalars.items())
        )
        kernel = Kernel(
            self.name, source, self.function.workgroup, parameters, scalars, self.scalar_bytes(),
            self.shared_bytes(), any(statement.op == "wait" for statement in self.usage.live),
        )  # fmt: skip
        return Printed(kernel, tuple(self.arguments), tuple(self.scalars))

    # The kernel's frame.

    def prepare(self, function: Function) -> Function:
        """Passes over the IR, before anything is printed."""
        return scalarize(function, self.target)

    @abstractmethod
    def source(self, body: str, comment: str) -> str:
        """The whole text, which declares `arguments`, `scalars`, `shared` and `locals`."""

    def helpers(self, text: str) -> str:
        """The definitions that `text` needs, in the order of `HELPERS`."""
        wanted, pending = set[str](), [text]
        while pending:
            found = set(re.findall(r"\bfw_\w+", pending.pop())) & self.HELPERS.keys() - wanted
            wanted |= found
            pending += [self.HELPERS[name] for name in found]
        return "".join(f"{code.strip()}\n" for name, code in self.HELPERS.items() if name in wanted)

    def slot(self, memory: Memory) -> int:
        return self.arguments.index(memory)

    def scalar_text(self, scalar: Value, name: str) -> str:
        return name

    def scalar_bytes(self) -> int:
        return 4 * len(self.scalars)

    def size(self, memory: Memory) -> int:
        """The bytes of a shared or local memory, in whole vectors."""
        step = self.target.vector_bytes
        return max(-(-int(memory.nbytes) // step), 1) * step

    def shared_bytes(self) -> int:
        return sum(map(self.size, self.shared))

    # Types and expressions.

    def type_name(self, dtype: DType, width: int = 1) -> str:
        if dtype not in self.TYPES:
            raise UnsupportedError(f"{self.target.dialect} kernels cannot compute in {dtype}")
        return self.TYPES[dtype] + (str(width) if width > 1 else "")

    def literal(self, number: float, dtype: DType) -> str:
        if dtype == BOOL:
            return "true" if number else "false"
        suffix = self.SUFFIXES.get(dtype, "")
        if dtype.kind != "f":
            if number < 0 and number == INTEGER_RANGES[dtype][0]:  # Its magnitude does not fit.
                return f"({number + 1}{suffix} - 1{suffix})"
            text = str(number)
        elif math.isfinite(number):
            text = repr(number) if dtype == F64 else _shortest(number)
        else:
            bits = U64 if dtype == F64 else U32
            pattern = int(np.array(number, F64 if dtype == F64 else F32).view(bits))
            return self.reinterpret(self.literal(pattern, bits), bits, F64 if bits == U64 else F32)
        return f"({text}{suffix})" if text[0] == "-" else text + suffix

    def convert(self, text: str, source: DType, dtype: DType, width: int = 1) -> str:
        return f"{self.type_name(dtype, width)}({bare(text)})"

    def reinterpret(self, text: str, source: DType, dtype: DType) -> str:
        """A scalar's bits as another dtype of the same size."""
        return f"as_{self.type_name(dtype)}({bare(text)})"

    def vector(self, dtype: DType, parts: Sequence[str]) -> str:
        return f"{self.type_name(dtype, len(parts))}({', '.join(map(bare, parts))})"

    def declaration(
        self, name: str, dtype: DType, width: int, text: str, mutable: bool = False
    ) -> str:
        return f"{self.type_name(dtype, width)} {name} = {bare(text)};"

    def spell_const(self, value: Value, args: list[str]) -> str:
        return self.literal(value.data, value.dtype)

    def spell_cast(self, value: Value, args: list[str]) -> str:
        return self.convert(args[0], value.args[0].dtype, value.dtype, value.width)

    def spell_bitcast(self, value: Value, args: list[str]) -> str:
        return self.reinterpret(args[0], value.args[0].dtype, value.dtype)

    def spell_sum(self, value: Value, args: list[str]) -> str:
        (scales, constant), text = value.data, ""
        for arg, scale in (*zip(args, scales, strict=True), ("", constant)):
            if scale:
                subtracts = -(1 << 31) < scale < 0
                size = self.literal(-scale if subtracts else scale, value.dtype)
                term = arg if arg and abs(scale) == 1 else f"{arg} * {size}" if arg else size
                text += f" - {term}" if subtracts else f" + {term}"
        if text[1] == "+":
            return f"({text[3:]})"
        return f"({self.literal(0, value.dtype)}{text})"

    def template(self, value: Value) -> str | None:
        key = op, dtype = value.op, value.args[-1].dtype
        if key not in self._templates:
            names = (f"{op}.{dtype.name}", f"{op}.{dtype.kind}", op)
            self._templates[key] = next((self.OPS[x] for x in names if x in self.OPS), None)
        return self._templates[key]

    def rewrite(self, value: Value) -> Value | None:
        """Another value to print in this one's place."""
        op, dtype, args = value.op, value.dtype, value.args
        if op == "extent":
            with suppress(KeyError):
                return const(evaluate(value.data, self.fixed), I32)
        if not args:
            return None
        if op == "assume":
            return args[0]
        if dtype in _UNSIGNED and (plain := self._rewrite_signed(value)) is not None:
            return plain
        if hasattr(self, f"spell_{op}") or self.template(value) is not None:
            return None
        from fusewright.lang.expansions import EXPANSIONS

        if op not in EXPANSIONS:
            raise UnsupportedError(f"{self.target.dialect} kernels lack {op} of {args[-1].dtype}")
        return EXPANSIONS[op](*args)

    def _rewrite_signed(self, value: Value) -> Value | None:
        op, dtype, width, args = value.op, value.dtype, value.width, value.args
        if op in ("div", "mod") and args[1].op == "const" and args[1].data.bit_count() == 1:
            size = args[1].data
            operand = const(size.bit_length() - 1 if op == "div" else size - 1, dtype)
            return node("shr" if op == "div" else "and", dtype, width, (args[0], operand))
        may_wrap = not value.is_index and (value.low, value.high) == INTEGER_RANGES[dtype]
        unsafe = op in _MAY_OVERFLOW and may_wrap and not self.SIGNED_WRAPS
        if unsafe or op in ("div", "mod"):  # Unsigned division is the shorter code.
            unsigned = _UNSIGNED[dtype]
            operands = tuple(
                const(x.data, unsigned)
                if x.op == "const"
                else node("cast", unsigned, x.width, (x,))
                for x in args
            )
            return node("cast", dtype, width, (node(op, unsigned, width, operands, value.data),))
        if op == "sum" and value.data[1] and len(args) > 1:  # Neighbours share all but a constant.
            bounds = (value.low - value.data[1], value.high - value.data[1])
            base = node("sum", dtype, width, args, (value.data[0], 0), bounds)
            return node(
                "sum", dtype, width, (base,), ((1,), value.data[1]), (value.low, value.high)
            )
        return None

    def _alias(self, value: Value) -> Value | None:
        if value not in self._aliases:
            self._aliases[value] = self.rewrite(value)
        return self._aliases[value]

    def _needs(self, value: Value) -> Sequence[Value]:
        if (alias := self._alias(value)) is not None:
            return (alias,)
        if value.args and (template := self.template(value)):
            mentions = [max(template.count(f"{{{i}}}"), 1) for i in range(len(value.args))]
            if max(mentions) > 1:
                return [x for x, n in zip(value.args, mentions, strict=True) for _ in range(n)]
        return value.args

    def text(self, root: Value) -> str:
        """An expression for the value. Whatever it needs is computed first, in earlier lines."""
        texts, counts, stack = self.texts, self.usage.counts, [root]
        while stack:
            value = stack[-1]
            if value in texts:
                stack.pop()
                continue
            alias = self._alias(value)
            needs = value.args if alias is None else (alias,)
            if missing := [arg for arg in reversed(needs) if arg not in texts]:
                stack += missing
                continue
            args = [texts[arg] for arg in needs]
            text = args[0] if alias is not None else self._spell(value, args)
            if value.args and (counts.get(value, 2) > 1 or len(text) > _LONGEST_INLINE):
                text = self.bind(text, value.dtype, value.width)
            texts[stack.pop()] = text
        return texts[root]

    def _spell(self, value: Value, args: list[str]) -> str:
        if method := getattr(self, f"spell_{value.op}", None):
            text: str = method(value, args)
            return text
        assert value.args, f"'{value}' is used outside the block that computes it"
        template = self.template(value)
        assert template is not None
        name = self.type_name(value.dtype, value.width) if "{T}" in template else ""
        return template.format(*args, T=name, data=value.data)

    def bind(self, text: str, dtype: DType, width: int = 1) -> str:
        """A name for an expression that cannot change."""
        return text if text.isidentifier() else self.declare(text, dtype, width)

    def declare(self, text: str, dtype: DType, width: int = 1, mutable: bool = False) -> str:
        name = self.fresh("var" if mutable else "v")
        self.line(self.declaration(name, dtype, width, text, mutable))
        return name

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    # Statements.

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """Braces. What is computed inside them is forgotten after them."""
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        known = len(self.texts)
        yield
        while len(self.texts) > known:
            self.texts.popitem()
        self._depth -= 1
        self.line("}")

    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if statement in self.usage.live or statement.op == "pin":
                emit = getattr(self, f"emit_{statement.op}", None)
                if emit is None:
                    raise UnsupportedError(f"{self.target.dialect} kernels lack {statement.op}")
                emit(statement)

    def define(self, result: Value, text: str) -> None:
        """Give a statement's result the present value of an expression."""
        self.texts[result] = self.declare(text, result.dtype, result.width)

    def emit_pin(self, statement: Statement) -> None:
        for value in statement.operands:
            if value.args and value in self.usage.counts and value not in self.texts:
                self.texts[value] = self.bind(self.text(value), value.dtype, value.width)

    def emit_declare(self, statement: Statement) -> None:
        variable, initial = statement.subject, self.text(statement.operands[0])
        self.variables[variable] = self.declare(initial, variable.dtype, variable.width, True)

    def emit_assign(self, statement: Statement) -> None:
        [value] = statement.operands
        self.line(f"{self.variables[statement.subject]} = {bare(self.text(value))};")

    def emit_read(self, statement: Statement) -> None:
        self.define(statement.results[0], self.variables[statement.subject])

    def loop_header(self, counter: str, stop: str, unroll: int) -> str:
        """The opening of a counted loop. It may first write a line with the hint."""
        return f"for (int {counter} = 0; {counter} < {stop}; ++{counter})"

    def emit_loop(self, statement: Statement) -> None:
        stop, counter = self.text(statement.operands[0]), self.fresh("i")
        with self.block(self.loop_header(counter, stop, statement.data)):
            self.texts[statement.results[0]] = counter
            self.statements(statement.bodies[0])

    def emit_forever(self, statement: Statement) -> None:
        with self.block("while (true)"):
            self.statements(statement.bodies[0])

    def emit_if(self, statement: Statement) -> None:
        then, otherwise = statement.bodies
        with self.block(f"if ({bare(self.text(statement.operands[0]))})"):
            self.statements(then)
        if any(nested in self.usage.live for nested in otherwise):
            with self.block("else"):
                self.statements(otherwise)

    def emit_break(self, statement: Statement) -> None:
        self.line(f"{statement.op};")

    emit_continue = emit_return = emit_break

    def emit_barrier(self, statement: Statement) -> None:
        if self.BARRIER:
            self.line(self.BARRIER)

    def emit_shuffle(self, statement: Statement) -> None:
        args = map(self.text, statement.operands)
        self.define(statement.results[0], self.SHUFFLES[statement.data].format(*args))

    # Memory, in the form that `scalarize` leaves.

    def guarded(self, mask: Value, line: str) -> None:
        self.line(line if mask is TRUE else f"if ({bare(self.text(mask))}) {{ {line} }}")

    def masked(self, mask: Value, text: str, fills: Sequence[str], dtype: DType) -> str:
        """Declare a value that is `text` where the mask is true, and evaluate it only there."""
        if mask is TRUE:
            return self.declare(text, dtype, len(fills))
        fill = fills[0] if len(fills) == 1 else self.vector(dtype, fills)
        name = self.declare(fill, dtype, len(fills), mutable=True)
        self.guarded(mask, f"{name} = {bare(text)};")
        return name

    def pointer_type(self, memory: Memory, pointee: str) -> str:
        """With the address space, in dialects that have them."""
        return f"{'const ' if memory.space in ('constant', 'input') else ''}{pointee}*"

    def address(self, memory: Memory, index: Value, dtype: DType) -> str:
        pointer = self.pointer_type(memory, self.type_name(dtype))
        return f"(({pointer}){self.names[memory]} + {self.text(index)})"

    def element(self, memory: Memory, index: Value, dtype: DType, width: int) -> str:
        """The lvalue of `width` words from word `index`; without pointer casts, one element."""
        if not self.POINTER_CASTS:
            return f"{self.names[memory]}[{bare(self.text(affine.divide(index, const(width))))}]"
        address = self.address(memory, index, dtype)
        if width == 1:
            return f"*{address}"
        return f"*({self.pointer_type(memory, self.type_name(dtype, width))}){address}"

    def read_element(self, memory: Memory, element: str) -> str:
        return element

    def write_element(self, memory: Memory, element: str, text: str) -> str:
        return f"{element} = {bare(text)};"

    def _layout(self, statement: Statement, words: Sequence[Value]) -> tuple[DType, int]:
        """The dtype and width in which an access moves its words."""
        if self.POINTER_CASTS:
            return {1: U8, 2: U16}.get(statement.data, words[0].dtype), len(words)
        element = self.usage.element(statement.subject)
        return element.dtype, element.width

    def _retype(self, text: str, source: DType, dtype: DType) -> str:
        if source == dtype:
            return text
        same_kind = source.kind != "f" and dtype.kind != "f"
        return (self.convert if same_kind else self.reinterpret)(text, source, dtype)

    def emit_load(self, statement: Statement) -> None:
        memory, results = statement.subject, statement.results
        index, mask, *fills = statement.operands
        dtype, width = self._layout(statement, results)
        step = width if width <= len(results) else 1
        for first in range(0, len(results), step):
            at = index + first if first else index
            text = self.read_element(memory, self.element(memory, at, dtype, width))
            if step < width:
                lane = affine.remainder(at, const(width))
                text += f".{'xyzw'[lane.data]}" if lane.op == "const" else f"[{self.text(lane)}]"
            others = [self._retype(self.text(x), x.dtype, dtype) for x in fills[first:][:step]]
            name = self.masked(mask, text, others, dtype)
            for result, component in zip(results[first : first + step], "xyzw", strict=False):
                word = f"{name}.{component}" if step > 1 else name
                self.texts[result] = self._retype(word, dtype, result.dtype)

    def emit_store(self, statement: Statement) -> None:
        memory, (index, mask, *words) = statement.subject, statement.operands
        dtype, width = self._layout(statement, words)
        texts = [self._retype(self.text(word), word.dtype, dtype) for word in words]
        for first in range(0, len(words), width):
            element = self.element(memory, index + first if first else index, dtype, width)
            text = texts[first] if width == 1 else self.vector(dtype, texts[first : first + width])
            self.guarded(mask, self.write_element(memory, element, text))

    def emit_atomic(self, statement: Statement) -> None:
        [old], (index, mask, *numbers) = statement.results, statement.operands
        dtype, _ = self._layout(statement, numbers[:1])
        texts = [self._retype(self.text(number), number.dtype, dtype) for number in numbers]
        call = self.atomic(
            statement, self.element(statement.subject, index, dtype, 1), texts, dtype
        )
        name = self.masked(mask, call, [self.literal(0, dtype)], dtype)
        self.texts[old] = self._retype(name, dtype, old.dtype)

    def atomic(self, statement: Statement, element: str, numbers: list[str], dtype: DType) -> str:
        """An expression that updates the element and gives its old value."""
        template = self.ATOMICS[statement.data]
        return template.format(
            element=element, value=numbers[0], expected=numbers[-1], T=self.type_name(dtype)
        )


def bare(text: str) -> str:
    """An expression without the parentheses that enclose all of it."""
    if text[0] != "(" or text[-1] != ")":
        return text
    depth = 0
    for bracket in re.findall(r"[()]", text[1:-1]):
        depth += 1 if bracket == "(" else -1
        if depth < 0:
            return text
    return text[1:-1]


def _shortest(number: float) -> str:
    """Digits that give back this float32, whether they are rounded once or through a double."""
    text = repr(float(str(np.float32(number))))
    return text if float(np.float32(float(text))) == number else repr(number)


def _comment(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9 _.,:;()\[\]=<>+/-]", "_", text[:200]).rstrip()


def _unique(prefix: str, names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidate = f"{prefix}_{identifier(name)}"
        while candidate in taken:
            candidate += f"_{len(taken)}"
        taken[candidate] = None
    return list(taken)
