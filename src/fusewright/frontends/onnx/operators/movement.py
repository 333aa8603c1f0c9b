"""Operators that make tensors or rearrange them."""

import math
from typing import Literal

import numpy as np

from fusewright.core.dtypes import F32, HostArray
from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, Symbolic, ceil_div, product, same
from fusewright.frontends.onnx.files import to_dtype
from fusewright.frontends.onnx.registry import MICROSOFT, Flag, Ints, Node, Tensors, lowers
from fusewright.graph import ops
from fusewright.graph.shapes import ExtentTensor, extent, extents, from_extents, integers
from fusewright.graph.tensor import Tensor


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of that rank."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - ops.normalize_axis(axis, rank)))


def positions(shape: tuple[Extent, ...], axis: int) -> Tensor:
    """Each element's coordinate on one axis, ready to broadcast."""
    return along(ops.arange(shape[axis]), axis, len(shape))


@lowers("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_extents(x.shape[start:end])


@lowers("Size")
def size_of(x: Tensor) -> Tensor:
    return from_extents(x.size)


@lowers("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: HostArray | None = None) -> Tensor:
    value = np.zeros((), F32) if value is None else value
    return ops.full(extents(shape), value.item(), value.dtype)


@lowers("Range")
@lowers("Range", domain=MICROSOFT)
def range_of(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    step = delta.known().item()
    if not step:
        raise ModelError("delta cannot be zero")
    bounds = [
        extent(t) if isinstance(t, ExtentTensor) and t.divisor == 1 else t.known().item()
        for t in (start, limit)
    ]
    if all(isinstance(n, Symbolic) or n == int(n) for n in (*bounds, step)):
        first, last = (n if isinstance(n, Symbolic) else int(n) for n in bounds)
        count = ceil_div(last - first if step > 0 else first - last, abs(int(step)))
    else:
        count = math.ceil((limit.known().item() - start.known().item()) / step)
    steps = ops.astype(ops.arange(max(count, 0)), np.promote_types(start.dtype, np.int8))
    return ops.elementwise(lambda i, a, d: a + i * d, steps, start.reshape(()), delta.reshape(()))


@lowers("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    diagonal = ops.arange(columns) - ops.arange(rows)[:, None] == np.int64(k)
    return ops.astype(diagonal, to_dtype(dtype) if dtype else x.dtype)


@lowers("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: Flag = 0) -> Tensor:
    sizes = extents(shape)
    if not allowzero:
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return ops.reshape(x, sizes)


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else ops.normalize_axis(axis, x.ndim)
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@lowers("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return ops.squeeze(x, None if axes is None else integers(axes) or None)


@lowers("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return ops.expand_dims(x, integers(axes))


@lowers("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return ops.transpose(x, perm)


@lowers("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, extents(shape)))


@lowers("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, extents(repeats))


@lowers("Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    # Exporters join empty placeholders of any shape, which ONNX Runtime accepts.
    parts = [part for part in (first, *others) if not same(part.size, 0)]
    return ops.concatenate(parts or [first, *others], axis)


@lowers("Split")
def split_evenly(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> Tensors:
    if split is not None and split.size:
        return ops.split(x, extents(split), axis)
    count = len(node.wanted)
    size = ceil_div(x.shape[axis], count)
    return ops.split(x, [*[size] * (count - 1), x.shape[axis] - size * (count - 1)], axis)


@lowers("Slice")
def slice_of(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    first, last = extents(starts), extents(ends)
    chosen = range(len(first)) if axes is None else integers(axes)
    strides = [1] * len(first) if steps is None else integers(steps)
    key = [slice(None)] * x.ndim
    for axis, start, stop, step in zip(chosen, first, last, strides, strict=True):
        # Going backwards, ONNX clamps the start to the first element; Python leaves nothing.
        start = 0 if step < 0 and start < -x.shape[axis] else start
        key[ops.normalize_axis(axis, x.ndim)] = slice(start, stop, step)
    return x[tuple(key)]


@lowers("Pad")
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
) -> Tensor:
    amounts = extents(pads)
    chosen = range(x.ndim) if axes is None else integers(axes)
    widths: list[tuple[Extent, Extent]] = [(0, 0)] * x.ndim
    half = len(amounts) // 2
    for axis, before, after in zip(chosen, amounts[:half], amounts[half:], strict=True):
        widths[ops.normalize_axis(axis, x.ndim)] = (before, after)
    if mode != "constant":
        cropped = ops.pad(x, [(min(a, 0), min(b, 0)) for a, b in widths])
        return ops.pad(cropped, [(max(a, 0), max(b, 0)) for a, b in widths], mode)
    if value is None or not value.size:
        return ops.pad(x, widths)
    if value.data is not None:
        return ops.pad(x, widths, value=value.data.item())
    inside = ops.pad(ops.full(x.shape, 1, np.int32), widths)
    return ops.where(inside, ops.pad(x, widths), value.reshape(()))


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth, pixels = channels // blocksize**2, ops.moveaxis(x, 1, -1)
    if mode == "DCR":
        cells = pixels.reshape(batch, height, width, blocksize, blocksize, depth)
    else:
        cells = ops.moveaxis(
            pixels.reshape(batch, height, width, depth, blocksize, blocksize), 3, 5
        )
    image = ops.moveaxis(cells, 3, 2).reshape(batch, height * blocksize, width * blocksize, depth)
    return ops.moveaxis(image, -1, 1)


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    cells = ops.moveaxis(x, 1, -1).reshape(batch, rows, blocksize, columns, blocksize, channels)
    cells = cells.transpose((0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.moveaxis(cells.reshape(batch, rows, columns, channels * blocksize**2), -1, 1)


@lowers("Trilu")
@lowers("Trilu", domain=MICROSOFT)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: Flag = 1) -> Tensor:
    offset = positions(x.shape, -1) - positions(x.shape, -2)
    diagonal = 0 if k is None else k.reshape(())
    return ops.where(offset >= diagonal if upper else offset <= diagonal, x, np.zeros((), x.dtype))
