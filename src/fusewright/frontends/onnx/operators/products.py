"""Matrix products."""

import string

from fusewright.core.errors import ModelError
from fusewright.core.extent import Extent, product
from fusewright.frontends.onnx.operators.movement import positions
from fusewright.frontends.onnx.operators.quantised import float_matmul
from fusewright.frontends.onnx.operators.reductions import widened
from fusewright.frontends.onnx.registry import lowers
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor

_LARGEST_DETERMINANT = 64


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return float_matmul(a, b)


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ModelError("the second operand must be a matrix")
    y = float_matmul(
        ops.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a, b, transposed=bool(transB)
    )
    y = y if alpha == 1 else y * alpha
    return y if c is None or not beta else y + (c if beta == 1 else c * beta)


@lowers("Einsum")
def einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    operands = [first, *others]
    terms, result = _parse_equation(equation, [x.ndim for x in operands])
    x, labels = _take_diagonals(first, terms[0])
    for number, operand in enumerate(others, 1):
        needed = "".join([result, *terms[number + 1 :]])
        x, labels = _contract(x, labels, *_take_diagonals(operand, terms[number]), needed)
    x, labels = _sum_others(x, labels, result)
    return _arrange(x, labels, result)


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """One label per axis; those under an ellipsis are numbered from the right."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not set(left + result) <= set(string.ascii_letters + ".,"):
        raise ModelError(f"the equation {equation!r} is malformed")
    spare = "".join(map(chr, range(0x100, 0x120)))
    terms = [
        term.replace("...", spare[len(spare) - (rank - len(term) + 3) :])
        for term, rank in zip(left.split(","), ranks, strict=True)
    ]
    joined = "".join(terms)
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", "".join(label for label in spare if label in joined))
    if list(map(len, terms)) != ranks or len(set(result) & set(joined)) != len(result):
        raise ModelError(f"the equation {equation!r} does not fit the operands")
    return terms, result


def _take_diagonals(x: Tensor, labels: str) -> tuple[Tensor, str]:
    unique = "".join(dict.fromkeys(labels))
    shape = [x.shape[labels.index(label)] for label in unique]
    if any(n != shape[unique.index(label)] for n, label in zip(x.shape, labels, strict=True)):
        raise ModelError("axes that share a label differ in extent")
    return ops.reindex(x, shape, lambda at: [at[unique.index(c)] for c in labels]), unique


def _sum_others(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return ops.sum(x, summed) if summed else x, "".join(c for c in labels if c in needed)


def _arrange(x: Tensor, labels: str, order: str) -> Tensor:
    return ops.transpose(x, [labels.index(label) for label in order])


def _contract(a: Tensor, left: str, b: Tensor, right: str, needed: str) -> tuple[Tensor, str]:
    a, left = _sum_others(a, left, needed + right)
    b, right = _sum_others(b, right, needed + left)
    batch = "".join(c for c in left if c in right and c in needed)
    inner = "".join(c for c in left if c not in needed)
    rows = "".join(c for c in left if c not in right)
    columns = "".join(c for c in right if c not in left)
    a, b = _arrange(a, left, batch + rows + inner), _arrange(b, right, batch + inner + columns)
    n = len(batch)
    tall, wide = a.shape[n : n + len(rows)], b.shape[n + len(inner) :]
    deep = ops.broadcast_shapes(a.shape[n + len(rows) :], b.shape[n : n + len(inner)])

    def matrices(x: Tensor, high: tuple[Extent, ...], broad: tuple[Extent, ...]) -> Tensor:
        whole = ops.broadcast_to(x, (*x.shape[:n], *high, *broad))
        return whole.reshape(*x.shape[:n], product(high), product(broad))

    y = matrices(a, tall, deep) @ matrices(b, deep, wide)
    return y.reshape((*y.shape[:n], *tall, *wide)), batch + rows + columns


@lowers("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, a column at a time."""
    if x.shape[-1] != x.shape[-2] or x.shape[-1] > _LARGEST_DETERMINANT:
        raise ModelError(f"the matrices must be square, and at most {_LARGEST_DETERMINANT} wide")
    x, result = widened(x), ops.full((*x.shape[:-2], 1, 1), 1, x.dtype)
    while x.shape[-1]:
        best, row = ops.argmax(abs(x[..., :1]), -2, keepdims=True), positions(x.shape, -2)
        swapped = ops.where(row == 0, best, ops.where(row == best, 0, row))
        x = ops.take_along_axis(x, ops.broadcast_to(swapped, x.shape), -2, checked=False)
        pivot = x[..., :1, :1]
        result = result * ops.where(best == 0, pivot, -pivot)
        x = x[..., 1:, 1:] - x[..., 1:, :1] * x[..., :1, 1:] / ops.where(pivot == 0, 1, pivot)
    return result.reshape(result.shape[:-2])
