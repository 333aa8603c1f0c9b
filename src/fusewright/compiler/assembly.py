"""Assembly: traced units, their constants and a memory plan make a `Program`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.compiler.fusion import arithmetic_cost
from fusewright.compiler.memory import Access, Lifetime, dependencies, plan_memory
from fusewright.compiler.textures import choose_textures, share_textures
from fusewright.compiler.tracing import CONSTANTS, ERROR_WORD, Trace, TracedKernel
from fusewright.compiler.units import Unit
from fusewright.core.dtypes import I32, DType
from fusewright.core.errors import UnsupportedError
from fusewright.core.extent import Extent, product
from fusewright.core.program import (
    Binding,
    Buffer,
    Dispatch,
    Kernel,
    Program,
    Role,
    Texture,
    padded_bytes,
)
from fusewright.core.target import Target
from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor, placeholder

_UNORDERED = ("constant", "error", "input")


@dataclass(frozen=True)
class Port:
    """A buffer that the caller supplies. State is one buffer for its old and its new tensor."""

    name: str
    role: Role
    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class _Launch:
    unit: Unit
    trace: Trace
    traced: TracedKernel
    tensors: list[Tensor]
    schedule: str

    @property
    def operands(self) -> list[Tensor | None]:
        """The tensor behind each parameter, if there is one."""
        return [self.tensors[at] if at >= 0 else None for at in self.traced.arguments]

    def accesses(self, bindings: Sequence[Binding]) -> Iterator[Access]:
        concats = {
            c for group in self.unit.groups for parts in group.parts.values() for c, _ in parts
        }
        parameters = self.kernel({}).parameters
        for binding, parameter, tensor in zip(bindings, parameters, self.operands, strict=True):
            is_part = tensor in concats and len(self.trace.kernels) == 1
            yield Access(binding, parameter.writes, tensor if is_part else None)

    def kernel(self, textures: Mapping[Tensor, Texture]) -> Kernel:
        return self.traced.variants.kernel(
            [t if t is None else textures.get(t) for t in self.operands]
        )


def assemble(
    steps: Sequence[tuple[Unit, Trace, str]],
    ports: Sequence[Port],
    storage: Mapping[Tensor, DType],
    errors: Sequence[str],
    target: Target,
) -> Program:
    launches = []
    for unit, trace, schedule in steps:
        temporaries = [
            placeholder("", t.shape, t.dtype) for t in trace.tensors[len(unit.tensors) :]
        ]
        tensors = unit.tensors + temporaries
        launches += [_Launch(unit, trace, traced, tensors, schedule) for traced in trace.kernels]

    for launch in launches:
        if len(launch.traced.arguments) > target.max_buffers:
            raise UnsupportedError(
                f"{launch.unit.members[0].origin or 'an operation'} needs more than the "
                f"{target.max_buffers} buffers that this device can bind"
            )

    def nbytes(tensor: Tensor) -> Extent:
        return _checked_bytes(tensor, storage.get(tensor, tensor.dtype), target)

    buffers: list[Buffer] = []
    places: dict[Tensor, Binding] = {}

    def add(buffer: Buffer) -> Binding:
        buffers.append(buffer)
        return Binding(len(buffers) - 1, 0, buffer.nbytes)

    for port in ports:
        first = port.tensors[0]
        dtype = storage.get(first, first.dtype)
        binding = add(Buffer(port.name, port.role, nbytes(first), first.shape, dtype))
        places.update(dict.fromkeys(port.tensors, binding))

    lifetimes: dict[Tensor, Lifetime] = {}
    for number, launch in enumerate(launches):
        for tensor in launch.operands:
            if tensor is not None and tensor not in places:
                life = lifetimes.get(tensor) or Lifetime(nbytes(tensor), number, number)
                lifetimes[tensor] = replace(life, last=number)
    stored = {tensor: storage.get(tensor, tensor.dtype) for tensor in lifetimes}
    textures = choose_textures([(x.traced.variants, x.operands) for x in launches], stored, target)
    for buffer, users in share_textures(textures, lifetimes):
        places.update(dict.fromkeys(users, add(buffer)))
    layout = plan_memory({t: life for t, life in lifetimes.items() if t not in textures}, target)
    scratch = [add(Buffer(f"scratch{i}", "scratch", size)) for i, size in enumerate(layout.sizes)]
    for tensor, place in layout.places.items():
        places[tensor] = replace(place, buffer=scratch[place.buffer].buffer)

    may_fail = any(ERROR_WORD in launch.traced.arguments for launch in launches)
    error_word = add(Buffer("error", "error", padded_bytes(4), (1,), I32)) if may_fail else None
    constants: dict[tuple[object, ...], Binding] = {}

    def bind(launch: _Launch, argument: int) -> Binding:
        if argument == ERROR_WORD and error_word is not None:
            return error_word
        if argument != CONSTANTS:
            return places[launch.tensors[argument]]
        # Unrolled recurrent steps repeat one kernel with the same weights.
        key = (id(launch.traced), *(t for t in launch.tensors if t.data is not None))
        if key not in constants:
            data = launch.trace.constants(launch.traced, launch.tensors)
            _check_binding(data.nbytes, f"the weights of {launch.unit.members[0].origin}", target)
            constants[key] = add(
                Buffer(f"weights{len(constants)}", "constant", data.nbytes, data=data)
            )
        return constants[key]

    bindings = [tuple(bind(launch, at) for at in launch.traced.arguments) for launch in launches]
    edges = dependencies(
        [
            [a for a in launch.accesses(bound) if buffers[a.binding.buffer].role not in _UNORDERED]
            for launch, bound in zip(launches, bindings, strict=True)
        ]
    )
    dispatches = [
        Dispatch(
            launch.kernel(textures), launch.traced.grid, bound, launch.traced.scalars, after,
            launch.unit.operators, launch.schedule, _boundary(launch.unit),
            flops=sum(map(_flops, launch.unit.computed)) // len(launch.trace.kernels),
            moved_bytes=sum(binding.nbytes for binding in bound),
        )
        for launch, bound, after in zip(launches, bindings, edges, strict=True)
    ]  # fmt: skip
    return Program(tuple(buffers), tuple(dispatches), tuple(errors) if may_fail else ())


def _checked_bytes(tensor: Tensor, dtype: DType, target: Target) -> Extent:
    what = f"a tensor of shape {list(tensor.shape)}" + (tensor.origin and f" from {tensor.origin}")
    # Tiles overhang a tensor's end, and their indices must not overflow either.
    if tensor.size > (1 << 31) - (1 << 24):
        raise UnsupportedError(f"{what} has more elements than 32-bit indices can address")
    nbytes = padded_bytes(tensor.size * dtype.itemsize)
    _check_binding(nbytes, what, target)
    return nbytes


def _check_binding(nbytes: Extent, what: str, target: Target) -> None:
    if nbytes > target.max_binding_bytes:
        raise UnsupportedError(
            f"{what}: {nbytes} bytes are more than the {target.max_binding_bytes} that this "
            "device can bind; use a smaller batch or another device"
        )


def _flops(tensor: Tensor) -> Extent:
    match tensor.op:
        case p.Conv():
            return 2 * tensor.size * product(tensor.inputs[1].shape[1:])
        case p.MatMul():
            return 2 * tensor.size * tensor.inputs[0].shape[-1]
        case p.Attention():
            q, k = tensor.inputs[:2]
            return 2 * k.shape[-2] * (q.size + tensor.size)
    if isinstance(tensor.op, p.LIGHT):
        return tensor.size * arithmetic_cost(tensor)
    return tensor.inputs[0].size if tensor.inputs else tensor.size


def _boundary(unit: Unit) -> str:
    users = [user for tensor in unit.writes for user in unit.fusion.users.get(tensor, ())]
    users = [user for user in users if user not in set(unit.members)]
    while len(users) == 1 and isinstance(users[0].op, p.Reshape | p.Transpose):
        users = unit.fusion.users[users[0]]
    if not users:
        return "its results are outputs"
    name = users[0].origin or type(users[0].op).__name__
    if len(users) > 1:
        return f"{len(users)} operations use its results"
    if isinstance(users[0].op, p.LIGHT):
        return f"{name} needs other elements of its result, or a later kernel's"
    return f"{name} is faster in a kernel of its own"
