"""Choosing among overlapping boxes, which runs on the host."""

from __future__ import annotations

import contextlib
from functools import lru_cache
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from fusewright.core.dtypes import F32, F64, I32, HostArray
from fusewright.core.errors import ModelError
from fusewright.frontends.tflite.quantization import Stored
from fusewright.frontends.tflite.registry import lowers
from fusewright.frontends.tflite.structure import Node
from fusewright.graph import ops
from fusewright.graph.nms import suppress, suppress_softly
from fusewright.graph.tensor import Tensor

_REASON = "it picks boxes one at a time"
_MAX_DETECTIONS = 1 << 22
_DEFAULTS: dict[str, float] = {
    "max_detections": 0, "max_classes_per_detection": 0, "detections_per_class": 100,
    "num_classes": 0, "use_regular_nms": 0, "nms_iou_threshold": 0, "nms_score_threshold": 0,
    "y_scale": 0, "x_scale": 0, "h_scale": 0, "w_scale": 0,
}  # fmt: skip


def _just_below(threshold: Any) -> float:
    """Being above this is being at or above the threshold."""
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def _padded(values: HostArray, count: int, dtype: Any) -> HostArray:
    if not 0 <= count <= _MAX_DETECTIONS:
        raise ModelError(f"the number of boxes, {count}, is outside 0 to {_MAX_DETECTIONS}")
    rows = np.zeros((count, *values.shape[1:]), dtype)
    rows[: len(values)] = values
    return rows


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", on_host=_REASON)
def non_max_suppression(
    boxes: Tensor, scores: Tensor, count: int, iou: Tensor, floor: Tensor, sigma: Tensor | None
) -> list[Tensor]:
    if scores.ndim != 1 or boxes.shape != (*scores.shape, 4):
        raise ModelError("boxes [n, 4] and scores [n] are needed")
    values = scores.known()
    problem = boxes.known(), values, count, _just_below(iou.known().item()), floor.known().item()
    if sigma is not None and sigma.known().item() > 0:
        kept, final = suppress_softly(*problem, sigma.known().item())
    else:
        kept = suppress(*problem)
        final = values[kept]
    results = [_padded(kept, count, I32), _padded(final, count, F32), np.int32(len(kept))]
    return [ops.constant(each) for each in (results[::2] if sigma is None else results)]


def _reals(x: Stored, values: HostArray) -> HostArray:
    if not x.info.is_quantized:
        return values
    return np.asarray((values.astype(F32) - x.zero_point) * np.float32(x.scale))


@lru_cache(maxsize=16)
def _options(encoded: bytes) -> dict[str, float]:
    table, options = flexbuffers.GetRoot(encoded).AsMap, dict(_DEFAULTS)
    for name in options:
        with contextlib.suppress(KeyError):
            options[name] = float(np.float32(table[name].AsFloat))
    return options


@lowers("TFLite_Detection_PostProcess", on_host=_REASON)
def detect(encodings: Stored, predictions: Stored, anchors: Stored, *, node: Node) -> list[Tensor]:
    """Boxes, classes, scores and their count. Unused rows are zero."""
    option = _options(node.custom_options).__getitem__
    most, classes = int(option("max_detections")), int(option("num_classes"))
    per_box = int(option("max_classes_per_detection"))
    [offsets], [stored] = encodings.tensor.known(), predictions.tensor.known()
    if not 0 < classes <= stored.shape[1] <= classes + 1 or len(stored) != len(offsets):
        raise ModelError(f"the predictions do not fit {len(offsets)} boxes and {classes} classes")
    stored = stored[:, -classes:]  # A first, extra class is the background.
    scales = np.array([option(f"{axis}_scale") for axis in "yxhw"], F32)
    boxes = _decode(
        _reals(encodings, offsets[:, :4]), scales, _reals(anchors, anchors.tensor.known())
    )
    limits = (
        option("nms_iou_threshold"),
        _just_below(option("nms_score_threshold")),
    )
    if option("use_regular_nms"):
        scores, each = _reals(predictions, stored), int(option("detections_per_class"))
        found = [suppress(boxes, scores[:, label], each, *limits) for label in range(classes)]
        rows, labels = np.concatenate(found), np.repeat(range(classes), list(map(len, found)))
        best = np.argsort(-scores[rows, labels], kind="stable")[:most]
        rows, labels, count = rows[best], labels[best], len(best)
    else:
        rows = suppress(boxes, _reals(predictions, stored.max(1)), most, *limits)
        ranked = np.argsort(-_reals(predictions, stored[rows]), kind="stable")[:, :per_box]
        rows, labels, count = np.repeat(rows, ranked.shape[1]), ranked.ravel(), len(rows)
    columns = boxes[rows], labels, _reals(predictions, stored[rows, labels])
    results = [_padded(column, most * per_box, F32)[None] for column in columns]
    return [ops.constant(each) for each in (*results, np.array([count], F32))]


def _decode(offsets: HostArray, scales: HostArray, anchors: HostArray) -> HostArray:
    """Corners, from anchors (y, x, height, width) and offsets relative to them."""
    moves = offsets.T.astype(F64, order="C") / scales[:, None]
    priors = anchors.T.astype(F64, order="C")
    centres = (moves[:2] * priors[2:] + priors[:2]).astype(F32)
    halves = (0.5 * np.exp(moves[2:]) * priors[2:]).astype(F32)
    return np.concatenate([centres - halves, centres + halves]).T
