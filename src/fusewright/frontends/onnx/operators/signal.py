"""Fourier transforms and mel filters."""

import numpy as np

from fusewright.core.errors import ModelError
from fusewright.frontends.onnx.files import to_dtype
from fusewright.frontends.onnx.operators.reductions import widened
from fusewright.frontends.onnx.registry import Flag, Node, lowers
from fusewright.graph import ops
from fusewright.graph.network import check_size
from fusewright.graph.shapes import extent
from fusewright.graph.tensor import Tensor


def _fitted(x: Tensor, axis: int, length: int) -> Tensor:
    return ops.pad(x, [(0, length - n if a == axis else 0) for a, n in enumerate(x.shape)])


def _transform(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one; the last holds real and, optionally, imaginary parts."""
    from fusewright.graph.fft import fft, rfft

    if x.shape[-1] not in (1, 2) or not 0 < length <= 1 << 24:
        raise ModelError(f"shape {list(x.shape)} has no transform of length {length}")
    axis, x = x.ndim - 2, widened(x)
    if inverse and onesided:
        half = _fitted(_fitted(x, axis, length // 2 + 1), axis + 1, 2)
        mirrored = half[..., (length - 1) // 2 : 0 : -1, :] * np.array([1, -1], x.dtype)
        whole = ops.concatenate([half, mirrored], axis)
        return fft(whole[..., 0], whole[..., 1], inverse=True)[0][..., None]
    x = _fitted(x, axis, length)
    if onesided and x.shape[-1] == 1:
        return ops.stack(rfft(x[..., 0]), -1)
    y = ops.stack(fft(x[..., 0], x[..., 1] if x.shape[-1] == 2 else None, inverse=inverse), -1)
    return y[..., : length // 2 + 1, :] if onesided else y


@lowers("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
    node: Node,
) -> Tensor:
    along = (-2 if node.opset >= 20 else 1) if axis is None else int(extent(axis))
    x = ops.moveaxis(x, along, -2)
    natural = 2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]
    count = int(natural if length is None else extent(length))
    return ops.moveaxis(_transform(x, count, bool(inverse), bool(onesided)), -2, along)


@lowers("STFT")
def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: Flag = 1,
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x
    batch, samples, parts = x.shape
    hop = int(extent(step))
    size = int(extent(length) if length is not None else samples if window is None else window.size)
    if hop < 1 or not 0 < size <= samples:
        raise ModelError(f"frames of {size} samples, {hop} apart, do not fit the signal")
    shape = (batch, (samples - size) // hop + 1, size, parts)
    hop = min(hop, 1 << 30)
    frames = ops.reindex(x, shape, lambda at: [at[0], at[1] * hop + at[2], at[3]])
    frames = frames if window is None else frames * window[:, None]
    return _transform(frames, size, False, bool(onesided))


@lowers("MelWeightMatrix")
def mel_weights(
    bands: Tensor,
    length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    count, size, hertz = (int(extent(t)) for t in (bands, length, rate))
    check_size("the result", (size // 2 + 1, count))
    low, high = (2595 * np.log10(1 + t.known().item() / 700) for t in (lowest, highest))
    edges = 700 * (10 ** ((low + np.arange(count + 2) * (high - low) / (count + 2)) / 2595) - 1)
    edges = (size + 1) * edges // hertz
    left, peak, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(size // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling)).clip(0)
    return ops.constant(weights, to_dtype(output_datatype))
