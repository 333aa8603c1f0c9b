"""Matrix products, convolutions and pooling. Images are [batch, *spatial, channels]."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from fusewright.core.dtypes import F32, F64, DType, register_dtype
from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, ceil_div, hint, larger, same
from fusewright.graph import primitives as p
from fusewright.graph.ops.making import as_tensor, broadcast_shapes, build
from fusewright.graph.ops.maps import arange, astype, elementwise
from fusewright.graph.ops.movement import broadcast_to, reindex, reshape, squeeze, transpose
from fusewright.graph.tensor import Tensor
from fusewright.lang import maths
from fusewright.lang.values import Value, cast, select

PerAxis: TypeAlias = int | Sequence[int]
# "same" puts any odd element of padding at the end. Else a number, or (before, after) per axis.
Padding: TypeAlias = Literal["same", "valid"] | int | Sequence[Sequence[Extent]]

_MOST_TAPS = 1 << 22


def _accumulator(a: Tensor, b: Tensor, dtype: Any) -> DType:
    """Integers accumulate in 32 bits or more, and any float operand makes the product float."""
    if dtype is not None:
        chosen: DType = np.dtype(dtype)
        return chosen
    if "f" in (a.dtype.kind, b.dtype.kind):
        return F64 if F64 in (a.dtype, b.dtype) else F32
    return np.result_type(register_dtype(a.dtype), register_dtype(b.dtype))


def matmul(a: Any, b: Any, dtype: Any = None) -> Tensor:
    """As NumPy's. The result has the accumulator's dtype, which `dtype` may widen."""
    left, right = as_tensor(a), as_tensor(b)
    if left.ndim == 1 and right.ndim:
        return squeeze(matmul(left[None], right, dtype), -2 if right.ndim > 1 else -1)
    if right.ndim == 1 and left.ndim:
        return squeeze(matmul(left, right[:, None], dtype), -1)
    if min(left.ndim, right.ndim) == 0 or left.shape[-1] != right.shape[-2]:
        raise ModelError(f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left = broadcast_to(left, (*batch, *left.shape[-2:]))
    if all(same(extent, 1) for extent in right.shape[:-2]):
        right = reshape(right, right.shape[-2:])
    else:
        right = broadcast_to(right, (*batch, *right.shape[-2:]))
    shape = (*left.shape[:-1], right.shape[-1])
    result = _accumulator(left, right, dtype)
    if same(left.shape[-1], 0):
        return broadcast_to(np.zeros((), result), shape)
    return build(p.MatMul(), [left, right], shape, result)


def _per_axis(value: PerAxis, rank: int, what: str) -> tuple[int, ...]:
    values = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),) * rank
    if len(values) != rank or any(not 1 <= number < 1 << 24 for number in values):
        raise ModelError(f"{what} {list(values)} must be {rank} positive numbers")
    return values


def _slide(
    x: Tensor, size: PerAxis, stride: PerAxis, dilation: PerAxis, padding: Padding
) -> tuple[p.Window, list[Extent]]:
    """The window, and the output's spatial extents."""
    extents = x.shape[1:-1]
    rank = len(extents)
    sizes, strides = _per_axis(size, rank, "window"), _per_axis(stride, rank, "stride")
    dilations = _per_axis(dilation, rank, "dilation")
    before: list[Extent] = []
    outputs: list[Extent] = []
    for axis, (extent, step) in enumerate(zip(extents, strides, strict=True)):
        span = (sizes[axis] - 1) * dilations[axis] + 1
        if isinstance(padding, str) and padding == "same":
            outputs.append(ceil_div(extent, step))
            before.append(larger((outputs[-1] - 1) * step + span - extent, 0) // 2)
            continue
        width = 0 if isinstance(padding, str) else padding
        first, last = (width, width) if isinstance(width, int) else width[axis]
        room = extent + first + last - span
        outputs.append(room // step + 1 if room >= 0 else 0)
        before.append(first)
    window = p.Window(sizes, strides, dilations, tuple(before))
    axes = zip(outputs, strides, window.span, before, strict=True)
    reach = prod(hint(n) * step + span + abs(hint(first)) for n, step, span, first in axes)
    if prod(sizes) > _MOST_TAPS or reach >= 1 << 31:
        raise ModelError(f"the window {list(sizes)} and its padding are beyond the supported size")
    return window, outputs


def conv(
    x: Tensor,
    weights: Any,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    fill: float | int = 0,
    dtype: Any = None,
) -> Tensor:
    """Weights are [outputs, *window, channels / groups]. Dtypes are as for `matmul`."""
    w = as_tensor(weights)
    fits = w.ndim == x.ndim > 2 and groups > 0 and w.shape[-1] * groups == x.shape[-1]
    if not fits or w.shape[0] % groups or same(w.shape[-1], 0):
        raise ModelError(
            f"weights {list(w.shape)} in {groups} groups do not fit the input {list(x.shape)}"
        )
    window, outputs = _slide(x, [int(n) for n in w.shape[1:-1]], stride, dilation, padding)
    shape = (x.shape[0], *outputs, w.shape[0])
    return build(p.Conv(window, groups, fill), [x, w], shape, _accumulator(x, w, dtype))


def depthwise_conv(x: Tensor, weights: Any, **options: Any) -> Tensor:
    """Weights are [*window, channels * multiplier]. Options are those of `conv`."""
    w = as_tensor(weights)
    filters = transpose(w, [w.ndim - 1, *range(w.ndim - 1)])[..., None]
    return conv(x, filters, groups=int(x.shape[-1]), **options)


def conv_transpose(
    x: Tensor,
    weights: Any,
    size: Sequence[Extent],
    stride: PerAxis = 1,
    before: Sequence[Extent] | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    fill: float | int = 0,
    dtype: Any = None,
) -> Tensor:
    """Input i and tap t add to output `i * stride + t * dilation - before`, of extents `size`.

    Weights are as for `conv`. Outputs with the same remainder modulo the stride, a phase, share
    their taps, so this is one plain convolution with a set of filters for each phase, interleaved.
    """
    w = as_tensor(weights)
    rank = x.ndim - 2
    if w.ndim != x.ndim or len(size) != rank or groups < 1 or w.shape[0] % groups:
        raise ModelError(f"weights {list(w.shape)} do not fit the input {list(x.shape)}")
    strides, dilations = _per_axis(stride, rank, "stride"), _per_axis(dilation, rank, "dilation")
    crops = [0] * rank if before is None else list(before)
    per_group = w.shape[0] // groups
    taps = [
        int(ceil_div((n - 1) * d + 1, s))
        for n, d, s in zip(w.shape[1:-1], dilations, strides, strict=True)
    ]

    def original_tap(at: list[Value]) -> list[Value]:
        phases, steps = at[1 : 1 + rank], at[2 + rank : -1]
        reach = [
            (n - 1 - step) * s + phase
            for n, step, s, phase in zip(taps, steps, strides, phases, strict=True)
        ]
        tap = [select(r % d == 0, r // d, -1) for r, d in zip(reach, dilations, strict=True)]
        return [at[0] * per_group + at[1 + rank], *tap, at[-1]]

    filters = reindex(w, [groups, *strides, per_group, *taps, w.shape[-1]], original_tap, fill=0)
    cells = [ceil_div(n + crop, s) for n, crop, s in zip(size, crops, strides, strict=True)]
    padding = [(n - 1, c - e) for n, c, e in zip(taps, cells, x.shape[1:-1], strict=True)]
    flat = reshape(filters, [-1, *taps, w.shape[-1]])
    phased = conv(x, flat, 1, padding, 1, groups, fill, dtype)
    order = [0, *(a for axis in range(rank) for a in (1 + axis, 2 + rank + axis))]
    split = reshape(phased, [x.shape[0], *cells, groups, *strides, per_group])
    whole = reshape(
        transpose(split, [*order, 1 + rank, 2 + 2 * rank]),
        [x.shape[0], *(c * s for c, s in zip(cells, strides, strict=True)), w.shape[0]],
    )
    return reindex(
        whole,
        [x.shape[0], *size, w.shape[0]],
        lambda at: [at[0], *(c + crop for c, crop in zip(at[1:-1], crops, strict=True)), at[-1]],
        fill=0 if any(crop < 0 for crop in crops) else None,
    )


def _pool(
    kind: Any, x: Tensor, size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis
) -> tuple[Tensor, p.Window]:
    if x.ndim < 3:
        raise ModelError(f"pooling needs [batch, *spatial, channels], not {list(x.shape)}")
    window, outputs = _slide(x, size, size if stride is None else stride, dilation, padding)
    dtype = x.dtype if kind == "max" else register_dtype(x.dtype)
    return build(p.Pool(kind, window), [x], (x.shape[0], *outputs, x.shape[-1]), dtype), window


def max_pool(
    x: Tensor,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
) -> Tensor:
    return _pool("max", x, size, stride, padding, dilation)[0]


def sum_pool(
    x: Tensor,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    counted: Sequence[Sequence[Extent]] | None = None,
) -> tuple[Tensor, Tensor]:
    """Sums, and the int32 number of taps in each that lie in the input or in `counted` padding."""
    total, window = _pool("sum", x, size, stride, padding, dilation)
    count = as_tensor(1)
    for axis, extent in enumerate(x.shape[1:-1]):
        first, last = (0, 0) if counted is None else counted[axis]
        start = arange(total.shape[1 + axis]) * window.stride[axis] - window.before[axis]
        taps = _taps_between(start, window.size[axis], window.dilation[axis], -first, extent + last)
        count = count * reshape(taps, [-1, *[1] * (x.ndim - 2 - axis)] if taps.ndim else [])
    return total, count


def _taps_between(start: Tensor, size: int, dilation: int, low: Extent, high: Extent) -> Tensor:
    def count(s: Value) -> Value:
        below, above = (maths.maximum(bound - s, 0) + dilation - 1 for bound in (low, high))
        return maths.minimum(above // dilation, size) - maths.minimum(below // dilation, size)

    taps = elementwise(count, start)
    uniform = taps.data is not None and len(np.unique(taps.data)) == 1
    return taps[0] if uniform else taps


def average_pool(
    x: Tensor,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    counted: Sequence[Sequence[Extent]] | None = None,
) -> Tensor:
    """Padding is left out of the average, except for the (before, after) widths in `counted`."""
    x = x if x.dtype.kind == "f" else astype(x, F32)
    total, count = sum_pool(x, size, stride, padding, dilation, counted)
    return elementwise(lambda s, n: s / cast(n, s.dtype), total, count, dtype=x.dtype)
