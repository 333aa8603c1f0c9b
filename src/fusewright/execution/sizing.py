"""Whether a model is too small to gain from a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from fusewright.core.errors import Error
from fusewright.execution.compiled import NeedsPins
from fusewright.execution.tracing import Position, trace
from fusewright.graph import primitives as p
from fusewright.graph.network import Network
from fusewright.graph.tensor import Tensor, topological_order

# One core does about this much in the time that a GPU takes to start a few kernels and answer.
_MULTIPLICATIONS = 4_000_000
_BYTES = 4 << 20


def is_small(network: Network, values: Sequence[Any]) -> bool:
    signature = tuple((value.shape, value.dtype) for value in values)
    pinned: dict[int, Any] = {}
    while True:
        try:
            segment = trace(Position.start(network), signature, pinned)
            break
        except NeedsPins as need:
            pinned.update((index, np.array(values[index])) for index in need.indices)
        except Error:
            return False
    tensors = topological_order(segment.graph.results)
    touched = sum(int(t.nbytes) for t in tensors if not isinstance(t.op, p.Reshape | p.Map))
    if segment.handover:  # The rest cannot be traced yet, so its weights and inputs stand for it.
        touched += 4 * sum(x.nbytes for x in (*network.constants.values(), *values))
    return touched <= _BYTES and sum(map(_multiplications, tensors)) <= _MULTIPLICATIONS


def _multiplications(tensor: Tensor) -> int:
    match tensor.op:
        case p.Conv():
            return int(tensor.size) * prod(map(int, tensor.inputs[1].shape[1:]))
        case p.MatMul():
            return int(tensor.size) * int(tensor.inputs[0].shape[-1])
        case p.Attention():
            return 2 * int(tensor.size) * int(tensor.inputs[1].shape[-2])
    return 0
