"""A `Network`: what a model file says, before any input's shape is known.

Frontends read files into networks. Tracing one calls each operator's `lower` in order. Three things
can interrupt that:

- `NeedsValue`, from `Tensor.known`: the plan specialises on that tensor's contents, and first runs
  the operators that compute it if it is not an input.
- `NeedsHost`: the operator becomes a host step, since its result's shape or its control flow depends
  on data. `run_on_host` computes it; without one, `lower` is called again on constants.
- Any other `Error` is reported with the operator's name and shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusewright.core.dtypes import DType, HostArray
from fusewright.core.errors import Error
from fusewright.graph.ops import constant
from fusewright.graph.tensor import Tensor, originating_from


class NeedsHost(Error):
    """The message is the reason that the plan lists."""


@dataclass(frozen=True)
class TensorSpec:
    """An unknown extent is None, or a name that equal extents share. None for an unknown rank."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType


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
        return f"{self.kind} {self.name}".strip()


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
    with originating_from(operator.label):
        results = operator.lower([tensors[name] if name else None for name in operator.inputs])
    tensors.update((name, t) for name, t in zip(operator.outputs, results, strict=False) if name)


def inline(network: Network, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Trace a whole network that has no state into the current graph."""
    tensors = {spec.name: tensor for spec, tensor in zip(network.inputs, inputs, strict=True)}
    for operator in network.operators:
        lower_operator(network, operator, tensors)
    return [
        tensors[spec.name] if spec.name in tensors else constant(network.constants[spec.name])
        for spec in network.outputs
    ]
