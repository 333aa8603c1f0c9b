"""Operators that sample an image at computed positions."""

from typing import Literal

from fusewright.core.dtypes import F32, I32
from fusewright.core.errors import ModelError
from fusewright.core.extent import product
from fusewright.frontends.onnx.operators import windows
from fusewright.frontends.onnx.operators.movement import along
from fusewright.frontends.onnx.operators.reductions import widened
from fusewright.frontends.onnx.operators.selection import on_host
from fusewright.frontends.onnx.operators.windows import channels_first, channels_last
from fusewright.frontends.onnx.registry import MICROSOFT, Flag, Ints, Node, lowers
from fusewright.graph import ops
from fusewright.graph.sampling import Interpolation, Outside, sample
from fusewright.graph.tensor import Tensor


@lowers("GridSample")
@lowers("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    coords = []
    for number, extent in enumerate(x.shape[2:]):
        unit = widened(grid[..., x.ndim - 3 - number]) + 1
        coords.append(unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2)
    mirror: Outside = "reflect" if align_corners else "symmetric"
    outside: dict[str, Outside] = {"zeros": "zero", "border": "edge", "reflection": mirror}
    how: Interpolation = "cubic" if "cubic" in mode else "linear" if "linear" in mode else "nearest"
    y = sample(channels_last(x), coords, how, outside[padding_mode])
    return channels_first(ops.astype(y, x.dtype))


@lowers("DeformConv")
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """Gathers each output's taps, which a pointwise convolution then weighs."""
    rank, window, size = x.ndim - 2, w.shape[2:], offsets.shape[2:]
    options = windows.geometry(x, window, "NOTSET", pads, strides, dilations)
    batch, channels = x.shape[0] * offset_group, x.shape[1] // offset_group
    shifts = widened(offsets).reshape(batch, *window, rank, *size)
    coords = []
    for axis in range(rank):
        tap = along(ops.arange(window[axis]), axis, 2 * rank) * options["dilation"][axis]
        start = along(ops.arange(size[axis]), axis, rank) * options["stride"][axis]
        shift = shifts[(*[slice(None)] * (1 + rank), axis)]
        coords.append(shift + (tap + start - options["padding"][axis][0]))
    taps = sample(channels_last(x.reshape(batch, channels, *x.shape[2:])), coords)
    if mask is not None:
        taps = taps * mask.reshape(batch, *window, *size, 1)
    columns = channels_first(taps).reshape(x.shape[0], x.shape[1] * product(window), *size)
    filters = w.reshape(w.shape[0], -1, *[1] * rank)
    return windows.conv(ops.astype(columns, x.dtype), filters, bias, group=group)


@lowers("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    if x.ndim != 4 or not x.size or images.ndim != 1 or rois.shape != (images.size, 4):
        raise ModelError("it takes images, and four corners and an image's number for each region")
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    centred = (coordinate_transformation_mode or default) == "half_pixel"
    corners = widened(rois) * spatial_scale - 0.5 * centred
    shape, axes = [rois.shape[0]], []
    for column, cells, extent in ((1, output_height, x.shape[2]), (0, output_width, x.shape[3])):
        start = corners[:, column, None, None]
        length = corners[:, column + 2, None, None] - start
        cell = (length if centred else ops.maximum(length, 1)) / cells
        count = ops.ceil(cell) if sampling_ratio <= 0 else ops.constant(sampling_ratio, F32)
        most = int(on_host(count, "its number of samples depends on the data").max(initial=1))
        step = ops.arange(most)
        at = start + ops.arange(cells)[:, None] * cell + (step + 0.5) * cell / ops.maximum(count, 1)
        taken = (step < count) & (at >= -1) & (at <= extent)
        at = ops.where(taken, ops.clip(at, 0, extent - 1), 0.0)
        low = ops.floor(at)
        # The last axis holds the two neighbours of each sample.
        index = ops.clip(ops.astype(ops.stack([low, low + 1], -1), I32), 0, extent - 1)
        weight = ops.stack([1 - (at - low), at - low], -1) * ops.astype(taken, F32)[..., None]
        if mode == "avg":
            weight = weight / ops.maximum(count, 1)[..., None]
        axes.append([t.reshape(rois.shape[0], cells, 2 * most) for t in (index, weight)])
        shape += [cells, 2 * most]
    (row, row_weight), (across, across_weight) = axes
    pixels = ops.reindex(
        channels_last(x),
        (*shape, x.shape[1]),
        lambda at, *where: [*where, at[-1]],
        ops.checked_indices(images, x.shape[0], wrap=False)[:, None, None, None, None, None],
        row[..., None, None, None],
        across[:, None, None, ..., None],
    )
    weighted = pixels * row_weight[..., None, None, None] * across_weight[:, None, None, ..., None]
    return channels_first((ops.sum if mode == "avg" else ops.max)(weighted, (2, 4)))
