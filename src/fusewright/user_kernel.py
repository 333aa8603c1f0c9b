"""`kernel`: a kernel that the user writes once, in Python, for every device."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, overload

from fusewright.core.dtypes import F32, F64, I32, register_dtype
from fusewright.core.errors import InputError, KernelError
from fusewright.core.specs import TensorSpec
from fusewright.frontends.custom import accepted
from fusewright.fusion import Fused
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor, originating_from
from fusewright.kernels import custom
from fusewright.kernels.custom import INTERPRETER, Kind, Port, Workgroup
from fusewright.lang.indexing import Coords
from fusewright.lang.ir import Statement
from fusewright.lang.straighten import NotStraight, straighten
from fusewright.lang.values import TRUE, Operand, Value, cast, const, leaf, walk
from fusewright.lang.writer import Writer
from fusewright.runtimes.base import Device
from fusewright.toolkit.builder import Builder, extents
from fusewright.toolkit.shapes import as_operand, result_kind, three
from fusewright.toolkit.views import View

_NOT_THE_USER = (str(Path(__file__).parent / "_")[:-1], contextlib.__file__)


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


class _Definition:
    """The user's function, as a function of tensors."""

    def __init__(
        self,
        function: Callable[..., None],
        outputs: Any,
        workgroup: Workgroup | None,
        complete: bool,
    ) -> None:
        self.function, self.outputs, self.workgroup = function, outputs, workgroup
        self.__name__, self.__doc__ = getattr(function, "__name__", "kernel"), function.__doc__
        self.complete = complete
        self.__module__ = function.__module__
        self.__signature__ = inspect.signature(function)

    def __call__(self, *operands: Any, **options: Any) -> Any:
        tensors = [
            ops.astype(x, F32) if x.dtype == F64 else x for x in map(ops.as_tensor, operands)
        ]
        results = self._results(
            [TensorSpec("", tuple(map(int, x.shape)), x.dtype) for x in tensors], options
        )
        try:
            self.__signature__.bind(None, *tensors, *results, **options)
        except TypeError as error:
            count = f"{len(tensors)} inputs and {len(results)} outputs"
            raise InputError(f"kernel '{self.__name__}' does not take {count}: {error}") from None
        body = partial(self._trace, Builder, options)
        with originating_from(self.__name__):
            made = None if self.workgroup else self._as_maps(tensors, results, options)
            made = made or custom.call(
                custom.Custom(self.__name__, body, self.workgroup, results), tensors, self.complete
            )
        return made[0] if len(made) == 1 else tuple(made)

    def _results(self, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[Kind, ...]:
        given = self.outputs
        if callable(given):
            given = given(*inputs, **accepted(given, options))
        elif given is None and not inputs:
            raise KernelError(f"kernel '{self.__name__}' has no inputs, so it needs outputs=")
        dtype = inputs[0].dtype if inputs else F32
        described = given if isinstance(given, list) else [inputs[0] if given is None else given]
        return tuple(result_kind(one, dtype) for one in described)

    def _trace(
        self,
        builder: Callable[[Writer], Builder],
        options: dict[str, Any],
        k: Writer,
        sources: Sequence[Port],
        sinks: Sequence[Port],
    ) -> None:
        k.locate = _users_line if k.target is INTERPRETER else None
        names = [
            p.name
            for p in self.__signature__.parameters.values()
            if p.kind <= p.POSITIONAL_OR_KEYWORD
        ][1:]
        arguments: list[Any] = []
        for position, port in enumerate([*sources, *sinks]):
            name, is_output = (
                names[position] if position < len(names) else f"array{position}",
                position >= len(sources),
            )
            view = View(k, name, port, is_output)
            arguments.append(view if port.shape or is_output else view[()])
        if self.function(builder(k), *arguments, **options) is not None:
            raise KernelError(f"kernel '{self.__name__}' must store its results, not return them")

    def _as_maps(
        self, tensors: Sequence[Tensor], results: Sequence[Kind], options: dict[str, Any]
    ) -> list[Tensor] | None:
        """If each thread computes one element from the same element of each input: formulas."""
        k, shape = Writer(self.__name__, INTERPRETER, 2), results[0][0]
        here = [leaf(f"i{axis}", I32, bounds=(0, max(n - 1, 0))) for axis, n in enumerate(shape)]
        operands = dict(zip(here, custom.coordinates(shape), strict=True))
        sources = [_Probe(tuple(map(int, x.shape)), x.dtype, k, here, shape) for x in tensors]
        sinks = [_Probe(*kind, k, here, shape) for kind in results]
        loads = {probe: leaf("x", register_dtype(probe.dtype)) for probe in sources}
        operands |= dict(zip(loads.values(), tensors, strict=True))
        stored: dict[_Probe, Value] = {}

        def effect(statement: Statement, values: list[Value], active: Value) -> Sequence[Value]:
            if statement.op == "get" and statement.subject in loads:
                return [loads[statement.subject]]
            if statement.op != "put" or active is not TRUE or statement.subject.shape != shape:
                raise NotStraight
            stored[statement.subject] = values[0]
            return ()

        try:
            self._trace(partial(_Pointwise, here=here, shape=shape), options, k, sources, sinks)
            straighten(k.finish().body, effect)
        except NotStraight:
            return None
        used = [x for x in walk(list(stored.values())) if x.op == "leaf" or x.width > 1]
        if len(stored) < len(sinks) or any(x not in operands for x in used):
            return None
        return [custom.mapped(stored[sink], operands, shape, sink.dtype) for sink in sinks]


@dataclass(eq=False)
class _Probe:
    """A port that records accesses to the thread's own element, and refuses any other."""

    shape: tuple[int, ...]
    dtype: Any
    k: Writer
    here: Sequence[Value]
    whole: tuple[int, ...]

    @property
    def array(self) -> Any:
        raise NotStraight

    def _check(self, coords: Coords, mask: Value) -> None:
        axes = zip(coords[::-1], self.shape[::-1], self.here[::-1], self.whole[::-1], strict=False)
        own = all((c is i and n == most) or (c is const(0) and n == 1) for c, n, i, most in axes)
        if mask is not TRUE or not own or len(self.shape) > len(self.whole):
            raise NotStraight

    def load(self, coords: Coords, mask: Value, fill: Operand = 0) -> Value:
        self._check(coords, mask)
        return self.k.produce("get", register_dtype(self.dtype), 1, subject=self)

    def store(self, coords: Coords, value: Operand, mask: Value) -> None:
        self._check(coords, mask)
        self.k.emit(Statement("put", (), (cast(value, register_dtype(self.dtype)),), self))


class _Pointwise(Builder):
    """Gives the one thread that stands for all. Anything about workgroups needs a real kernel."""

    def __init__(self, k: Writer, here: Sequence[Value], shape: tuple[int, ...]) -> None:
        self._k, self._loops, self._here, self._shape = k, 0, tuple(here), shape

    def __getattribute__(self, name: str) -> Any:
        allowed = ("threads", "loop", "forever", "when", "otherwise", "variable")
        if name not in allowed and not name.startswith("_") and not name.endswith("_"):
            raise NotStraight
        return super().__getattribute__(name)

    @contextlib.contextmanager
    def threads(self, shape: Any, step: Any = None) -> Iterator[tuple[Value, ...]]:
        if step is not None or extents(shape) != self._shape or self._k.is_nested:
            raise NotStraight
        yield self._here


@overload
def kernel(function: Callable[..., None], **options: Any) -> Fused: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., None]], Fused]: ...
def kernel(  # type: ignore[misc]
    function: Callable[..., None] | None = None,
    *,
    outputs: Any = None,
    workgroup: Any = None,
    complete: bool = False,
    device: str | Device = "auto",
) -> Any:
    """Decorate `function(k, *inputs, *outputs, **options)`, which is then called with the inputs.

    `outputs` is a shape, a (shape, dtype) pair, a list of those, or a function of the inputs that
    gives one of these. By default there is one output like the first input. `workgroup` is one to
    three thread counts; without it the device chooses. `complete` promises that every output
    element is stored. See `docs/kernel-language.md`.
    """
    if function is None:
        return partial(
            kernel, outputs=outputs, workgroup=workgroup, complete=complete, device=device
        )
    size = None if workgroup is None else three("workgroup", workgroup, 1)
    return Fused(_Definition(function, outputs, size, complete), device, operand=as_operand)
