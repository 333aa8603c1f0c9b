"""Slow, plain definitions in NumPy that share no code with the package."""

import numpy as np


def exact(x):
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def windows(x, size, stride, padding, dilation, fill):
    """[batch, *positions, channels, *taps]. `padding` is (before, after) for each spatial axis."""
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    spans = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(1, x.ndim - 1)))
    every = slice(None)
    return view[
        every,
        *(slice(None, None, s) for s in stride),
        every,
        *(slice(None, None, d) for d in dilation),
    ]


def conv(x, weights, stride, padding, dilation=None, groups=1, fill=0):
    size = weights.shape[1:-1]
    patches = windows(exact(x), size, stride, padding, dilation or [1] * len(size), fill)
    flat = patches.reshape(*patches.shape[: x.ndim - 1], groups, -1)
    filters = np.moveaxis(exact(weights), -1, 1).reshape(groups, len(weights) // groups, -1)
    return np.einsum("...gk,gok->...go", flat, filters).reshape(*flat.shape[:-2], -1)


def conv_transpose(x, weights, size, stride, before, dilation):
    result = np.zeros((len(x), *size, len(weights)))
    for position in np.ndindex(x.shape[1:-1]):
        for tap in np.ndindex(weights.shape[1:-1]):
            at = np.multiply(position, stride) + np.multiply(tap, dilation) - before
            if ((at >= 0) & (at < size)).all():
                result[:, *at] += exact(x[:, *position]) @ exact(weights[:, *tap]).T
    return result
