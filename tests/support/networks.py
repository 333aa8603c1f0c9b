"""Small networks, written directly, for testing everything above the frontends."""

import numpy as np

from fusewright.graph.network import Network, Operator, TensorSpec


def spec(name, shape=None, dtype="float32"):
    return TensorSpec(name, shape, np.dtype(dtype))


def op(kind, inputs, outputs, function, run_on_host=None):
    """Inputs and outputs are names separated by spaces."""

    def lower(tensors):
        results = function(*tensors)
        return results if isinstance(results, tuple | list) else [results]

    names = tuple(outputs.split())
    return Operator(" ".join(names), kind, tuple(inputs.split()), names, lower, run_on_host)


def network(inputs, outputs, *operators, constants=None, state=None):
    specs = tuple(spec(name) for name in outputs.split())
    return Network(tuple(inputs), specs, operators, constants or {}, state or {})


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
