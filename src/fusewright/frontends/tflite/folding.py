"""Shape arithmetic on run-time extents, kept as expressions so that new sizes reuse kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.core.extent import larger, product, smaller
from fusewright.frontends.tflite.structure import Node
from fusewright.graph import shapes
from fusewright.graph.tensor import Tensor

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul, "DIV": shapes.truncating_divide,
    "FLOOR_DIV": operator.floordiv, "FLOOR_MOD": operator.mod, "MAXIMUM": larger,
    "MINIMUM": smaller, "NEG": operator.neg, "CAST": lambda extent: extent,
}  # fmt: skip
_FIRST = slice(0, 1)
# The operands whose elements each operator moves.
_MOVED = {
    "CONCATENATION": slice(None), "PACK": slice(None), "SPLIT": slice(1, 2), "EXPAND_DIMS": _FIRST,
    "GATHER": _FIRST, "RESHAPE": _FIRST, "SLICE": _FIRST, "SPLIT_V": _FIRST, "SQUEEZE": _FIRST,
    "STRIDED_SLICE": _FIRST, "TILE": _FIRST, "UNPACK": _FIRST,
}  # fmt: skip


def fold(
    node: Node, inputs: Sequence[Any], apply: Callable[[Sequence[Any]], list[Tensor]]
) -> list[Tensor] | None:
    """The node's results as expressions, or None where no rule applies."""
    dtype = node.output.dtype
    symbolic = [isinstance(tensor, shapes.ExtentTensor) for tensor in inputs]
    if not any(symbolic) or node.output.type not in ("INT32", "INT64"):
        return None
    if (moved := _MOVED.get(node.kind)) and any(symbolic[moved]):

        def on_positions(positions: list[Tensor]) -> list[Tensor]:
            operands = list(inputs)
            operands[moved] = positions
            return apply(operands)

        return shapes.move(on_positions, inputs[moved])
    result = None
    activation = getattr(node.table, "FusedActivationFunction", int)()
    if node.kind in _ARITHMETIC and not activation:
        result = shapes.combine(_ARITHMETIC[node.kind], inputs, dtype)
    elif node.kind == "REDUCE_PROD" and inputs[0].ndim == 1 and symbolic[0]:
        [plain] = apply(inputs)
        if plain.size == 1:
            total = product(shapes.extents(inputs[0]))
            result = shapes.from_extents([total] if plain.ndim else total, dtype)
    return None if result is None else [result]
