"""A `Network`: what a model file says, before any input's shape is known.

Frontends read files into networks. Tracing one calls each operator's `lower` in order. Three things
can interrupt that:

- `NeedsValue`, from `Tensor.known`: the plan specialises on that tensor's contents, and first runs
  the operators that compute it if it is not an input.
- `NeedsHost`: the operator becomes a host step, since its result's shape or its control flow
  depends on data. `run_on_host` computes it; without one, `lower` is called again on constants.
- Any other `Error` is reported with the operator's name and shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fusewright.core.dtypes import HostArray
from fusewright.core.errors import Error, ModelError
from fusewright.core.extent import Shape, hint, product
from fusewright.core.specs import TensorSpec as TensorSpec
from fusewright.graph.ops import constant
from fusewright.graph.tensor import NeedsValue, Tensor, originating_from

MAX_RANK = 16
MAX_ELEMENTS = 2**31 - 1  # Kernels index with int32.
MAX_OPERATORS = 200_000
MAX_NESTING = 32


class NeedsHost(Error):
    """The message is the reason that the plan lists."""


# Runs a subgraph on the model's device, with the model's state.
Call: TypeAlias = Callable[["Network", Sequence[HostArray]], list[HostArray]]


@dataclass(frozen=True, eq=False)
class Operator:
    """An empty name marks an absent optional input or an unused output."""

    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    lower: Callable[[list[Tensor | None]], Sequence[Tensor]]
    run_on_host: Callable[[list[HostArray | None], Call], Sequence[HostArray]] | None = None

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}".strip() if self.name != self.kind else self.kind


@dataclass(frozen=True, eq=False)
class Network:
    """`state` holds initial values. Operators read a state by name, and write it as an output."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    operators: tuple[Operator, ...]
    constants: Mapping[str, HostArray] = field(default_factory=dict)
    state: Mapping[str, HostArray] = field(default_factory=dict)


def lower_operator(network: Network, operator: Operator, tensors: dict[str, Tensor]) -> None:
    """Add one operator's results to `tensors`."""
    for name in operator.inputs:
        if name and name not in tensors:
            tensors[name] = constant(network.constants[name])
    inputs = [tensors[name] if name else None for name in operator.inputs]
    with blaming(operator, inputs), originating_from(operator.label):
        results = named_results(operator, operator.lower(inputs))
        for name, tensor in results.items():
            check_size(name, tensor.shape)
    tensors.update(results)


def named_results(operator: Operator, results: Sequence[Any]) -> dict[str, Any]:
    if any(operator.outputs[len(results) :]):
        raise ModelError(f"it has {len(results)} results, but {len(operator.outputs)} are named")
    return {name: result for name, result in zip(operator.outputs, results, strict=False) if name}


@contextmanager
def blaming(operator: Operator, inputs: Sequence[Tensor | HostArray | None]) -> Iterator[None]:
    """Name the operator in errors. A file can make it fail in any way, so all become `Error`s."""
    try:
        yield
    except (NeedsValue, NeedsHost):
        raise
    except Exception as error:
        shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs[:8] if x is not None)
        place = f"{operator.label}({shapes})"
        if isinstance(error, Error):
            error.args = (f"{place}: {error}",)
            raise
        raise ModelError(f"{place}: {type(error).__name__}: {error}") from error


def check_size(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ModelError(f"'{name}' has rank {len(shape)}; the limit is {MAX_RANK}")
    if product(extent for extent in shape if hint(extent)) > MAX_ELEMENTS:
        raise ModelError(f"'{name}' has shape {list(shape)}; the limit is 2^31 - 1 elements")


def validate(network: Network) -> None:
    """Refuse a network that is past the limits, or reads a tensor before anything makes it."""
    if len(network.operators) > MAX_OPERATORS:
        count = len(network.operators)
        raise ModelError(f"the model has {count} operators; the limit is {MAX_OPERATORS}")
    for spec in network.inputs:
        extents = tuple(n if isinstance(n, int) else 1 for n in spec.shape or ())
        if min(extents, default=0) < 0:
            raise ModelError(f"input '{spec.name}' has a negative extent: {spec.describe()}")
        check_size(spec.name, extents)
    defined = {"", *(spec.name for spec in network.inputs), *network.constants, *network.state}
    for operator in network.operators:
        for name in operator.inputs:
            if name not in defined:
                raise ModelError(
                    f"{operator.label} reads '{name}' before anything makes it: "
                    "the graph has a cycle or a missing tensor"
                )
        defined.update(operator.outputs)
    for spec in network.outputs:
        if not spec.name or spec.name not in defined:
            raise ModelError(f"the model has no tensor named '{spec.name}'")


def inline(network: Network, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Trace a whole network that has no state into the current graph."""
    tensors = {spec.name: tensor for spec, tensor in zip(network.inputs, inputs, strict=True)}
    for operator in network.operators:
        lower_operator(network, operator, tensors)
    return [
        tensors[spec.name] if spec.name in tensors else constant(network.constants[spec.name])
        for spec in network.outputs
    ]
