"""Recognising softmax, norms, GELU and attention in the forms that exporters spell them out in.

A telling map, such as a square root of a mean of squares, is a *seed*. The first later map that is
a multiple of the seed's `core` becomes the composite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fusewright.core.dtypes import F32, F64, register_dtype
from fusewright.core.extent import Shape, Symbolic, product, same, same_shape
from fusewright.graph import ops
from fusewright.graph import primitives as p
from fusewright.graph.ops.composites import fits_one_kernel
from fusewright.graph.rewrites.algebra import (
    Expansion,
    Polynomial,
    ancestors,
    formula_of,
    operand,
    standing_for,
    without_casts,
)
from fusewright.graph.rewrites.engine import Rewriter, with_inputs
from fusewright.graph.tensor import Tensor
from fusewright.lang.values import Value, select

_REACH = 5  # Maps between a seed and its composite's result.
_HIDING = -1e9  # A score this low has no weight, and absorbs any other that is added to it.
_LOWEST = -3e38

term = Polynomial.of


@dataclass(frozen=True)
class _Seed:
    expansion: Expansion
    core: Polynomial
    make: Callable[[], Tensor]
    takes_scale: bool = True


def recognise_functions(rewriter: Rewriter) -> None:
    pending: dict[Tensor, tuple[_Seed, int]] = {}

    def rule(tensor: Tensor) -> Tensor | None:
        if isinstance(tensor.op, p.Reduce):
            if seed := _softmax_seed(tensor):
                pending[tensor] = seed, _REACH
            return None
        if (value := formula_of(tensor)) is None:
            return None
        if (
            seed := _norm_seed(tensor, value)
            or _gelu_seed(tensor, value)
            or _log_seed(tensor, value)
        ):
            pending[tensor] = seed, _REACH
            return None
        for seed, reach in [pending[source] for source in tensor.inputs if source in pending]:
            parts = seed.expansion.of(tensor).as_multiple(seed.core)
            if parts and tensor.dtype == F64 and seed.make().dtype != F64:
                parts = None  # Single precision will do only once the model narrows the result.
            if parts and seed.takes_scale:
                return standing_for(tensor, seed.make() * parts[0].build() + parts[1].build())
            if parts and parts[0].is_close(1.0) and not parts[1].terms:
                return standing_for(tensor, seed.make())
            if reach > 1:
                pending[tensor] = seed, reach - 1
        return None

    rewriter.apply(rule)


def _summed_axes(tensor: Tensor) -> tuple[int, ...] | None:
    op = tensor.op
    return op.axes if isinstance(op, p.Reduce) and op.kind == "sum" else None


def _along(op: p.Primitive, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if len(axes) == 1:
        rows = ops.moveaxis(x, axes[0], -1)
    else:
        rows = ops.reshape(x, [*x.shape[: axes[0]], product(x.shape[axes[0] :])])
    result = ops.build(op, [rows], rows.shape, register_dtype(x.dtype))
    return ops.moveaxis(result, -1, axes[0]) if len(axes) == 1 else ops.reshape(result, x.shape)


def _is_row(x: Tensor, axes: tuple[int, ...]) -> bool:
    later = range(axes[0], x.ndim)
    return len(axes) == 1 or all(axis in axes or same(x.shape[axis], 1) for axis in later)


def _norm_seed(root: Tensor, value: Value) -> _Seed | None:
    exponent = {"sqrt": 0.5, "rsqrt": -0.5}.get(value.op)
    if value.op == "pow" and value.args[1].op == "const":
        exponent = value.args[1].data
    if exponent not in (0.5, -0.5):
        return None
    total = next((t for t in ancestors(root, 5) if _summed_axes(t)), None)
    if total is None or (axes := _summed_axes(total)) is None:
        return None
    [squares] = total.inputs
    count = product(squares.shape[axis] for axis in axes)
    variance = Expansion(total).inside(root, value.args[0])
    if isinstance(count, Symbolic) or variance is None or not _is_row(squares, axes):
        return None
    if not (variance - variance.constant).is_close(term(total) * (1 / count)):
        return None
    nearby = ancestors(squares, 6)
    forms = [(t.inputs[0], term(t) * (1 / count)) for t in nearby if _summed_axes(t) == axes]
    for candidate, mean in [*forms, *((t, term(0.0)) for t in nearby[1:3])]:
        x = without_casts(candidate)
        expansion, centred = Expansion(x), term(x) - mean
        if same_shape(x.shape, squares.shape) and expansion.of(squares).is_close(centred * centred):
            op = p.Normalize(variance.constant, center=bool(mean.terms))
            core = centred * term(root, -1 if exponent > 0 else 1)
            return _Seed(expansion, core, partial(_along, op, x, axes))
    return None


def _logits(total: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The exponentials of a sum, their arguments, and those before the maximum is taken off."""
    if (axes := _summed_axes(total)) is None:
        return None
    weights = without_casts(total.inputs[0])
    value = formula_of(weights)
    shifted = operand(weights, value.args[0]) if value is not None and value.op == "exp" else None
    if shifted is None or not _is_row(weights, axes) or shifted.ndim != weights.ndim:
        return None
    for peak in ancestors(shifted, 2):
        if peak.op == p.Reduce("max", axes):
            [x] = peak.inputs
            if Expansion(x).of(shifted).is_close(term(x) - term(peak)):
                return weights, shifted, x
    return weights, shifted, shifted


def _softmax_seed(total: Tensor) -> _Seed | None:
    if (found := _logits(total)) is None or (axes := _summed_axes(total)) is None:
        return None
    weights, _, x = found
    core = term(weights) * term(total, -1)
    return _Seed(Expansion(weights), core, partial(_along, p.Softmax(), x, axes))


def _log_seed(root: Tensor, value: Value) -> _Seed | None:
    total = operand(root, value.args[0]) if value.op == "log" else None
    if total is None or (found := _logits(total)) is None or (axes := _summed_axes(total)) is None:
        return None
    _, shifted, x = found
    make = partial(_along, p.Softmax(log=True), x, axes)
    return _Seed(Expansion(shifted), term(shifted) - term(root), make)


def _gelu_seed(root: Tensor, value: Value) -> _Seed | None:
    if value.op not in ("erf", "tanh"):
        return None
    for candidate in ancestors(root, 6)[1:]:
        expansion, x = Expansion(candidate), term(candidate)
        wanted = x * math.sqrt(0.5)
        if value.op == "tanh":
            wanted = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
        argument = expansion.inside(root, value.args[0])
        if argument is not None and argument.is_close(wanted, 1e-5):
            make = partial(ops.gelu, candidate, value.op == "tanh")
            return _Seed(expansion, x * (term(root) + 1.0) * 0.5, make, takes_scale=False)
    return None


@dataclass(frozen=True)
class _Scores:
    """`product * scale` plus the biases, which broadcast to the batch shape `batch`."""

    product: Tensor
    scale: float = 1.0
    biases: tuple[Callable[[], Tensor | float], ...] = ()
    batch: Shape | None = None


def recognise_attention(rewriter: Rewriter) -> None:
    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, p.MatMul) or tensor.dtype != F32:
            return None
        weights, v = tensor.inputs
        softmax, safe = _softmax_behind(rewriter, weights)
        scores = None if softmax is None else _scores(rewriter, softmax.inputs[0], 8)
        if scores is None or any(t.dtype.kind != "f" for t in (v, *scores.product.inputs)):
            return None
        (q, q_scale), (keys, k_scale) = (_unscaled(rewriter, t) for t in scores.product.inputs)
        if not fits_one_kernel(q, v) or (keys.ndim == 2) != (v.ndim == 2):
            return None
        batch = tensor.shape[:-2] if scores.batch is None else scores.batch
        q, keys, v = (
            t if t.ndim == 2 and t is not q else ops.reshape(t, [*batch, *t.shape[-2:]])
            for t in (q, keys, v)
        )
        bias = ops.as_tensor(sum(make() for make in scores.biases)) if scores.biases else None
        scale = scores.scale * q_scale * k_scale
        result = ops.attention(q, ops.moveaxis(keys, -1, -2), v, bias, scale, safe)
        return ops.reshape(ops.astype(result, tensor.dtype), tensor.shape)

    if rewriter.contains(p.Softmax):
        rewriter.apply(rule)


def _keeps_matrix(view: Tensor) -> bool:
    return isinstance(view.op, p.Reshape) and same_shape(view.shape[-2:], view.inputs[0].shape[-2:])


def _softmax_behind(rewriter: Rewriter, tensor: Tensor) -> tuple[Tensor | None, bool]:
    """The softmax that only this tensor uses, and whether its NaNs are replaced by zeros."""
    safe = False
    for _ in range(8):
        if not safe and not rewriter.is_private(tensor):
            break
        if tensor.op == p.Softmax():
            return tensor, safe
        value = formula_of(tensor)
        if _keeps_matrix(tensor) or without_casts(tensor) is not tensor:
            tensor = tensor.inputs[0]
        elif value is not None and value.op == "select" and _replaces_nan(tensor, value):
            tensor, safe = max(tensor.inputs, key=lambda source: source.dtype.kind == "f"), True
        else:
            break
    return None, False


def _replaces_nan(tensor: Tensor, choice: Value) -> bool:
    test, zero, kept = choice.args
    flags, x = operand(tensor, test), operand(tensor, kept)
    if flags is None or x is None or zero.op != "const" or zero.data != 0:
        return False
    is_test = isinstance(flags.op, p.Map) and flags.op.formula.results[0].op == "isnan"
    return is_test and len(flags.inputs) == 1 and flags.inputs[0] is x


def _scores(rewriter: Rewriter, tensor: Tensor, levels: int) -> _Scores | None:
    if not levels or not rewriter.is_private(tensor):
        return None
    if isinstance(tensor.op, p.MatMul):
        return _Scores(tensor)
    if _keeps_matrix(tensor):
        return _scores(rewriter, tensor.inputs[0], levels - 1)
    if (value := formula_of(tensor)) is None:
        return None
    for source in sorted(tensor.inputs, key=lambda source: -source.depth)[:2]:
        fits = same_shape(source.shape, tensor.shape)
        inner = _scores(rewriter, source, levels - 1) if fits else None
        if inner is not None and (step := _score_step(tensor, value, source)) is not None:
            scale, bias = step
            biases = [partial(lambda make, by: make() * by, make, scale) for make in inner.biases]
            if bias is None:
                return _Scores(inner.product, inner.scale * scale, tuple(biases), inner.batch)
            if inner.batch is not None and not same_shape(inner.batch, tensor.shape[:-2]):
                biases = [partial(_rebatched, b, inner.batch, tensor.shape[:-2]) for b in biases]
            return _Scores(inner.product, inner.scale * scale, (*biases, bias), tensor.shape[:-2])
    return None


def _rebatched(make: Callable[[], Tensor | float], old: Shape, new: Shape) -> Tensor:
    bias = ops.as_tensor(make())
    matrix = (1, 1, *bias.shape)[-2:]
    return ops.reshape(ops.broadcast_to(bias, (*old, *matrix)), (*new, *matrix))


def _score_step(
    tensor: Tensor, value: Value, source: Tensor
) -> tuple[float, Callable[[], Tensor | float] | None] | None:
    """A map as a positive multiple of `source`, plus a bias."""
    if value.op == "select" and (mask := operand(tensor, value.args[0])) is not None:
        for side, other in ((1, 2), (2, 1)):
            fill = value.args[other]
            if operand(tensor, value.args[side]) is source and fill.op == "const":
                low = fill.data if fill.data == -math.inf else _LOWEST
                choices = (0.0, low) if side == 1 else (low, 0.0)
                hide = partial(ops.elementwise, select, mask, *choices)
                return (1.0, hide) if fill.data <= _HIDING else None
    whole = Expansion(source, tensor.inputs).inside(tensor, value)
    parts = None if whole is None else whole.as_multiple(term(source))
    if parts is None or not parts[0].is_constant or parts[0].constant <= 0:
        return None
    return parts[0].constant, parts[1].build if parts[1].terms else None


def _unscaled(rewriter: Rewriter, tensor: Tensor) -> tuple[Tensor, float]:
    """Take a constant factor out from under any views."""
    views: list[Tensor] = []
    x = tensor
    while isinstance(x.op, p.Reshape | p.Transpose) and len(views) < 8:
        views.append(x)
        [x] = x.inputs
    if formula_of(x) is None or len(x.inputs) != 1 or not rewriter.is_private(x):
        return tensor, 1.0
    [source] = x.inputs
    parts = Expansion(source).of(x).as_multiple(term(source))
    is_alike = source.dtype == x.dtype and same_shape(source.shape, x.shape)
    if parts is None or parts[1].terms or not parts[0].is_constant or not is_alike:
        return tensor, 1.0
    for view in reversed(views):
        source = with_inputs(view, [source])
    return source, parts[0].constant
