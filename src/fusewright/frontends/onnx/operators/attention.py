"""Attention and rotary embeddings, in the standard's form and in ONNX Runtime's."""

import math
from typing import Literal

from fusewright.core.dtypes import BOOL, F32, I32
from fusewright.core.errors import ModelError, UnsupportedError
from fusewright.core.extent import Extent, larger
from fusewright.frontends.onnx.operators import quantised
from fusewright.frontends.onnx.registry import (
    MICROSOFT,
    Flag,
    Ints,
    Node,
    Tensors,
    UseDefinition,
    lowers,
)
from fusewright.graph import ops
from fusewright.graph.shapes import extent
from fusewright.graph.tensor import Tensor


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """To [batch, heads, tokens, depth], which a tensor of rank 4 is already."""
    if x.ndim == 4:
        return x
    batch, tokens, width = x.shape
    return x.reshape(batch, tokens, heads, width // heads).transpose(0, 2, 1, 3)


def _merge_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, depth = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * depth)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Each key head serves a run of query heads."""
    [run] = {heads // int(x.shape[1]), -(-heads // int(x.shape[1]))}
    shape = (x.shape[0], heads, *x.shape[2:])
    return ops.reindex(x, shape, lambda at: [at[0], at[1] // run, *at[2:]])


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else ops.concatenate([past, x], 2)


def _fitted(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    scores = (*q.shape[:-1], k.shape[-2])
    if bias is not None and ops.broadcast_shapes(bias.shape, scores) != scores:
        raise ModelError(f"the mask {list(bias.shape)} does not fit the scores {list(scores)}")
    return bias


def _only(allowed: Tensor, bias: Tensor | None) -> Tensor:
    return ops.where(allowed, 0.0 if bias is None else bias, -math.inf)


@lowers("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    node: Node,
) -> Tensors:
    if softcap > 0 or node.wants(3) or (mask is not None and mask.dtype.kind in "iu"):
        raise UseDefinition
    queries = _split_heads(q, q_num_heads)
    keys = _after(past_key, _split_heads(k, kv_num_heads))
    values = _after(past_value, _split_heads(v, kv_num_heads))
    rows, columns = queries.shape[2], keys.shape[2]
    bias = None
    if mask is not None:
        bias = _only(mask, None) if mask.dtype == BOOL else mask
        widths = [*[(0, 0)] * (bias.ndim - 1), (0, columns - bias.shape[-1])]
        bias = ops.pad(bias, widths, value=-math.inf)
    ahead = ops.arange(columns) - ops.arange(rows)[:, None]
    if past_key is not None:
        ahead = ahead - past_key.shape[2]
    elif lengths is not None:
        ahead = ahead - (lengths.reshape(-1, 1, 1, 1) - rows)
        bias = _only(ops.arange(columns) < lengths.reshape(-1, 1, 1, 1), bias)
    if is_causal or right_window_size >= 0:
        bias = _only(ahead <= (0 if is_causal else min(right_window_size, 1 << 30)), bias)
    if left_window_size >= 0:
        bias = _only(ahead >= -min(left_window_size, 1 << 30), bias)
    bias = _fitted(bias, queries, keys)
    shared = [_repeat_heads(x, int(queries.shape[1])) for x in (keys, values)]
    y = ops.attention(queries, shared[0], shared[1], bias, scale, safe=bias is not None)
    return _merge_heads(y) if q.ndim == 3 else y, keys, values


def _padding_bias(mask: Tensor, queries: Tensor, keys: Tensor, value: float) -> Tensor:
    """ONNX Runtime's masks: each row's end, its end and its start, or a flag for each key."""
    batch, column = queries.shape[0], ops.arange(keys.shape[2])
    if mask.ndim == 1:
        bounds = mask.reshape(-1, batch, 1, 1, 1)
        if bounds.shape[0] > 2:
            raise UnsupportedError("a mask of packed sequences")
        allowed = (column < bounds[0]) & (column >= bounds[1] if bounds.shape[0] == 2 else True)
    elif mask.ndim <= 3:
        allowed = ops.expand_dims(mask, range(1, 5 - mask.ndim)) > 0
    else:
        raise UnsupportedError("a mask of rank 4")
    return ops.where(allowed, 0.0, value)


def _attend(
    parts: Tensors, mask: Tensor | None, bias: Tensor | None, node: Node, masked: float
) -> Tensor:
    q, k, v = parts
    if mask is not None:
        padding = _padding_bias(mask, q, k, masked)
        bias = padding if bias is None else bias + padding
    if node.attributes.get("unidirectional"):
        ahead = ops.arange(k.shape[2]) - ops.arange(q.shape[2])[:, None]
        bias = _only(ahead <= k.shape[2] - q.shape[2], bias)
    return _merge_heads(
        ops.attention(q, k, v, _fitted(bias, q, k), node.attributes.get("scale") or None)
    )


def _attend_packed(
    qkv: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    node: Node,
    masked: float,
) -> Tensors:
    sizes = node.attributes.get("qkv_hidden_sizes") or [qkv.shape[-1] // 3] * 3
    q, k, v = (_split_heads(x, node.attributes["num_heads"]) for x in ops.split(qkv, sizes, -1))
    if past is not None:
        k, v = _after(past[0], k), _after(past[1], v)
    y = _attend((q, k, v), mask, bias, node, masked)
    return [y, ops.stack([k, v])] if node.wants(1) else [y]


@lowers("Attention", domain=MICROSOFT)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: Flag = 0,
    node: Node,
) -> Tensors:
    qkv = ops.astype(x @ weights if bias is None else x @ weights + bias, x.dtype)
    return _attend_packed(qkv, mask, past, attention_bias, node, mask_filter_value)


@lowers("QAttention", domain=MICROSOFT)
def quantised_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    node: Node,
) -> Tensors:
    total = quantised.integer_matmul(x, weights, x_zero, weight_zero)
    qkv = ops.astype(total * (ops.astype(x_scale, F32) * weight_scale) + bias, bias.dtype)
    return _attend_packed(qkv, mask, past, None, node, mask_filter_value)


@lowers("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    node: Node,
) -> Tensors:
    if k is None:
        q, k, v = (q[:, :, :, part].reshape(*q.shape[:2], -1) for part in range(3))
    elif v is None:
        k, v = (k[:, :, :, part].reshape(*k.shape[:2], -1) for part in range(2))
    parts = [q, k, v]
    if bias is not None:
        # Keys and values that arrive split into heads have their bias already.
        biases = ops.split(bias, [q.shape[-1], q.shape[-1], bias.size - 2 * q.shape[-1]], 0)
        parts = [x if x.ndim == 4 else x + b for x, b in zip(parts, biases, strict=True)]
    q, k, v = (_split_heads(x, num_heads) for x in parts)
    k, v = _after(past_key, k), _after(past_value, v)
    return _attend((q, k, v), mask, attention_bias, node, mask_filter_value), k, v


@lowers("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_tokens: Tensor,
    longest: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: Flag = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: float = 0.0,
) -> Tensors:
    """Each row's new tokens end at its own place in the cache. A first prompt starts at zero."""
    if softcap:
        raise UnsupportedError("a softcap")
    if k is None or v is None:
        packed = _split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = ops.split(packed, [num_heads, kv_num_heads, kv_num_heads], 1)
    q, k, v = map(_split_heads, (q, k, v), (num_heads, kv_num_heads, kv_num_heads))
    count, total = q.shape[2], extent(longest)
    cached = 0 if past_key is None else past_key.shape[2]
    ends = ops.astype(last_tokens, I32).reshape(q.shape[0], 1, 1, 1) + 1
    is_first = count == total
    fits = (ends >= (1 if is_first else count)) & (ends <= total) & (ends <= cached + count)
    ends = ops.require(ends, fits, "a sequence length is out of range")
    starts = ops.full(ends.shape, 0, I32) if is_first else ends - count
    places = starts + ops.arange(count)[:, None]
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        at = places.reshape(-1, count) if positions is None else positions
        q, k = (
            rotary_embedding_by_position(x, at, cos, sin, interleaved=rotary_interleaved)
            for x in (q, k)
        )
    room = larger(total, cached)
    keys, values = _written(past_key, k, starts, room), _written(past_value, v, starts, room)
    columns = ops.arange(total)
    allowed = (columns <= places) & (columns < ends)
    if local_window_size > 0:
        allowed &= columns > places - min(local_window_size, 1 << 30)
    k, v = (_repeat_heads(x[:, :, :total], num_heads) for x in (keys, values))
    bias = _fitted(_only(allowed, attention_bias), q, k)
    y = _merge_heads(ops.attention(q, k, v, bias, scale or None, safe=True))
    return [ops.astype(each, v.dtype) for each in (y, keys, values)]


def _written(past: Tensor | None, new: Tensor, starts: Tensor, room: Extent) -> Tensor:
    """A cache of `room` tokens: the past up to each row's start, the new ones, then zeros."""
    shape = (*new.shape[:2], room, new.shape[3])
    fresh = ops.reindex(new, shape, lambda at, n: [*at[:2], at[2] - n, at[3]], starts, fill=0)
    if past is None or not past.size:
        return fresh
    kept = ops.pad(past, [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)])
    return ops.where(ops.arange(room)[:, None] < starts, kept, fresh)


@lowers("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        cos, sin = (ops.take(table, positions, wrap=False) for table in (cos, sin))
    cos, sin = (table[:, None, :, : width // 2] for table in (cos, sin))
    if interleaved:
        a, b = heads[..., 0:width:2], heads[..., 1:width:2]
    else:
        a, b = heads[..., : width // 2], heads[..., width // 2 : width]
    turned = ops.stack([cos * a - sin * b, sin * a + cos * b], -1 if interleaved else -2)
    y = ops.concatenate([turned.reshape(*heads.shape[:-1], width), heads[..., width:]], -1)
    return _merge_heads(y) if x.ndim == 3 else y


@lowers("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_by_position(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if positions.ndim < 2:  # The first token's position.
        positions = positions.reshape(1, 1) + ops.arange(x.shape[-2])
    width = 2 * int(cos.shape[-1])
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or int(x.shape[-1]) // width,
        rotary_embedding_dim=rotary_embedding_dim or width,
    )
