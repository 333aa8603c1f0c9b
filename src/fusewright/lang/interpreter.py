"""The checking interpreter: runs a kernel's IR in NumPy and refuses what a device would let pass.

All threads of a batch of workgroups advance together under a mask of the active ones. Every value
is an array over (workgroup, thread, lane), with extent 1 on the first two where it does not vary.
Inactive threads compute garbage, which nothing may look at.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any, NoReturn, TypeAlias

import numpy as np

from fusewright.core.dtypes import F32, F64, I32, U8, U32, DType, HostArray
from fusewright.core.errors import KernelError
from fusewright.core.extent import evaluate
from fusewright.core.target import Target
from fusewright.lang import semantics
from fusewright.lang.atoms import Atom, Layout
from fusewright.lang.formula import evaluate_step
from fusewright.lang.interpreter_memory import CheckedMemory, FaultError
from fusewright.lang.ir import Function, Memory, Statement, Variable, all_statements
from fusewright.lang.values import Number, Value, walk

# Called with the machine, the statement and the mask of active threads, of which there is some.
Handler: TypeAlias = Callable[["Machine", Statement, HostArray], None]
HANDLERS: dict[str, Handler] = {}

_EVERYONE = np.ones((1, 1, 1), bool)
_NO_ONE = np.zeros((1, 1, 1), bool)
_BATCH_THREADS = 1 << 15
_BATCH_BYTES = 1 << 27


def executes(*ops: str) -> Callable[[Handler], Handler]:
    """Register what a kind of statement does."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def interpret(
    function: Function,
    target: Target,
    memory: Mapping[Memory, HostArray],
    scalars: Mapping[Value, Number] | None = None,
    extents: Mapping[str, int] | None = None,
    written: Mapping[Memory, HostArray] | None = None,
) -> None:
    """Run a kernel on `memory`, which holds the bytes of each argument that it uses, as uint8.

    `written` may give an argument one bool for each byte, which is checked and kept up to date.
    Without that, inputs count as written and outputs as unwritten.
    """
    arguments = {}
    for argument, data in memory.items():
        flags = (written or {}).get(argument)
        is_output = argument.space == "output"
        if flags is None and is_output:
            flags = np.zeros(data.size, bool)
        arguments[argument] = CheckedMemory(data, flags, races=is_output)
    extents = extents or {}
    count = prod(evaluate(extent, extents) for extent in function.grid)
    statements = all_statements(function.body)
    cluster = next((s.data for s in statements if s.op == "cluster_open"), 1)
    step = max(_batch_size(function, extents) // cluster, 1) * cluster
    with np.errstate(all="ignore"):
        for first in range(0, count, step):
            workgroups = np.arange(first, min(first + step, count))
            machine = Machine(function, target, arguments, scalars or {}, extents, workgroups)
            machine.run(function.body, _EVERYONE)


def _batch_size(function: Function, extents: Mapping[str, int]) -> int:
    threads = prod(function.workgroup)
    values = walk([x for statement in all_statements(function.body) for x in statement.operands])
    nbytes = threads * sum(4 * value.width for value in values) + 1
    for memory in function.memories:
        if not memory.is_argument:
            copies = threads if memory.space == "local" else 2
            nbytes += 2 * copies * evaluate(memory.nbytes, extents)
    return max(1, min(_BATCH_THREADS // threads, _BATCH_BYTES // nbytes))


class Machine:
    """The state of one batch of workgroups."""

    def __init__(
        self,
        function: Function,
        target: Target,
        arguments: Mapping[Memory, CheckedMemory],
        scalars: Mapping[Value, Number],
        extents: Mapping[str, int],
        workgroups: HostArray,
    ) -> None:
        self.function, self.target, self.extents = function, target, extents
        self.shape = (len(workgroups), prod(function.workgroup))
        self.memories = dict(arguments)
        self.variables: dict[Variable, HostArray] = {}
        self.state: dict[str, Any] = {}  # For statements that other modules register.
        self.has_waited = not target.dependent_launch
        self.statement = Statement("start")
        # Each known value, with the depth of the innermost loop that it varies in.
        self._known: dict[Value, tuple[HostArray, int]] = {}
        self._by_depth: list[list[Value]] = [[]]
        self._returned = self._continued = _NO_ONE
        self._iterations = np.zeros((1, 1, 1), I32)

        groups, threads = workgroups[:, None, None], np.arange(self.shape[1])[None, :, None]
        self._threads = (groups * self.shape[1] + threads).astype(I32)
        grid = [evaluate(extent, extents) for extent in function.grid]
        self._ids = _ids("workgroup", groups, grid) | _ids("thread", threads, function.workgroup)
        for value, name in function.builtins.items():
            self.define(value, self._ids[name])
        for value, number in scalars.items():
            self.define(value, np.full((1, 1, 1), number, value.dtype))

    # Values.

    def define(self, value: Value, array: HostArray) -> None:
        """Give a statement's result its contents."""
        self._known[value] = (_widen(array, value.width), len(self._by_depth) - 1)
        self._by_depth[-1].append(value)

    def value(self, root: Value) -> HostArray:
        known, pending = self._known, [root]
        while pending:
            value = pending[-1]
            if value in known:
                pending.pop()
            elif missing := [arg for arg in value.args if arg not in known]:
                pending += missing
            else:
                args = [known[arg] for arg in value.args]
                depth = max((depth for _, depth in args), default=0)
                known[value] = (self._compute(value, [array for array, _ in args]), depth)
                self._by_depth[depth].append(value)
        return known[root][0]

    def everywhere(self, value: Value) -> HostArray:
        """A value with an entry for every thread."""
        return np.broadcast_to(self.value(value), (*self.shape, value.width))

    def _compute(self, value: Value, args: list[HostArray]) -> HostArray:
        match value.op:
            case "leaf":
                self.fail(f"uses '{value.data}', which has no value here")
            case "const":
                return np.full((1, 1, 1), value.data, value.dtype)
            case "extent":
                return np.full((1, 1, 1), evaluate(value.data, self.extents), I32)
            case "iota":
                return np.arange(value.width, dtype=I32)[None, None]
            case "slice":
                return args[0][..., value.data : value.data + value.width]
            case "join":
                shape = np.broadcast_shapes(*(arg.shape[:2] for arg in args))
                parts = [np.broadcast_to(arg, (*shape, arg.shape[2])) for arg in args]
                return np.concatenate(parts, axis=2)
            case "bitcast":
                return np.ascontiguousarray(args[0]).view(value.dtype)
        return evaluate_step(value, args)

    # Control flow.

    def run(self, body: Sequence[Statement], active: HostArray) -> HostArray:
        """Run a block, and return the threads that reach its end."""
        if not active.any():
            return _NO_ONE
        active = _EVERYONE if active.all() else active
        for statement in body:
            self.statement = statement
            match statement.op:
                case "if":
                    test = self.value(statement.operands[0])
                    then = self.run(statement.bodies[0], active & test)
                    active = then | self.run(statement.bodies[1], active & ~test)
                case "loop" | "forever":
                    self._loop(statement, active)
                    active = active & ~self._returned
                case "break":
                    return _NO_ONE
                case "continue":
                    self._continued = self._continued | active
                    return _NO_ONE
                case "return":
                    self._returned = self._returned | active
                    return _NO_ONE
                case op:
                    HANDLERS[op](self, statement, active)
                    continue
            if not active.any():
                return _NO_ONE
            active = _EVERYONE if active.all() else active
        return active

    def _loop(self, loop: Statement, active: HostArray) -> None:
        outer, turn = self._continued, 0
        stop = self.value(loop.operands[0]) if loop.op == "loop" else np.inf
        while (active := active & (turn < stop)).any():
            if limit := self.target.max_loop_iterations:
                self._iterations = self._iterations + active
                if (too_many := self._iterations > limit).any():
                    self.fail(f"exceeds the target's {limit} loop iterations", too_many)
            self._by_depth.append([])
            self._continued = _NO_ONE
            for counter in loop.results:
                self.define(counter, np.full((1, 1, 1), turn, I32))
            active = self.run(loop.bodies[0], active)
            active = active | self._continued
            for value in self._by_depth.pop():
                self._known.pop(value, None)
            turn += 1
        self._continued = outer

    def together(self, active: HostArray, size: int, what: str) -> None:
        """Require that each run of `size` threads is active as a whole or not at all."""
        if active.shape[1] > 1:
            leaders = np.arange(self.shape[1]) // size * size
            if (differs := active != active[:, leaders]).any():
                some = np.logical_or.reduceat(differs, np.unique(leaders), axis=1)
                self.fail(f"misses {what} that others reach", some[:, leaders // size] & ~active)

    def fail(self, problem: str, who: HostArray | None = None) -> NoReturn:
        """Raise for the current statement, naming the first of the flagged threads."""
        culprit = "a thread"
        if who is not None:
            culprit = self.describe_thread(*np.argwhere(who)[0][:2])
        place = f"{self.statement.origin}: " if self.statement.origin else ""
        raise KernelError(f"{place}in kernel '{self.function.name}', {culprit} {problem}")

    def describe_thread(self, workgroup: int, thread: int) -> str:
        def position(kind: str, at: int) -> tuple[int, ...]:
            return tuple(int(self._ids[f"{kind}_{axis}"].flat[at]) for axis in "xyz")

        return (
            f"thread {position('thread', thread)} of workgroup {position('workgroup', workgroup)}"
        )

    # Memory. `index` names the first of `width` elements; `valid` includes the active mask.

    def load(
        self, memory: Memory, dtype: DType, width: int, index: HostArray, valid: HostArray
    ) -> HostArray:
        """Zero where `valid` is false."""
        with self._access(memory, dtype, width, index, valid) as (cells, positions, threads, where):
            found = cells.read(dtype, positions, threads)
        if where is None:
            return found
        result = np.zeros(where.shape, dtype)
        result[where] = found
        return result

    def store(self, memory: Memory, index: HostArray, valid: HostArray, values: HostArray) -> None:
        access = self._access(memory, values.dtype, values.shape[2], index, valid)
        with access as (cells, positions, threads, where):
            values = np.broadcast_to(values, (*self.shape, values.shape[2]))
            cells.write(positions, values if where is None else values[where], threads)

    def forget(
        self, memory: Memory, dtype: DType, width: int, index: HostArray, valid: HostArray
    ) -> None:
        """Make elements count as unwritten, as the destination of a copy in flight is."""
        with self._access(memory, dtype, width, index, valid) as (cells, positions, _, _):
            cells.mark(dtype, positions, False)

    def update(
        self, memory: Memory, kind: str, index: HostArray, valid: HostArray, *operands: HostArray
    ) -> HostArray:
        """Atomic updates, in the order of the threads."""
        dtype, step = operands[0].dtype, _ATOMICS[kind]
        result = np.zeros((*self.shape, 1), dtype)
        chosen = np.broadcast_to(valid, result.shape)
        with self._access(memory, dtype, 1, index, valid) as (cells, positions, threads, _):
            elements = cells.claim_atomically(dtype, positions, threads)
        before = []
        columns = [np.broadcast_to(operand, result.shape)[chosen] for operand in operands]
        for position, *numbers in zip(positions.flat, *columns, strict=True):
            before.append(elements[position])
            elements[position] = step(before[-1], *numbers)
        result[chosen] = before
        return result

    @contextmanager
    def _access(
        self, memory: Memory, dtype: DType, width: int, index: HostArray, valid: HostArray
    ) -> Iterator[tuple[CheckedMemory, HostArray, HostArray, HostArray | None]]:
        """Check an access. Yields its valid positions, their threads, and their mask."""
        cells = self._memory(memory)
        if memory.space in ("input", "output") and not self.has_waited and valid.any():
            self.fail(f"touches '{memory.name}' before the wait for the previous kernel", valid)
        nbytes = evaluate(memory.nbytes, self.extents)
        size = (min(nbytes, cells.data.size) if memory.is_argument else nbytes) // dtype.itemsize
        elements = index.astype(np.intp) + np.arange(width)

        def refuse(template: str, who: HostArray) -> NoReturn:
            element = np.broadcast_to(elements, who.shape)[who][0]
            self.fail(template.format(f"element {element} of '{memory.name}'"), who)

        if index.min() < 0 or int(index.max()) + width > size:
            outside = valid & ((elements < 0) | (elements >= size))
            if outside.any():
                refuse(f"is out of range at {{}}, which has {size} of {dtype}", outside)
        if width > 1 and not self.target.free_vector_access:
            misaligned = _widen(valid & (index % width != 0), width)
            if misaligned.any():
                refuse(f"accesses {width} lanes at {{}}, which is misaligned", misaligned)

        positions, threads = elements, self._threads
        if not memory.is_argument:
            owners = np.arange(self._copies(memory)).reshape(self.shape[0], -1, 1)
            positions = elements + owners * (_padded(nbytes) // dtype.itemsize)
        if memory.space in ("constant", "input"):
            threads = threads[:1, :1]  # They need no record, so equal reads are made once.
        positions, threads, where = np.broadcast_arrays(positions, threads, valid)
        try:
            if valid.all():
                yield cells, positions, threads, None
            else:
                yield cells, positions[where], threads[where], where
        except FaultError as fault:
            who = np.zeros(where.shape, bool)
            who[where] = fault.which.ravel()
            racing = memory.space == "shared" and "another thread" in fault.template
            refuse(fault.template + (", with no barrier between (a race)" if racing else ""), who)

    def _copies(self, memory: Memory) -> int:
        return self.shape[0] if memory.space == "shared" else prod(self.shape)

    def _memory(self, memory: Memory) -> CheckedMemory:
        if memory not in self.memories:
            if memory.is_argument:
                self.fail(f"uses '{memory.name}', which is not bound")
            nbytes = self._copies(memory) * _padded(evaluate(memory.nbytes, self.extents))
            races = memory.space == "shared" and self.shape[1] > 1
            self.memories[memory] = CheckedMemory(
                np.zeros(nbytes, U8), np.zeros(nbytes, bool), races
            )
        return self.memories[memory]


def _ids(kind: str, numbers: HostArray, counts: Sequence[int]) -> dict[str, HostArray]:
    return {
        f"{kind}_{name}": (numbers // prod(counts[:axis]) % counts[axis]).astype(I32)
        for axis, name in enumerate("xyz")
    }


def _padded(nbytes: int) -> int:
    return -(-nbytes // 8) * 8


def _widen(array: HostArray, width: int) -> HostArray:
    return array if array.shape[2] == width else np.broadcast_to(array, (*array.shape[:2], width))


_ATOMICS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "exchange": lambda old, new: new,
    "compare_exchange": lambda old, new, expected: new if old == expected else old,
}


@executes("load")
def _load(machine: Machine, statement: Statement, active: HostArray) -> None:
    [result] = statement.results
    index, mask, fill = map(machine.value, statement.operands)
    found = machine.load(statement.subject, result.dtype, result.width, index, mask & active)
    machine.define(result, found if mask.all() else np.where(mask, found, fill))


@executes("store")
def _store(machine: Machine, statement: Statement, active: HostArray) -> None:
    index, mask, value = map(machine.value, statement.operands)
    machine.store(statement.subject, index, mask & active, value)


@executes("atomic")
def _atomic(machine: Machine, statement: Statement, active: HostArray) -> None:
    index, mask, *operands = map(machine.value, statement.operands)
    before = machine.update(statement.subject, statement.data, index, mask & active, *operands)
    machine.define(statement.results[0], before)


@executes("declare", "assign")
def _assign(machine: Machine, statement: Statement, active: HostArray) -> None:
    variable = statement.subject
    value = _widen(machine.value(statement.operands[0]), variable.width)
    if statement.op == "assign" and active is not _EVERYONE:
        value = np.where(active, value, machine.variables[variable])
    machine.variables[variable] = value


@executes("read")
def _read(machine: Machine, statement: Statement, active: HostArray) -> None:
    machine.define(statement.results[0], machine.variables[statement.subject])


@executes("pin", "prefetch")
def _pin(machine: Machine, statement: Statement, active: HostArray) -> None:
    """Hints: where a pure value is computed, or what is in cache, changes nothing."""


@executes("wait")
def _wait(machine: Machine, statement: Statement, active: HostArray) -> None:
    machine.has_waited = True


@executes("barrier")
def _barrier(machine: Machine, statement: Statement, active: HostArray) -> None:
    machine.together(active, machine.shape[1], "a barrier")
    arrived = np.broadcast_to(active[:, 0, 0], machine.shape[:1])
    for memory, cells in machine.memories.items():
        if memory.space == "shared" and cells.races:
            cells.synchronize(arrived)


@executes("shuffle")
def _shuffle(machine: Machine, statement: Statement, active: HostArray) -> None:
    size = machine.target.subgroup_size
    if not size:
        machine.fail("shuffles, but the target has no subgroups")
    machine.together(active, size, "a shuffle")
    threads = np.arange(machine.shape[1])[None, :, None]
    lane = machine.value(statement.operands[1])
    lane = lane ^ (threads % size) if statement.data == "xor" else lane
    source = threads // size * size + lane
    absent = (lane < 0) | (lane >= size) | (source >= machine.shape[1])
    if (absent & active).any():
        machine.fail("shuffles from a lane outside its subgroup", absent & active)
    values = machine.everywhere(statement.operands[0])
    machine.define(statement.results[0], np.take_along_axis(values, source * ~absent, axis=1))


@executes("mma")
def _mma(machine: Machine, statement: Statement, active: HostArray) -> None:
    atom: Atom = statement.data
    if machine.shape[1] % atom.lanes:
        machine.fail(f"needs whole subgroups of {atom.lanes} for '{atom.name}'")
    machine.together(active, atom.lanes, "a matrix product")
    a, b, c = map(machine.everywhere, statement.operands)
    left = gather_matrix(operand_bits(a, atom), atom.a, atom.m, atom.k)
    right = gather_matrix(operand_bits(b, atom), atom.b, atom.k, atom.n)
    product = (left @ right).reshape(len(left), -1)[:, _places(atom.c, atom.n)]
    total = c + semantics.convert(product, atom.accumulator).reshape(c.shape)
    machine.define(statement.results[0], total)


def operand_bits(x: HostArray, atom: Atom) -> HostArray:
    """What the hardware sees of an operand, in a float type that multiplies it exactly enough."""
    if x.dtype == F32 and atom.mantissa_bits < 23:
        dropped = 23 - atom.mantissa_bits
        return (x.view(U32) >> dropped << dropped).view(F32)
    return x.astype(F32 if x.dtype.kind == "f" else F64)


def gather_matrix(fragments: HostArray, layout: Layout, rows: int, columns: int) -> HostArray:
    """Each subgroup's matrix, from its threads' fragments."""
    order = np.argsort(_places(layout, columns))
    return fragments.reshape(-1, rows * columns)[:, order].reshape(-1, rows, columns)


@cache
def _places(layout: Layout, columns: int) -> HostArray:
    """The row-major position in the matrix of each (lane, element)."""
    lanes, elements = np.indices((1 << len(layout.lane_bits), layout.elements))
    row, column = layout.at(lanes, elements)
    return np.ravel(row * columns + column)


@executes("print")
def _print(machine: Machine, statement: Statement, active: HostArray) -> None:
    values = [machine.everywhere(operand) for operand in statement.operands]
    for group, thread in np.argwhere(np.broadcast_to(active[..., 0], machine.shape)):
        lanes = [value[group, thread] for value in values]
        shown = [lane if len(lane) > 1 else lane[0] for lane in lanes]
        print(f"{machine.describe_thread(group, thread)}:", statement.data, *shown)
