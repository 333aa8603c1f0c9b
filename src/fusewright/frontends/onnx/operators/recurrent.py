"""RNN, GRU and LSTM. The inputs' products are taken for all steps at once; the steps unroll."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fusewright.core.dtypes import I32
from fusewright.core.errors import ModelError
from fusewright.core.extent import hint
from fusewright.frontends.onnx.operators import maps
from fusewright.frontends.onnx.operators.reductions import widened
from fusewright.frontends.onnx.registry import Flag, Floats, Node, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.network import NeedsHost
from fusewright.graph.tensor import Tensor

MAX_UNROLLED_STEPS = 128

Activation: TypeAlias = Callable[[Tensor], Tensor]

# How many of alpha and beta each activation takes.
_PARAMETERS = {
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1,
    "ThresholdedRelu": 1, "Elu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2,
}  # fmt: skip
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@dataclass(frozen=True)
class _Cell:
    """One direction's parameters. `weights` are [hidden, gates * hidden]."""

    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    node: Node

    def clipped(self, x: Tensor) -> Tensor:
        limit = self.node.attributes.get("clip")
        return x if limit is None else ops.clip(x, -limit, limit)


def _gates(x: Tensor, parts: int) -> list[Tensor]:
    return ops.split(x, [x.shape[-1] // parts] * parts, -1)


def _rnn_step(cell: _Cell, x: Tensor, state: Tensors) -> Tensors:
    return [cell.activations[0](cell.clipped(x + state[0] @ cell.weights + cell.bias))]


def _gru_step(cell: _Cell, x: Tensor, state: Tensors) -> Tensors:
    [h], (f, g) = state, cell.activations
    gated = 2 * h.shape[-1]
    after = cell.node.attributes.get("linear_before_reset")
    early = None if after else gated
    own = h @ cell.weights[:, :early] + cell.bias[:early]
    update, reset = _gates(f(cell.clipped(x[:, :gated] + own[:, :gated])), 2)
    if after:
        recalled = reset * own[:, gated:]
    else:
        recalled = (reset * h) @ cell.weights[:, gated:] + cell.bias[gated:]
    return [(1 - update) * g(cell.clipped(x[:, gated:] + recalled)) + update * h]


def _lstm_step(cell: _Cell, x: Tensor, state: Tensors) -> Tensors:
    (h, c), (f, g, squash) = state, cell.activations
    enter, leave, keep, fresh = _gates(h @ cell.weights + cell.bias + x, 4)

    def gate(total: Tensor, number: int, memory: Tensor) -> Tensor:
        if cell.peepholes is not None:
            total = total + _gates(cell.peepholes, 3)[number] * memory
        return f(cell.clipped(total))

    enter = gate(enter, 0, c)
    keep = 1 - enter if cell.node.attributes.get("input_forget") else gate(keep, 2, c)
    c = keep * c + enter * g(cell.clipped(fresh))
    return gate(leave, 1, c) * squash(c), c


_STEPS = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}


def _activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    [kind] = [kind for kind in _PARAMETERS if kind.lower() == name.lower()]
    given = [next(source, None) for source in (alphas, betas)[: _PARAMETERS[kind]]]
    numbers = [number for number in given if number is not None]
    if kind == "Affine":
        return lambda x: numbers[0] * x + numbers[1]
    if kind == "ScaledTanh":
        return lambda x: numbers[0] * ops.tanh(numbers[1] * x)
    return lambda x: maps.activation(kind, x, numbers)


@lowers(*_STEPS)
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    input_forget: Flag = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: Flag = 0,
    node: Node,
) -> Tensors:
    x = ops.moveaxis(x, layout, 0)
    steps, batch, _ = x.shape
    if steps > MAX_UNROLLED_STEPS and x.data is None:
        raise NeedsHost(f"it has more than {MAX_UNROLLED_STEPS} steps")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if not len(backwards) == w.shape[0] == r.shape[0] or not 0 < hint(steps) < 1 << 20:
        raise ModelError(f"the weights or the steps do not fit a {direction} layer")
    count = len(_DEFAULTS[node.kind])
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(n, alphas, betas) for n in activations or _DEFAULTS[node.kind] * 2]
    if lengths is not None:
        fits = (lengths >= 0) & (lengths <= steps)
        lengths = ops.require(ops.astype(lengths, I32), fits, "a sequence length is out of range")
    shape, gates = (batch, r.shape[2]), r.shape[1]
    bias = ops.full((len(backwards), 2 * gates), 0, x.dtype) if bias is None else bias
    results = []
    for number, back in enumerate(backwards):
        cell = _Cell(
            r[number].transpose(),
            bias[number, gates:],
            None if peepholes is None else peepholes[number],
            functions[number * count : (number + 1) * count],
            node,
        )
        state = [
            ops.full(shape, 0, x.dtype) if start is None else ops.moveaxis(start, layout, 0)[number]
            for start in [initial_h, initial_c][: 2 if node.kind == "LSTM" else 1]
        ]
        projected = x @ w[number].transpose() + bias[number, :gates]
        results.append(_run(cell, projected, [widened(s) for s in state], lengths, back))
    y, *finals = (ops.stack(parts) for parts in zip(*results, strict=True))
    y = y.transpose((2, 1, 0, 3) if layout else (1, 0, 2, 3))
    return [y, *(ops.moveaxis(final, 0, layout) for final in finals)]


def _run(cell: _Cell, x: Tensor, state: Tensors, lengths: Tensor | None, back: bool) -> Tensors:
    """Every step's output, then the final state. Steps past a row's length give zeros."""
    outputs = {}
    for step in range(x.shape[0])[:: -1 if back else 1]:
        following = _STEPS[cell.node.kind](cell, x[step], state)
        outputs[step] = following[0]
        if lengths is not None:
            live = lengths[:, None] > step
            outputs[step] = ops.where(live, following[0], 0.0)
            following = [ops.where(live, a, b) for a, b in zip(following, state, strict=True)]
        state = following
    if lengths is not None:
        state = [ops.where(lengths[:, None] > 0, final, 0.0) for final in state]
    return [ops.stack([outputs[step] for step in sorted(outputs)]), *state]
