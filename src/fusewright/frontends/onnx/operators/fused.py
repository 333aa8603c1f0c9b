"""The fused float operators that ONNX Runtime's optimiser leaves in the models that it saves."""

from typing import Any, Literal, TypeAlias

from fusewright.core.dtypes import I32
from fusewright.frontends.onnx.operators import maps, products, windows
from fusewright.frontends.onnx.registry import MICROSOFT, Floats, Ints, Node, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor

Activation: TypeAlias = Literal[
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softplus",
    "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip


def _activate(x: Tensor, name: Activation, parameters: Floats) -> Tensor:
    return ops.clip(x, *parameters) if name == "Clip" else maps.activation(name, x, parameters)


def _add(first: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        first = first if other is None else first + other
    return first


@lowers("BiasGelu", "FastGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor | None = None, *, node: Node) -> Tensor:
    return ops.gelu(_add(x, bias), approximate=node.kind == "FastGelu")


@lowers("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return maps.swish(x, alpha=alpha)


def _with_sum(y: Tensor, total: Tensor, epsilon: float, center: bool) -> Tensors:
    wide = ops.astype(total, "f4")
    mean = ops.mean(wide, -1, keepdims=True) * center
    spread = ops.mean(ops.square(wide - mean), -1, keepdims=True)
    return ops.astype(y, total.dtype), mean, ops.rsqrt(spread + epsilon), total


@lowers("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Tensors:
    total = _add(x, bias, skip)
    return _with_sum(_add(ops.layer_norm(total, epsilon) * scale, shift), total, epsilon, True)


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Tensors:
    total = _add(x, bias, skip)
    return _with_sum(ops.rms_norm(total, epsilon) * scale, total, epsilon, False)


@lowers("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Tensors:
    positions = ops.arange(tokens.shape[1]) if positions is None else positions
    lookups = [(token_table, tokens), (position_table, positions), (segment_table, segments)]
    total = _add(*(ops.take(a, i, wrap=False) for a, i in lookups if a is not None))
    lengths = ops.full(tokens.shape[:1], 0, I32) if mask is None else ops.sum(mask == 1, 1)
    return ops.layer_norm(total, epsilon) * scale + shift, lengths, total


@lowers("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch: int, swap: int) -> Tensor:
        x = ops.moveaxis(x, 0, -2) if batch else x
        return ops.moveaxis(x, -1, -2) if swap and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return ops.astype(y * alpha, a.dtype)


@lowers("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = products.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = [n for n in (activation_alpha, activation_beta) if n is not None]
    return ops.astype(_activate(y, activation, parameters), a.dtype)


@lowers("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
    activation_params: Floats = (),
    auto_pad: windows.AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    node: Node,
) -> Tensor:
    options: dict[str, Any] = {k: v for k, v in node.attributes.items() if "activation" not in k}
    y = _add(windows.conv(x, w, bias, **options), residual)
    return _activate(y, activation, activation_params) if activation else y
