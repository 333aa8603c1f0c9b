"""A user's kernel as a graph primitive. The checking interpreter is its definition in NumPy.

Its inputs are sources, so they take prologues. Its outputs are sinks, and take epilogues, if it
provably stores every element and never reads one. Otherwise they are plain arrays that start as
zeros, so that a kernel computes the same whatever surrounds it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np

from fusewright.core.dtypes import U8, DType, HostArray
from fusewright.core.errors import KernelError, UnsupportedError
from fusewright.core.extent import ceil_div
from fusewright.core.target import Target
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, Site, schedules
from fusewright.lang.affine import INDEX_MAX
from fusewright.lang.arrays import Array
from fusewright.lang.indexing import Coords, flatten
from fusewright.lang.interpreter import interpret
from fusewright.lang.ir import Function, Memory, Statement, all_statements
from fusewright.lang.serial import serialize
from fusewright.lang.straighten import replaced
from fusewright.lang.uniformity import make_uniform
from fusewright.lang.values import Operand, Value, const, iota, splat, walk
from fusewright.lang.writer import Writer

Kind: TypeAlias = tuple[tuple[int, ...], DType]  # A shape and a dtype.
Workgroup: TypeAlias = tuple[int, int, int]

# What the `numpy` device pretends to be while it interprets a kernel.
INTERPRETER = Target(
    "numpy", max_threads=1024, max_shared_bytes=48 << 10, max_grid=INDEX_MAX, subgroup_size=32,
    narrow_access=True, int64=True, atoms=("simdgroup_f32",),
)  # fmt: skip

_MAX_PROVED_ELEMENTS = 1 << 22  # The proof runs the kernel's index arithmetic in NumPy.


class Port(Protocol):
    """A kernel's tensor. Coordinates must be in range where the mask is true."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def array(self) -> Array | None:
        """Its row-major memory, if it is no more than that."""

    def load(self, coords: Coords, mask: Value, fill: Operand = 0) -> Value: ...

    def store(self, coords: Coords, value: Operand, mask: Value) -> None: ...


@dataclass
class ArrayPort:
    shape: tuple[int, ...]
    dtype: DType
    array: Array

    def load(self, coords: Coords, mask: Value, fill: Operand = 0) -> Value:
        return self.array.load(flatten(coords, self.shape), mask, fill)

    def store(self, coords: Coords, value: Operand, mask: Value) -> None:
        self.array.store(flatten(coords, self.shape), value, mask)


@dataclass
class _FusedPort:
    shape: tuple[int, ...]
    dtype: DType
    end: Any  # A source, a sink, or None for an output that nothing uses.
    array = None

    def load(self, coords: Coords, mask: Value, fill: Operand = 0) -> Value:
        value: Value = self.end.load(coords, mask, fill)
        return value

    def store(self, coords: Coords, value: Operand, mask: Value) -> None:
        if self.end is not None:
            self.end.store(coords, value, mask)


Body: TypeAlias = Callable[[Writer, Sequence[Port], Sequence[Port]], None]


@dataclass(frozen=True)
class Custom(p.Defined):
    """Without a `workgroup`, any size will do."""

    name: str
    body: Body
    workgroup: Workgroup | None
    results: tuple[Kind, ...]
    raw: bool = True

    def compute(self, arrays: Sequence[HostArray]) -> HostArray:
        function, memories = _trace(self, [(array.shape, array.dtype) for array in arrays])
        results = [np.zeros(*kind) for kind in self.results]
        contents = [*map(np.ascontiguousarray, arrays), *results]
        data = {m: x.reshape(-1).view(U8) for m, x in zip(memories, contents, strict=True)}
        interpret(
            function, INTERPRETER, data, written={m: np.ones(x.size, bool) for m, x in data.items()}
        )
        _further[id(results[0])] = results[1:]
        weakref.finalize(results[0], _further.pop, id(results[0]))
        return results[0]


# The other results of a kernel that NumPy ran, for as long as its first result lives.
_further: dict[int, list[HostArray]] = {}


@dataclass(frozen=True)
class Further(p.Extra, p.Defined):
    def compute(self, arrays: Sequence[HostArray]) -> HostArray:
        return _further[id(arrays[0])][self.index - 1]


def call(op: Custom, inputs: Sequence[Tensor], complete: bool = False) -> list[Tensor]:
    """The results. `complete` promises that every element is stored, which saves proving it."""
    if not any(prod(shape) for shape, _ in op.results):
        return [ops.constant(np.zeros(*kind)) for kind in op.results]
    function, memories = _trace(op, [(tuple(map(int, x.shape)), x.dtype) for x in inputs])
    outputs = memories[len(inputs) :]
    reads = any(s.subject in outputs and s.results for s in all_statements(function.body))
    small = sum(prod(shape) for shape, _ in op.results) <= _MAX_PROVED_ELEMENTS
    fuses = not reads and (complete or (small and _stores_everything(function, outputs)))
    first = Tensor(replace(op, raw=not fuses), inputs, *op.results[0])
    return [first, *(Tensor(Further(i), [first], *kind) for i, kind in enumerate(op.results) if i)]


def coordinates(shape: Sequence[int]) -> list[Tensor]:
    """For each axis, its indices, shaped to broadcast along it."""
    return [
        ops.reshape(ops.arange(extent), [extent] + [1] * (len(shape) - 1 - axis))
        for axis, extent in enumerate(shape)
    ]


def mapped(
    formula: Value, operands: dict[Value, Tensor], shape: tuple[int, ...], dtype: DType
) -> Tensor:
    """An elementwise kernel's result. `operands` gives the tensor that each leaf stands for."""
    leaves = [x for x in walk([formula]) if x.op == "leaf"]
    result = ops.elementwise(
        lambda *values: replaced(formula, dict(zip(leaves, values, strict=True))),
        *(operands[x] for x in leaves),
        dtype=dtype,
    )
    return ops.broadcast_to(result, shape)


def workgroup_for(wanted: Workgroup | None, target: Target) -> Workgroup:
    if wanted is None:
        return (min(target.max_threads, 128), 1, 1)
    if prod(wanted) > target.max_threads and not target.is_serial:
        raise UnsupportedError(
            f"a workgroup of {wanted} is past this device's limit of {target.max_threads} threads"
        )
    return wanted


def make_portable(function: Function, target: Target) -> Function:
    """What every user's kernel goes through before it is printed or interpreted."""
    function = make_uniform(function)
    if target.is_serial and any(s.op == "barrier" for s in all_statements(function.body)):
        return serialize(function, target)
    shared = sum(int(memory.nbytes) for memory in function.memories if memory.space == "shared")
    if shared > target.max_shared_bytes and not target.is_serial:
        raise UnsupportedError(
            f"kernel '{function.name}' needs {shared:,} bytes of shared memory, "
            f"and this device has {target.max_shared_bytes:,}"
        )
    return function


def clear(k: Writer, array: Array) -> None:
    """The body of a kernel that zeroes an array, whole words at a time."""
    width = 16 // array.dtype.itemsize
    first = (k.workgroups(ceil_div(array.size, width * k.size)) * k.size + k.thread_id()) * width
    array.store(first + iota(width), 0, first + iota(width) < array.size)


def _trace(op: Custom, inputs: Sequence[Kind]) -> tuple[Function, list[Memory]]:
    k = Writer(op.name, INTERPRETER, workgroup_for(op.workgroup, INTERPRETER))

    def ports(kinds: Sequence[Kind], space: Any) -> list[ArrayPort]:
        return [
            ArrayPort(shape, dtype, k.buffer(f"{space}{i}", dtype, prod(shape), space))
            for i, (shape, dtype) in enumerate(kinds)
        ]

    sources, sinks = ports(inputs, "input"), ports(op.results, "output")
    op.body(k, sources, sinks)
    return make_uniform(k.finish()), [port.array.memory for port in sources + sinks]


def _stores_everything(function: Function, outputs: Sequence[Memory]) -> bool:
    """Run only what decides where the kernel stores, unless that depends on data."""
    needed: set[Any] = set()

    def sliced(body: Sequence[Statement]) -> list[Statement]:
        kept = []
        for old in body:
            new = replace(old, bodies=tuple(map(sliced, old.bodies)))
            if old.op == "store" and old.subject in outputs:
                stored = old.operands[2]
                new.operands = (*old.operands[:2], splat(const(0, stored.dtype), stored.width))
            elif old.op in ("break", "continue"):
                pass
            elif not (
                old.op == "return"
                or (old.op in ("declare", "assign") and old.subject in needed)
                or (not old.bodies and not needed.isdisjoint(old.results))
                or _matters(new)
            ):
                continue
            kept.append(new)
        return kept

    count = -1
    while count != (count := len(needed)):
        body = sliced(function.body)
        for statement in all_statements(body):
            needed.update(walk(statement.operands), [statement.subject] * (statement.op == "read"))
    if any(s.results and s.op not in ("read", "loop") for s in all_statements(body)):
        return False
    data = {memory: np.zeros(int(memory.nbytes), U8) for memory in outputs}
    written = {memory: np.zeros(int(memory.nbytes), bool) for memory in outputs}
    try:
        interpret(replace(function, body=body), INTERPRETER, data, written=written)
    except KernelError:
        return False
    return all(flags.all() for flags in written.values())


def _matters(statement: Statement) -> bool:
    """Whether a branch or loop holds anything, besides the jumps that end that same loop."""
    idle = ("if", "break", "continue") if statement.op != "if" else ()
    return any(s.op not in idle for body in statement.bodies for s in all_statements(body))


@schedules(Custom)
def custom_schedules(anchor: Tensor, context: Context) -> Iterator[Schedule]:
    op, target = anchor.op, context.target
    assert isinstance(op, Custom)

    def build(site: Site) -> None:
        used = {0: anchor, **site.extras(anchor)}
        if op.raw:
            used = {
                i: used[i] if i in used else site.temporary(*kind)
                for i, kind in enumerate(op.results)
            }
            for tensor in used.values():
                clear(site.kernel("clear", workgroup_for(None, target)), site.array(tensor, True))
        k = site.kernel(op.name, workgroup_for(op.workgroup, target))
        k.passes.append(lambda function: make_portable(function, target))
        sinks: list[Port] = [
            ArrayPort(*kind, site.array(used[i], True))
            if op.raw
            else _FusedPort(*kind, site.sink(used[i]) if i in used else None)
            for i, kind in enumerate(op.results)
        ]
        sources = [
            _FusedPort(tuple(map(int, x.shape)), x.dtype, site.source(x)) for x in anchor.inputs
        ]
        op.body(k, sources, sinks)

    yield Schedule(op.name, target.rates.dispatch_us, build)
