"""Composites: primitives with kernels of their own, and the decompositions that define them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

from fusewright.core.dtypes import F32, register_dtype
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.core.extent import same
from fusewright.graph import primitives as p
from fusewright.graph.ops import reductions
from fusewright.graph.ops.making import broadcast_shapes, build, check_broadcasts
from fusewright.graph.ops.maps import astype, exp, isnan, log, rsqrt, where
from fusewright.graph.ops.movement import broadcast_to, moveaxis
from fusewright.graph.ops.products import matmul
from fusewright.graph.tensor import Tensor


def _along(op: p.Primitive, x: Tensor, axis: int) -> Tensor:
    rows = moveaxis(x if x.dtype.kind == "f" else astype(x, F32), axis, -1)
    return moveaxis(build(op, [rows], rows.shape, rows.dtype), -1, axis)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _along(p.Softmax(), x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _along(p.Softmax(log=True), x, axis)


def layer_norm(x: Tensor, epsilon: float = 1e-5, axis: int = -1) -> Tensor:
    return _along(p.Normalize(float(epsilon), center=True), x, axis)


def rms_norm(x: Tensor, epsilon: float = 1e-5, axis: int = -1) -> Tensor:
    return _along(p.Normalize(float(epsilon), center=False), x, axis)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
    safe: bool = False,
) -> Tensor:
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ModelError(f"queries {q}, keys {k} and values {v} do not fit together")
    biases = [] if bias is None else [bias]
    batch = broadcast_shapes(*(t.shape[:-2] for t in (q, k, v, *biases)))
    if bias is not None:
        check_broadcasts(bias.shape, (*batch, q.shape[-2], k.shape[-2]))
    inputs = [broadcast_to(t, (*batch, *t.shape[-2:])) for t in (q, k, v)]
    op = p.Attention(int(q.shape[-1]) ** -0.5 if scale is None else float(scale), safe)
    if not fits_one_kernel(q, v) or same(k.shape[-2], 0):
        return astype(decompose(op, inputs + biases), q.dtype)
    return build(op, inputs + biases, (*batch, q.shape[-2], v.shape[-1]), q.dtype)


def fits_one_kernel(*operands: Tensor) -> bool:
    """Whether attention's heads are small enough for registers and shared memory."""
    return all(
        register_dtype(x.dtype) == F32 and isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= 256
        for x in operands
    )


@singledispatch
def decompose(op: p.Primitive, inputs: Sequence[Tensor]) -> Tensor:
    """The same result from simpler primitives, in the register dtype."""
    raise UnsupportedError(f"{type(op).__name__} has no definition in NumPy")


@decompose.register
def _softmax(op: p.Softmax, inputs: Sequence[Tensor]) -> Tensor:
    x = astype(inputs[0], register_dtype(inputs[0].dtype))
    shifted = x - reductions.max(x, -1, keepdims=True)
    weights = exp(shifted)
    total = reductions.sum(weights, -1, keepdims=True)
    return shifted - log(total) if op.log else weights / total


@decompose.register
def _normalize(op: p.Normalize, inputs: Sequence[Tensor]) -> Tensor:
    return normalized(op, inputs[0], [-1])


def normalized(op: p.Normalize, x: Tensor, axes: Sequence[int]) -> Tensor:
    x = astype(x, register_dtype(x.dtype))
    if op.center:
        x = x - reductions.mean(x, axes, keepdims=True)
    return x * rsqrt(reductions.mean(x * x, axes, keepdims=True) + op.epsilon)


@decompose.register
def _attention(op: p.Attention, inputs: Sequence[Tensor]) -> Tensor:
    q, k, v, *biases = inputs
    scores = matmul(q, moveaxis(k, -1, -2)) * op.scale
    weights = softmax(scores + biases[0] if biases else scores)
    return matmul(where(isnan(weights), 0.0, weights) if op.safe else weights, v)
