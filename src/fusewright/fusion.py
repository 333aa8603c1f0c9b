"""`fuse`: a function over arrays, traced into a graph and compiled like any model."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, Protocol, overload

from fusewright.arrays import Array, to_device
from fusewright.core.dtypes import F32, HostArray
from fusewright.core.errors import InputError, KernelError
from fusewright.core.specs import TensorSpec
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.network import Network, Operator
from fusewright.graph.tensor import NeedsValue, Tensor, placeholder, topological_order
from fusewright.model import PRECISIONS, Model
from fusewright.plan import Plan
from fusewright.runtimes.base import Device
from fusewright.toolkit.shapes import as_array

_KEPT_SIGNATURES = 1024


class Tunable(Protocol):
    """Something that a traced function calls, and that may change between calls."""

    words: HostArray  # Replaced when its uniforms change. They become a hidden input.
    revision: int  # Raised when the function must be traced again.


_captured: ContextVar[dict[Tunable, Tensor] | None] = ContextVar("captured", default=None)


def captured_words(owner: Tunable) -> Tensor:
    """The owner's words, in the graph that is being traced. Outside `fuse` they are a constant."""
    captured = _captured.get()
    if captured is None:
        return ops.constant(owner.words)
    return captured.setdefault(owner, placeholder("uniforms", owner.words.shape, owner.words.dtype))


@dataclass(eq=False)
class _Compiled:
    """A model, and how to make the function's result from its outputs."""

    model: Model
    structure: Any
    revisions: dict[Tunable, int]
    uploads: dict[Tunable, tuple[HostArray, Array]] = field(default_factory=dict)

    def inputs(self, arrays: Sequence[Any]) -> list[Any]:
        home = next((array.runtime for array in arrays if type(array) is Array), None)
        hidden: list[Any] = []
        for owner in self.revisions:
            words = owner.words
            if home is not None:
                known = self.uploads.get(owner)
                if known is None or known[0] is not words:
                    known = self.uploads[owner] = words, to_device(words, home)
            hidden.append(words if home is None else self.uploads[owner][1])
        return [*arrays, *hidden]

    def is_current(self) -> bool:
        return all(owner.revision == revision for owner, revision in self.revisions.items())


class Fused:
    """Positional arguments are arrays or numbers. Keyword arguments are fixed at compile time.

    It returns what the function does: an array, or a tuple, list or dict of them. Device arrays in
    give device arrays out, and `out=` supplies those.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: str | Device = "auto",
        precision: str = "fp32",
        operand: Callable[[Any], Any] = as_array,
    ) -> None:
        if not callable(function):
            raise InputError(f"expected a function, not a {type(function).__name__}")
        if precision not in PRECISIONS:
            raise InputError(
                f"unknown precision {precision!r}: choose from {', '.join(PRECISIONS)}"
            )
        update_wrapper(self, function, updated=())
        self._function, self._device, self._precision = function, device, precision
        self._operand = operand
        self._name: str = getattr(function, "__name__", "function")
        self._by_shape: dict[Any, _Compiled] = {}
        self._by_type: dict[Any, _Compiled] = {}
        self._siblings: dict[Any, Fused] = {}
        self._parent: Fused | None = None

    def __call__(self, *arrays: Any, out: Any = None, **options: Any) -> Any:
        try:
            compiled = self._by_shape[_signature(arrays, options)]
        except (AttributeError, KeyError, TypeError):
            compiled = None
        if compiled is None or (compiled.revisions and not compiled.is_current()):
            if any(isinstance(array, Tensor) for array in arrays):
                return self._function(*arrays, **options)
            arrays = tuple(map(self._operand, arrays))
            compiled = self._compiled(arrays, options)
        results = compiled.model.run(compiled.inputs(arrays) if compiled.revisions else arrays, out)
        structure = compiled.structure
        return results[0] if structure is None else _rebuild(structure, iter(results))

    def on(self, device: str | Device, precision: str | None = None) -> Fused:
        """The same function on another device, or at another precision."""
        key = device, precision or self._precision
        if key not in self._siblings:
            self._siblings[key] = Fused(self._function, *key, self._operand)
            self._siblings[key]._parent = self
        return self._siblings[key]

    def plan(self, *arrays: Any, profile: bool = False, **options: Any) -> Plan:
        """Each of its `kernels` has the fused `operators`, and the `boundary` that ended it."""
        operands = tuple(map(self._operand, arrays))
        compiled = self._compiled(operands, options)
        return compiled.model.plan(*compiled.inputs(operands), profile=profile)

    def time(self, *arrays: Any, repeats: int = 20, **options: Any) -> float:
        """Seconds for a call whose arrays stay on the device: the median of five rounds."""
        if repeats < 1:
            raise InputError(f"repeats must be at least 1, not {repeats}")
        operands = tuple(map(self._operand, arrays))
        compiled = self._compiled(operands, options)
        model = compiled.model
        model.plan(*compiled.inputs(operands))
        inputs = [to_device(array, model.runtime) for array in compiled.inputs(operands)]
        out = [to_device(result, model.runtime) for result in model.run(inputs)]
        rounds = []
        for _ in range(5):
            model.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                model.run(inputs, out)
            model.synchronize()
            rounds.append((time.perf_counter() - start) / repeats)
        return statistics.median(rounds)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken its function's name, under which pickle would look for that.
        home = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        if getattr(home, self._name, None) is self:
            return str(self._name)
        device = getattr(self._device, "name", self._device)
        if self._parent is not None:
            return Fused.on, (self._parent, device, self._precision)
        return Fused, (self._function, device, self._precision, self._operand)

    def _compiled(self, arrays: Sequence[Any], options: Mapping[str, Any]) -> _Compiled:
        try:
            known = self._by_shape.get(signature := _signature(arrays, options))
        except TypeError:
            raise InputError(
                "keyword arguments must be hashable: pass arrays by position"
            ) from None
        if known is not None and known.is_current():
            return known
        # The results' structure, and the shaders that are called, may depend on the shapes.
        function, captured = partial(self._function, **options), dict[Tunable, Tensor]()
        blanks = [placeholder("", array.shape, array.dtype) for array in arrays]
        try:
            results, structure = _trace(function, blanks, captured)
        except NeedsValue:
            raise KernelError(
                f"'{self._name}' needs an array's contents while it is traced: use ops.where "
                "for a choice, and a keyword argument for a size"
            ) from None
        revisions = {owner: owner.revision for owner in captured}
        types = tuple((array.ndim, array.dtype) for array in arrays)
        home = next((array.runtime for array in arrays if type(array) is Array), None)
        home = home if self._device == "auto" else None  # Otherwise one model serves all.
        key = types, home, signature[len(arrays) :], repr(structure), tuple(revisions)
        compiled = self._by_type.get(key)
        if compiled is None or not compiled.is_current():
            network = _network(self._name, function, types, len(results), list(revisions))
            compiled = _Compiled(
                Model(network, self._device, self._precision), structure, revisions
            )
        for table, at in ((self._by_type, key), (self._by_shape, signature)):
            if len(table) >= _KEPT_SIGNATURES:
                table.clear()
            table[at] = compiled
        return compiled


def _signature(arrays: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    shapes = tuple([(x.shape, x.dtype, x.runtime if type(x) is Array else type(x)) for x in arrays])
    if not options:
        return shapes
    # The text tells 1 from 1.0 and from True, and 0.0 from -0.0.
    return (*shapes, *((name, options[name], repr(options[name])) for name in sorted(options)))


def _trace(
    function: Callable[..., Any], inputs: Sequence[Any], captured: dict[Tunable, Tensor]
) -> tuple[list[Tensor], Any]:
    token = _captured.set(captured)
    try:
        returned = function(*inputs)
    finally:
        _captured.reset(token)
    results: list[Tensor] = []
    structure = _flatten(returned, results)
    if not results:
        raise KernelError("a fused function must return at least one array")
    return results, structure


def _network(
    name: str, function: Callable[..., Any], types: Sequence[Any], count: int, owners: list[Tunable]
) -> Network:
    def lower(inputs: Sequence[Any]) -> list[Tensor]:
        captured = dict(zip(owners, inputs[len(types) :], strict=True))
        results, _ = _trace(function, inputs[: len(types)], captured)
        for tensor in topological_order(results):
            if tensor.origin == label and not isinstance(tensor.op, p.Input | p.Constant):
                tensor.origin = _describe(tensor)
        return results

    specs = [TensorSpec(f"x{i}", (None,) * rank, dtype) for i, (rank, dtype) in enumerate(types)]
    specs += [
        TensorSpec(f"uniforms{i}", o.words.shape, o.words.dtype) for i, o in enumerate(owners)
    ]
    outputs = tuple(TensorSpec(f"y{i}", None, F32) for i in range(count))
    operator = Operator(
        "", name, tuple(s.name for s in specs), tuple(s.name for s in outputs), lower
    )
    label = operator.label
    return Network(tuple(specs), outputs, (operator,))


def _describe(tensor: Tensor) -> str:
    """A name for what an operator such as `*` made."""
    if isinstance(tensor.op, p.Map):
        return tensor.op.formula.results[0].op
    return type(tensor.op).__name__.lower()


def _flatten(returned: Any, results: list[Tensor]) -> Any:
    """Collect the arrays, and return the same nesting with None in their places."""
    if isinstance(returned, Mapping):
        return {name: _flatten(item, results) for name, item in returned.items()}
    if isinstance(returned, tuple | list):
        return _like(returned, [_flatten(item, results) for item in returned])
    if returned is None:
        raise KernelError("a fused function must return arrays, not None")
    results.append(returned if isinstance(returned, Tensor) else ops.constant(as_array(returned)))
    return None


def _rebuild(structure: Any, results: Any) -> Any:
    if structure is None:
        return next(results)
    if isinstance(structure, dict):
        return {name: _rebuild(item, results) for name, item in structure.items()}
    return _like(structure, [_rebuild(item, results) for item in structure])


def _like(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


@overload
def fuse(
    function: Callable[..., Any], device: str | Device = ..., precision: str = ...
) -> Fused: ...
@overload
def fuse(
    *, device: str | Device = ..., precision: str = ...
) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(
    function: Callable[..., Any] | None = None,
    device: str | Device = "auto",
    precision: str = "fp32",
) -> Any:
    """Compile a function of `fw.ops`, shaders and kernels. It also serves as a decorator."""
    if function is None:
        return partial(Fused, device=device, precision=precision)
    return Fused(function, device, precision)
