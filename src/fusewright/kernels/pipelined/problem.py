"""A convolution or matrix product as `batch` products of [rows, depth] by [depth, columns]."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from fusewright.core.dtypes import F32, I8, I32, DType
from fusewright.core.extent import Extent, Shape, hint, known_factor, product
from fusewright.graph.tensor import Tensor
from fusewright.kernels.fragments import matrix_atoms
from fusewright.kernels.interface import Context
from fusewright.kernels.layers import Layer, as_layer
from fusewright.lang.atoms import Atom, thread_atom
from fusewright.lang.pipeline_statements import CHUNK_BYTES

# Smaller products reuse too little to repay the trip through shared memory.
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_PRODUCTS = 16, 8, 1 << 19


@dataclass(frozen=True, eq=False)
class Problem:
    layer: Layer
    weights: Tensor
    atom: Atom
    stored: DType  # Of the left operand.
    moved: int  # Bytes of activations, in and out.

    @cached_property
    def batch_shape(self) -> Shape:
        return self.layer.outer[:-1] if self.layer.is_batched else ()

    @cached_property
    def row_shape(self) -> Shape:
        return self.layer.outer[len(self.batch_shape) :]

    @cached_property
    def batch(self) -> Extent:
        return product(self.batch_shape) * self.layer.groups

    @cached_property
    def rows(self) -> Extent:
        return product(self.row_shape)

    @cached_property
    def columns(self) -> Extent:
        return self.layer.channels // self.layer.groups

    @cached_property
    def depth(self) -> Extent:
        return self.layer.taps * self.layer.depth

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """Batch, rows, columns and depth, for choices that affect only speed."""
        return hint(self.batch), hint(self.rows), hint(self.columns), hint(self.depth)

    @cached_property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.atom.operand.itemsize

    @cached_property
    def run(self) -> int:
        """Elements of the left operand that one load can take."""
        factor = known_factor(self.layer.depth) or 1
        return min(factor & -factor, self.chunk)

    @cached_property
    def is_copied(self) -> bool:
        """Whether the left operand can be expected to need no registers on its way."""
        is_plain = self.stored == self.atom.operand and self.layer.around.prologue_cost <= 0
        return is_plain and self.run == self.chunk and not self.layer.fill


def as_problem(anchor: Tensor, context: Context) -> Problem | None:
    target, layer = context.target, as_layer(anchor, context.around)
    if target.is_serial or not target.fast_shared or layer is None or layer.kind != "dense":
        return None
    if anchor.dtype not in (F32, I32):
        return None
    x, weights = anchor.inputs
    half = context.precision == "fp16" and (weights.data is None or weights.dtype != F32)
    atoms = matrix_atoms(target, x.dtype, weights.dtype, anchor.dtype, half)
    operand = I8 if anchor.dtype == I32 and x.dtype == weights.dtype == I8 else anchor.dtype
    # Tiles keep k contiguous for both operands, which suits atoms whose threads hold runs of it.
    atom = next((a for a in atoms if a.m > a.n), thread_atom(operand, anchor.dtype, 1))
    stored = context.storage(x)
    problem = Problem(layer, weights, atom, stored, context.moved_bytes)
    batch, rows, columns, depth = problem.sizes
    is_large = rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS
    return problem if is_large and batch * rows * columns * depth >= _FEWEST_PRODUCTS else None
