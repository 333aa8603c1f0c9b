"""Operators whose result's shape depends on the data. They are host steps."""

from typing import Literal

import numpy as np

from fusewright.core.dtypes import I64, HostArray
from fusewright.core.errors import InputError
from fusewright.frontends.onnx.registry import Flag, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.network import NeedsHost
from fusewright.graph.tensor import NeedsValue, Tensor


def on_host(x: Tensor, reason: str = "its result's shape depends on the data") -> HostArray:
    try:
        return x.known()
    except NeedsValue:
        raise NeedsHost(reason) from None


@lowers("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return ops.constant(np.argwhere(np.atleast_1d(on_host(x))).T, I64)


@lowers("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    chosen = np.flatnonzero(on_host(condition))
    return ops.take(x.reshape(-1), chosen) if axis is None else ops.take(x, chosen, axis)


@lowers("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: Flag = 1) -> Tensors:
    data = on_host(x).reshape(-1) if axis is None else on_host(x)
    axis = ops.normalize_axis(axis or 0, data.ndim)
    _, first, inverse, counts = np.unique(data, True, True, True, axis if data.ndim > 1 else None)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    indices = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return [ops.constant(data.take(first[order], axis)), *(ops.constant(i, I64) for i in indices)]


@lowers("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    from fusewright.graph.nms import suppress

    corners, ranks = on_host(boxes), on_host(scores)
    count, iou, lowest = (
        default if tensor is None else on_host(tensor).item()
        for tensor, default in ((most, 0), (overlap, 0.0), (threshold, -np.inf))
    )
    if corners.shape != (ranks.shape[0], ranks.shape[2], 4) or not 0 <= iou <= 1:
        raise InputError("the boxes do not match the scores, or the overlap is not within 0 to 1")
    if center_point_box:
        centres, halves = corners[..., :2], corners[..., 2:] / 2
        corners = np.concatenate([centres - halves, centres + halves], -1)
    rows = [
        (image, label, box)
        for image, label in np.ndindex(ranks.shape[:2])
        for box in suppress(corners[image], ranks[image, label], max(int(count), 0), iou, lowest)
    ]
    return ops.constant(np.array(rows, I64).reshape(-1, 3))
