"""The shapes that a network's tensors will have, as far as they are known before it runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fusewright.graph import ops
from fusewright.graph.network import NeedsHost, Network, check_size, lower_operator
from fusewright.graph.tensor import NeedsValue, placeholder

# Host steps whose results' shapes follow from their operands' shapes and constants.
_FIXED_SHAPES = ("TFLite_Detection_PostProcess",)


def infer_shapes(network: Network, inputs: Sequence[tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """Raises what tracing would raise for these input shapes."""
    tensors = {name: placeholder(name, x.shape, x.dtype) for name, x in network.state.items()}
    for spec, shape in zip(network.inputs, inputs, strict=True):
        check_size(spec.name, shape)
        tensors[spec.name] = placeholder(spec.name, shape, spec.dtype)
    for operator in network.operators:
        if not all(not n or n in tensors or n in network.constants for n in operator.inputs):
            continue
        operands = {name: tensors[name] for name in operator.inputs if name in tensors}
        if operator.kind in _FIXED_SHAPES:
            for name, x in operands.items():
                operands[name] = ops.constant(np.zeros(tuple(map(int, x.shape)), x.dtype))
        with suppress(NeedsHost, NeedsValue):
            lower_operator(network, operator, operands)
            for name in filter(None, operator.outputs):
                x = operands[name]
                fixed = operator.kind in _FIXED_SHAPES
                tensors[name] = placeholder(name, x.shape, x.dtype) if fixed else x
    return {name: tuple(map(int, tensor.shape)) for name, tensor in tensors.items()}
