"""Translates a shader's statements and helper functions, which are inlined."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from lark import Token

from fusewright.core.dtypes import register_dtype
from fusewright.core.errors import KernelError
from fusewright.frontends.shader import builtins, types
from fusewright.frontends.shader.errors import error_at, unknown
from fusewright.frontends.shader.expressions import Expressions, Meaning, subtrees
from fusewright.frontends.shader.places import (
    Cells,
    Place,
    Row,
    array_row,
    lane_stride,
    read_only,
    register,
)
from fusewright.frontends.shader.tokens import Node
from fusewright.frontends.shader.types import Type
from fusewright.lang.values import Value, const
from fusewright.lang.writer import Variable, Writer

MAX_LOCAL_BYTES = 16 << 10
MAX_SHARED_BYTES = 256 << 10

_SHARED = {"shared", "threadgroup", "__local"}
_ATOMICS = {
    **{
        spelling: kind
        for kind in ("add", "sub", "min", "max", "and", "or", "xor")
        for spelling in (f"atomic{kind.title()}", f"atomic_{kind}")
    },
    "atomicExchange": "exchange", "atomic_xchg": "exchange", "atomic_inc": "add",
    "atomic_dec": "sub", "atomicCompSwap": "compare_exchange", "atomic_cmpxchg": "compare_exchange",
}  # fmt: skip
_BARRIERS = ("barrier", "threadgroup_barrier", "simdgroup_barrier", "work_group_barrier")
# They order memory but wait for nobody, and the barrier that follows them does both.
_FENCES = (
    "memoryBarrier", "memoryBarrierShared", "memoryBarrierBuffer", "groupMemoryBarrier", "mem_fence"
)  # fmt: skip


@dataclass
class _Frame:
    """A helper function that is being inlined, or the kernel itself."""

    function: Node | None = None
    result: Place | None = None
    returned: Variable | None = None  # Carries a return out through the helper's own loops.
    loops: list[tuple[Node | None, Node | None, ChainMap[str, Any]]] = field(default_factory=list)


class Translator(Expressions):
    def __init__(self, k: Writer, type_table: Mapping[str, Type], unit: Node) -> None:
        super().__init__(k, type_table)
        self.functions: dict[str, list[tuple[Node, dict[str, Place | Row]]]] = defaultdict(list)
        self.outermost = self.names.maps[0]
        self._frames = [_Frame()]
        self._mutable = _mutable_names(unit)
        self._unreachable = False

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if not self._unreachable:
                self.visit(node)

    @contextmanager
    def scope(self, names: ChainMap[str, Place | Row] | None = None) -> Iterator[None]:
        outer, self.names = self.names, (self.names if names is None else names).new_child()
        yield
        self.names = outer

    def _nested(self, *nodes: Node) -> bool:
        """Translate the body of a branch or loop. Returns whether its end is never reached."""
        with self.scope():
            self.run(nodes)
        ended, self._unreachable = self._unreachable, False
        return ended

    def is_builtin(self, name: str) -> bool:
        return name in builtins.FUNCTIONS and name not in self.functions

    def is_shared(self, name: str) -> bool:
        return isinstance(self.names.get(name) or self.outermost.get(name), Cells)

    # Declarations.

    def define(self, name: str, meaning: Place | Row) -> None:
        if name in self.names.maps[0]:
            problem = f"'{name}' already exists"
            raise error_at(name, problem) if isinstance(name, Token) else KernelError(problem)
        self.names[str(name)] = meaning

    def storage(self, name: str, element: Type, shape: tuple[int, ...], shared: bool) -> Row:
        dtype, count = register_dtype(element.dtype), prod(shape) * lane_stride(element)
        limit = MAX_SHARED_BYTES if shared else MAX_LOCAL_BYTES
        if min(shape) < 1 or count * 4 > limit:
            raise KernelError(f"'{name}' must have at least one element and at most {limit} bytes")
        narrow = element.dtype if element.dtype.kind != "b" else dtype
        array = self.k.buffer(name, narrow, count, "shared" if shared else "local")
        return array_row(array, element, shape)

    def on_declaration(self, written: Node, *declarators: Node) -> None:
        words, declared = self._type(written)
        for declarator in declarators:
            name, *dimensions, initial = _children(declarator)
            if declared is None:
                raise error_at(name, f"'{name}' cannot be void")
            if "*" in words:
                self.define(name, self._pointer(declared, initial, name))
            elif dimensions or words & _SHARED:
                self.define(name, self._array(name, declared, words, dimensions, initial))
            else:
                value = declared.zero if initial is None else self._initial(initial, declared)
                self.define(name, self._variable(name, declared, words, value))

    def _type(self, written: Node) -> tuple[set[str], Type | None]:
        [name] = [token for token in _children(written) if token.type == "TYPE"]
        return set(map(str, written.children)), None if name == "void" else self.type_named(name)

    def _variable(self, name: str, declared: Type, words: set[str], value: Value) -> Place:
        if words & {"const", "constexpr", "constant", "__constant"} or name not in self._mutable:
            return read_only(value, f"the constant '{name}'")
        return register(self.k, declared, value)

    def _initial(self, node: Node, declared: Type) -> Value:
        if node.data == "list":
            return types.construct(declared, self.values(node))
        return self.typed(node, declared)

    def _pointer(self, element: Type, initial: Node | None, name: Token) -> Row:
        row = None if initial is None else self.visit(initial)
        if not isinstance(row, Row) or _registers(row.element) != _registers(element):
            raise error_at(name, f"wrong type: '{name}' must begin as a pointer to {element}")
        if name not in self._mutable:
            return row.advanced(const(0))
        offset = self.k.variable(row.offset())
        return replace(
            row, shape=(), offset=lambda: offset.value, move=lambda to: setattr(offset, "value", to)
        )

    def _array(
        self, name: str, element: Type, words: set[str], sizes: list[Node], initial: Node | None
    ) -> Place | Row:
        items = [] if initial is None else _items(initial)
        shape = tuple(self._length(size, len(items)) for size in sizes)
        shared = bool(words & _SHARED)
        if initial is not None and shared:
            raise KernelError("shared memory cannot have an initial value")
        row = self.storage(name, element, shape or (1,), shared)
        if not shared:
            flat = _flatten(items, shape)
            for position, item in flat.items():
                row.at(const(position)).set(self._initial(item, element))
            if len(flat) < prod(shape):  # What a shader has not written reads as zero, not as junk.
                first = next(i for i in range(prod(shape)) if i not in flat)
                self._clear(row, first, [i for i in flat if i > first])
        return row if shape else row.at(const(0))

    def _clear(self, row: Row, first: int, kept: Sequence[int]) -> None:
        with self.k.loop(prod(row.shape) - first) as counter:
            wanted = const(True)
            for position in kept:
                wanted &= counter + first != position
            with self.k.when(wanted):
                row.at(counter + first).set(row.element.zero)

    def _length(self, dimension: Node, default: int) -> int:
        if not (written := subtrees(dimension)):
            return default
        length = types.as_index(self.value(written[0]))
        if length.op != "const":
            raise error_at(dimension, "an array's length must be a constant")
        return int(length.data)

    # Control flow.

    def on_block(self, *nodes: Node) -> None:
        with self.scope():
            self.run(nodes)

    def on_effect(self, expression: Node | None) -> None:
        if expression is not None:
            self.visit(expression)

    def on_if(self, test: Node, then: Node, otherwise: Node | None = None) -> None:
        with self.k.when(self.condition(test)):
            self._nested(then)
        if otherwise is not None:
            with self.k.otherwise():
                self._nested(otherwise)

    def on_for(self, start: Node, test: Node | None, step: Node | None, body: Node) -> None:
        with self.scope():
            self.visit(start)
            self._loop(body, test, step, None)

    def on_while(self, test: Node, body: Node) -> None:
        self._loop(body, test, None, None)

    def on_do(self, body: Node, test: Node) -> None:
        self._loop(body, None, None, test)

    def _loop(self, body: Node, before: Node | None, step: Node | None, after: Node | None) -> None:
        frame = self._frames[-1]
        frame.loops.append((step, after, self.names))
        with self.k.forever():
            self._break_unless(before)
            if not self._nested(body):
                self._advance()
        frame.loops.pop()
        if frame.returned is not None and any(body.find_data("return")):
            with self.k.when(frame.returned.value):
                self.k.jump("break")

    def _advance(self) -> None:
        step, test, names = self._frames[-1].loops[-1]
        with self.scope(names):
            self.on_effect(step)
            self._break_unless(test)

    def _break_unless(self, test: Node | None) -> None:
        if test is not None:
            with self.k.when(~self.condition(test)):
                self.k.jump("break")

    def on_break(self) -> None:
        self._check_in_loop()
        self._jump("break")

    def on_continue(self) -> None:
        self._check_in_loop()
        self._advance()
        self._jump("continue")

    def _check_in_loop(self) -> None:
        if not self._frames[-1].loops:
            raise KernelError("this is not inside a loop")

    def _jump(self, kind: Any) -> None:
        self.k.jump(kind)
        self._unreachable = True

    def on_return(self, result: Node | None) -> None:
        frame = self._frames[-1]
        if (result is None) != (frame.result is None):
            raise KernelError("this return " + ("needs a value" if frame.result else "has a value"))
        if result is not None and frame.result is not None:
            frame.result.set(self.typed(result, frame.result.type))
        if frame.function is None:
            self._jump("return")
        elif frame.returned is not None:
            frame.returned.value = True
            self._jump("break")

    # Functions.

    def on_function(self, result: Node, name: Token, parameters: Node | None, body: Node) -> None:
        function = Node("function", [result, name, parameters, body])  # type: ignore[list-item]
        if any(self._signature(function) == self._signature(f) for f, _ in self.functions[name]):
            raise error_at(name, f"the function '{name}' already exists")
        self.functions[name].append((function, dict(self.names)))

    def on_prototype(self, *_: Node) -> None:
        """A helper is looked up when it is called, so it needs no declaration ahead."""

    def _signature(self, function: Node) -> list[Type | None]:
        return [self._type(_children(parameter)[0])[1] for parameter in _parameters(function)]

    def call(self, name: str, arguments: Sequence[Node]) -> Meaning:
        if name in self.functions:
            return self._inline(name, arguments)
        if name in _BARRIERS or name in _FENCES:
            if name in _BARRIERS:
                self.k.barrier()
            return None
        if name in _ATOMICS:
            return self._atomic(name, arguments)
        result = builtins.call(name, [self.value(node) for node in arguments], self.types)
        if result is None:
            known = [*self.functions, *builtins.FUNCTIONS, *_ATOMICS, *_BARRIERS]
            raise KernelError(unknown("function", name, known))
        return result

    def _atomic(self, name: str, arguments: Sequence[Node]) -> Value:
        kind, counts = _ATOMICS[name], name in ("atomic_inc", "atomic_dec")
        wanted = 1 if counts else 3 if kind == "compare_exchange" else 2
        if len(arguments) != wanted:
            raise KernelError(f"'{name}' takes {wanted} arguments")
        place = self.visit(arguments[0])
        place = place[const(0)] if isinstance(place, Row) else place
        if not isinstance(place, Place):
            raise KernelError("an atomic needs one integer in shared memory or in a buffer")
        *expected, value = [self.typed(node, place.type) for node in arguments[1:]] or [const(1)]
        if kind == "sub":
            kind, value = "add", 0 - value
        return place.atomic(kind, value, *expected)

    def _inline(self, name: str, nodes: Sequence[Node]) -> Meaning:
        given = [self.visit(node) for node in nodes]
        function, visible = self._overload(name, given)
        if any(frame.function is function for frame in self._frames):
            raise KernelError(f"'{name}' calls itself, which shaders cannot do")
        bound: list[tuple[Token, Place | Row]] = []
        copied_back: list[tuple[Place, Place]] = []
        for parameter, meaning, node in zip(_parameters(function), given, nodes, strict=True):
            written, label, *dimensions = _children(parameter)
            words, declared = self._type(written)
            if declared is None or isinstance(meaning, Row) != bool(dimensions or "*" in words):
                raise error_at(node, f"wrong type for the parameter '{label}'")
            if isinstance(meaning, Row):
                bound.append((label, self._row_argument(meaning, declared, words, label)))
                continue
            value = declared.zero if "out" in words else self.contents(meaning, node)
            value = types.coerce(value, declared, self.lenient)
            if words & {"out", "inout"}:
                own = register(self.k, declared, value)
                copied_back.append((self._as_place(meaning, node), own))
            else:
                own = self._variable(label, declared, words, value)
            bound.append((label, own))
        with self.scope(ChainMap(visible)):
            for label, argument in bound:
                self.define(label, argument)
            result = self._body(function)
        for theirs, own in copied_back:
            theirs.set(types.coerce(own.get(), theirs.type, self.lenient))
        return None if result is None else result.get()

    def _row_argument(self, row: Row, element: Type, words: set[str], name: str) -> Row:
        if _registers(row.element) != _registers(element):
            raise KernelError(f"wrong type: '{name}' needs elements of {element}")
        if self.lenient or words & {"out", "inout", "const", "*"} or name not in self._mutable:
            start = row.offset()
            return replace(row, offset=lambda: start, move=None)
        copy = self.storage(name, element, row.shape or (0,), False)  # GLSL passes arrays by value.
        with self.k.loop(prod(row.shape)) as counter:
            copy.at(counter).set(row.at(row.offset() + counter).get())
        return copy

    def _overload(self, name: str, given: Sequence[Meaning]) -> tuple[Node, dict[str, Any]]:
        found = [_type_of(meaning) for meaning in given]
        fitting = [f for f in self.functions[name] if len(_parameters(f[0])) == len(given)]
        if not fitting:
            raise KernelError(f"'{name}' does not take {len(given)} arguments")

        def likeness(candidate: tuple[Node, Any]) -> int:
            pairs = zip(self._signature(candidate[0]), found, strict=True)
            return sum(
                4 * (a.width == b.width) + (_registers(a) == _registers(b))
                for a, b in pairs
                if a and b
            )

        return max(fitting, key=likeness)

    def _body(self, function: Node) -> Place | None:
        written, name, _, body = _children(function)
        declared, nodes = self._type(written)[1], subtrees(body)
        frame = _Frame(function, register(self.k, declared, declared.zero) if declared else None)
        returns = list(body.find_data("return"))
        if declared and not returns:
            raise error_at(name, f"'{name}' returns no value")
        self._frames.append(frame)
        if all(node is nodes[-1] for node in returns):
            self.run(nodes)
        else:
            frame.returned = self.k.variable(False)
            with self.k.forever():
                if not self._nested(*nodes):
                    self.k.jump("break")
        self._frames.pop()
        return frame.result


def _children(node: Node) -> list[Any]:
    return list(node.children)


def _parameters(function: Node) -> list[Node]:
    listed = _children(function)[2]
    return [] if listed is None else [node for node in subtrees(listed) if node.data == "parameter"]


def _registers(declared: Type) -> Type:
    return Type(register_dtype(declared.dtype), declared.width)


def _type_of(meaning: Meaning) -> Type | None:
    if isinstance(meaning, Value):
        return types.type_of(meaning)
    if isinstance(meaning, Row):
        return meaning.element
    return None if meaning is None else meaning.type


def _items(initial: Node) -> list[Node]:
    if initial.data not in ("list", "array"):
        raise error_at(initial, "wrong type: an array begins as a list of its elements")
    return subtrees(initial if initial.data == "list" else initial.children[-1])


def _flatten(items: Sequence[Node], shape: Sequence[int]) -> dict[int, Node]:
    """An initial list's elements, by their row-major positions."""
    if len(items) > shape[0]:
        raise error_at(items[shape[0]], f"the array has only {shape[0]} elements")
    if len(shape) == 1:
        return dict(enumerate(items))
    return {
        row * prod(shape[1:]) + position: element
        for row, item in enumerate(items)
        for position, element in _flatten(_items(item), shape[1:]).items()
    }


def _mutable_names(unit: Node) -> set[str]:
    """Names that something may assign to. The others are bound to their values, and so fold."""
    helpers = {str(function.children[1]) for function in unit.find_data("function")}
    targets: list[Node] = []
    for node in unit.iter_subtrees():
        parts = subtrees(node)
        if node.data in ("assign", "step_after", "address"):
            targets.append(parts[0])
        elif node.data == "step_before":
            targets.append(parts[1])
        elif node.data == "method" and str(node.children[1]).startswith("Read"):
            targets += subtrees(parts[-1])[:1]
        elif node.data == "call" and node.children[0] in helpers:
            targets += subtrees(parts[-1])
    names = set()
    for target in targets:
        while target.data in ("index", "field", "sequence"):
            target = subtrees(target)[-1 if target.data == "sequence" else 0]
        if target.data == "name":
            names.add(str(target.children[0]))
    return names
