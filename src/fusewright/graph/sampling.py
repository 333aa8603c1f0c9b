"""Sampling an image at positions that are computed at run time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, Literal, TypeAlias

from fusewright.core.dtypes import F32, I32, register_dtype
from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, larger
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.lang import maths
from fusewright.lang.values import Value, cast, select

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
# "reflect" mirrors about the outer pixels' centres, and "symmetric" about their outer edges.
Outside: TypeAlias = Literal["zero", "edge", "reflect", "symmetric"]

_FARTHEST = float(1 << 29)


def sample(
    x: Tensor, coords: Sequence[Tensor], mode: Interpolation = "linear", outside: Outside = "zero"
) -> Tensor:
    """Read [batch, *spatial, channels] at one tensor of coordinates for each spatial axis.

    Coordinates are in pixels, whose centres are the whole numbers. They broadcast to
    [batch, *points], and the result is [batch, *points, channels] in the register dtype.
    """
    if len(coords) != x.ndim - 2 or not x.size:
        raise ModelError(f"{len(coords)} coordinates cannot sample shape {list(x.shape)}")
    points = ops.broadcast_shapes(*(c.shape for c in coords))
    points = ops.broadcast_shapes(points, (x.shape[0], *[1] * (len(points) - 1)))
    real = register_dtype(x.dtype) if x.dtype.kind == "f" else F32
    axes = [
        _taps(ops.astype(c, real)[..., None], n, mode, outside)
        for c, n in zip(coords, x.shape[1:-1], strict=True)
    ]
    terms: list[Tensor] = []
    for taps in product(*axes):
        pixel = ops.reindex(
            x,
            (*points, x.shape[-1]),
            lambda at, *where: [at[0], *where, at[-1]],
            *(index for index, _ in taps),
            fill=0,
        )
        terms.append(ops.astype(pixel, real) * reduce(ops.multiply, (w for _, w in taps)))
    return reduce(ops.add, terms)


def cubic_weights(distance: Any, a: float = -0.75) -> tuple[Any, Any]:
    """Keys' kernel, within one element of the sample and between one and two."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, ((distance - 5) * distance + 8) * distance * a - 4 * a


def _taps(
    c: Tensor, extent: Extent, mode: Interpolation, outside: Outside
) -> list[tuple[Tensor, Any]]:
    """The indices that are read along one axis, with their weights."""
    base = ops.rint(c) if mode == "nearest" else ops.floor(c)

    def index(ahead: int) -> Tensor:
        def place(v: Value) -> Value:
            i = cast(select(v > -_FARTHEST, maths.minimum(v, _FARTHEST), -_FARTHEST), I32) + ahead
            if outside in ("zero", "edge"):
                return i if outside == "zero" else maths.clamp(i, 0, extent - 1)
            repeat = int(outside == "symmetric")
            period = larger(2 * (extent - 1 + repeat), 1)
            return maths.minimum(i % period, period - repeat - i % period)

        return ops.elementwise(place, base)

    t = c - base
    if mode == "nearest":
        return [(index(0), 1)]
    if mode == "linear":
        return [(index(0), 1 - t), (index(1), t)]
    return [(index(i), cubic_weights(abs(t - i))[i not in (0, 1)]) for i in range(-1, 3)]
