"""Candidate chain plans for a CPU, and their estimated times."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from fusewright.core.extent import hint
from fusewright.kernels.fragments import Fragments, vector_atom
from fusewright.kernels.geometry import ChainPlan, Geometry, box_spaces, flat_spaces
from fusewright.kernels.interface import Context
from fusewright.kernels.layers import Layer
from fusewright.kernels.product import ProductPlan
from fusewright.kernels.serial import schedules  # noqa: F401
from fusewright.kernels.window import WindowPlan


def plans(
    layers: tuple[Layer, ...], context: Context, moved: int
) -> Iterator[tuple[float, ChainPlan]]:
    if len(layers) > 1:
        return
    [layer], target = layers, context.target
    spaces = (flat_spaces(layers) if layer.kind == "dense" else None) or box_spaces(layers)
    assert spaces is not None
    lanes = target.vector_bytes // 4
    tile = (*[1] * (len(spaces[0]) - 1), min(hint(spaces[0][-1]), 48))
    if layer.kind == "dense":
        assert layer.weights is not None
        atom = vector_atom(target, layer.x.dtype, layer.weights.dtype, layer.result.dtype)
        across = min(
            -(-hint(layer.channels) // layer.groups // atom.n), target.vector_registers // 8 or 2
        )
        fragments = Fragments(atom, across, atom.k)
        columns = fragments.columns
        step: ProductPlan | WindowPlan = ProductPlan(
            fragments, min(6, tile[-1]), (1, 1, 1), 1, False
        )
    else:
        columns = -(-hint(layer.channels) // lanes) * lanes
        batch = layer.taps if layer.taps <= 25 else 8
        step = WindowPlan(lanes, 1, (1, 1, 1), batch, False)
    work = hint(layer.result.size) * layer.taps * hint(layer.depth) * prod(tile[:-1])
    microseconds = 2 * work / target.rates.flops_per_us + moved / target.rates.bytes_per_us
    yield microseconds, ChainPlan(Geometry(layers, spaces, tile, columns), 1, (step,))
