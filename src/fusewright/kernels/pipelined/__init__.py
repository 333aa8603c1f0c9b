"""Large products and convolutions: an implicit matrix product over a pipeline of shared tiles.

A workgroup computes one tile of the result. Its rows are positions, its columns are output
channels, and k runs over the taps and the input channels. With too few tiles to fill the device, a
cluster of workgroups splits k and sums through shared memory.
"""

from collections.abc import Iterator
from functools import partial

from fusewright.graph import primitives as p
from fusewright.graph.tensor import Tensor
from fusewright.kernels.interface import Context, Schedule, schedules
from fusewright.kernels.pipelined.cost import microseconds
from fusewright.kernels.pipelined.problem import as_problem
from fusewright.kernels.pipelined.template import build
from fusewright.kernels.pipelined.tilings import tilings


@schedules(p.Conv, p.MatMul)
def pipelined_schedules(anchor: Tensor, context: Context) -> Iterator[Schedule]:
    if (problem := as_problem(anchor, context)) is not None:
        for tiling in tilings(problem, context.target):
            time = microseconds(problem, tiling, context.target)
            yield Schedule(tiling.name, time, partial(build, problem, tiling, context.target))
