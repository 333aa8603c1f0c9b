"""Seeded random cases for every primitive: a graph, its inputs, and NumPy's answer.

A family is a function of a `Draw` that returns (tensor, expected array) pairs.
"""

from dataclasses import dataclass, replace

import numpy as np
from support import references
from support.references import exact

from fusewright.compiler import compile_graph
from fusewright.core.dtypes import BOOL, F16, F32, I8, I16, I32, I64, U8, U32
from fusewright.core.errors import ModelError
from fusewright.core.extent import evaluate, recording_guards, symbol
from fusewright.graph import ops
from fusewright.graph.rewrites import optimize
from fusewright.graph.tensor import Graph, placeholder, topological_order

FAMILIES = {}
DTYPES = (F32, F32, F32, F16, I32, I32, I8, U8, I16, U32, I64)
SMALL = (1, 1, 2, 3, 4, 5, 8)
RAGGED = (1, 2, 3, 4, 7, 8, 12, 16, 24, 31, 32, 33, 40, 64, 72)
LONG = (2, 5, 21, 64, 100, 129, 384, 768, 1001, 2500)


def family(function):
    FAMILIES[function.__name__] = function
    return function


class Draw:
    """A third of the cases have run-time extents, and run at sizes other than their hints."""

    def __init__(self, seed, misleading):
        self.rng = np.random.default_rng(seed)
        self.misleading = misleading
        self.is_symbolic = self.chance(0.33)
        self.precision = self.pick("fp32", "fp16")
        self.extents, self.inputs, self.notes = {}, {}, []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def extent(self, *options):
        actual, other = self.pick(*options), self.pick(*options)
        if not (self.is_symbolic and self.chance(0.7)):
            return actual
        name = f"s{len(self.extents)}"
        self.extents[name] = actual
        return symbol(name, other if self.misleading else actual)

    def sizes(self, shape):
        return tuple(evaluate(extent, self.extents) for extent in shape)

    def array(self, shape, dtype=F32, spread=1.0):
        shape = self.sizes(shape)
        if dtype.kind == "f":
            return (self.rng.standard_normal(shape) * spread).astype(dtype)
        if dtype == BOOL:
            return self.rng.random(shape) < 0.5
        most = min(np.iinfo(dtype).max, 1 << 40 if dtype == I64 else 1 << 15)
        return self.rng.integers(-most if dtype.kind == "i" else 0, most + 1, shape).astype(dtype)

    def given(self, shape, array):
        tensor = placeholder(f"x{len(self.inputs)}", shape, array.dtype)
        self.inputs[tensor] = array
        return tensor, array

    def input(self, shape, dtype=F32, spread=1.0):
        return self.given(shape, self.array(shape, dtype, spread))

    def operand(self, shape, dtype=F32):
        """An input, perhaps behind a prologue."""
        match self.pick(None, None, None, "transposed", "sliced", "mapped"):
            case "transposed":
                x, a = self.input(shape[::-1], dtype)
                return x.transpose(), a.transpose()
            case "sliced":
                skip = self.pick(1, 4, 8)
                x, a = self.input((*shape[:-1], shape[-1] + skip), dtype)
                return x[..., skip:], a[..., skip:]
            case "mapped" if dtype == F32:
                x, a = self.input(shape)
                return abs(x) - 0.75, abs(a) - np.float32(0.75)
        return self.input(shape, dtype)

    def finish(self, y, want):
        """A result, perhaps behind an epilogue."""
        if y.dtype != F32 or not y.ndim:
            return [(y, want)]
        match self.pick(None, None, "residual", "gate", "transposed", "joined", "both"):
            case "residual":
                other, values = self.input(y.shape)
                return [(ops.relu(y + other), np.maximum(want + values, 0))]
            case "gate":
                other, values = self.input(y.shape[-1:])
                return [(y * other + 0.5, want * values + 0.5)]
            case "transposed":
                return [(y.transpose(), want.transpose())]
            case "joined":
                other, values = self.input(y.shape)
                axis = self.pick(0, -1)
                return [(ops.concatenate([other, y], axis), np.concatenate([values, want], axis))]
            case "both":
                return [(y, want), (y * 3 + 1, want * 3 + 1)]
        return [(y, want)]


@dataclass
class Case:
    graph: Graph
    inputs: list
    expected: list
    precision: str
    extents: dict

    def check(self, outputs):
        for got, want, tensor in zip(outputs, self.expected, self.graph.results, strict=True):
            assert (got.shape, got.dtype) == (np.shape(want), tensor.dtype)
            if got.dtype.kind != "f":
                np.testing.assert_array_equal(got, np.asarray(want).astype(got.dtype))
                continue
            tolerance = 1e-2 if self.precision == "fp16" else 2e-3 if got.dtype == F16 else 5e-5
            scale = max(np.abs(want[np.isfinite(want)]).max(initial=0), 0.1)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def make_case(name, seed, misleading=True):
    draw = Draw([seed, len(name)], misleading)
    pairs = FAMILIES[name](draw)
    outputs = {f"y{i}": tensor for i, (tensor, _) in enumerate(pairs)}
    graph = optimize(Graph(list(draw.inputs), outputs))
    expected = [np.asarray(want) for _, want in pairs]
    return Case(graph, list(draw.inputs.values()), expected, draw.precision, draw.extents)


class Chooser:
    """Takes candidate `index` of each group. It forces fused chains, but for index 1."""

    def __init__(self, index):
        self.index, self.most = index, 1

    def __call__(self, choice):
        self.most = max(self.most, len(choice.schedules) + (choice.stages > 1))
        if choice.stages == 1:
            return choice.schedules[self.index % len(choice.schedules)]
        chosen = choice.schedules[max(self.index - 1, 0) % len(choice.schedules)]
        return replace(chosen, microseconds=1e9 if self.index == 1 else 0.0)


def verify(name, seed, target, run, index):
    """Check `run` with one candidate schedule. Returns how many candidates there are."""
    with recording_guards() as guards:
        try:
            case = make_case(name, seed)
            if case.extents:
                compile_graph(case.graph, target, case.precision, choose=Chooser(index))
        except ModelError:  # The hints do not fit the case, though the real sizes do.
            guards = None
    if guards is None or not all(guard.holds(case.extents) for guard in guards.values()):
        case = make_case(name, seed, misleading=False)
    chooser = Chooser(index)
    try:
        case.check(run(case.graph, case.inputs, case.precision, case.extents, choose=chooser))
    except Exception as error:
        tensors = [t for t in topological_order(case.graph.results) if t.data is None]
        error.add_note(f"candidate {index}, {case.precision}, {case.extents}: {tensors}")
        raise
    return chooser.most


@family
def reduce(draw):
    kind = draw.pick("sum", "sum", "max", "min", "prod", "argmax", "argmin")
    dtype = draw.pick(*DTYPES)
    shape = [draw.extent(*SMALL) for _ in range(draw.pick(0, 1, 2, 3))]
    long = draw.extent(*LONG, 40_000) if len(shape) < 2 else draw.extent(*RAGGED)
    shape.insert(draw.pick(*range(len(shape) + 1)), long)
    axes = tuple(a for a in range(len(shape)) if draw.chance(0.5)) or (shape.index(long),)
    if kind == "prod" and dtype.kind == "f":
        x, a = draw.given(shape, 1 + draw.array(shape, dtype, 0.004))
    else:
        x, a = draw.operand(shape, dtype)
    if "arg" in kind:
        return [(getattr(ops, kind)(x, axes[0]), getattr(np, kind)(a, axes[0]))]
    keep = draw.chance(0.5)
    return draw.finish(
        getattr(ops, kind)(x, axes, keep), getattr(np, kind)(exact(a), axes, keepdims=keep)
    )


@family
def rows(draw):
    shape = [*(draw.extent(*SMALL, 11) for _ in range(draw.pick(0, 1, 2))), draw.extent(1, *LONG)]
    x, a = draw.operand(shape, draw.pick(F32, F32, F16))
    a, kind = exact(a), draw.pick("softmax", "log_softmax", "layer_norm", "rms_norm")
    if "softmax" in kind:
        want = references.softmax(a)
        return draw.finish(getattr(ops, kind)(x), np.log(want) if "log" in kind else want)
    a = a - a.mean(-1, keepdims=True) if kind == "layer_norm" else a
    return draw.finish(
        getattr(ops, kind)(x, 1e-3), a / np.sqrt((a * a).mean(-1, keepdims=True) + 1e-3)
    )


@family
def scan(draw):
    shape = [draw.extent(*SMALL) for _ in range(draw.pick(0, 1, 2))]
    axis, dtype = draw.pick(*range(len(shape) + 1)), draw.pick(*DTYPES)
    shape.insert(axis, draw.extent(1, *LONG))
    if draw.chance(0.7):
        x, a = draw.operand(shape, dtype)
        return draw.finish(ops.cumsum(x, axis), np.cumsum(exact(a), axis))
    values = draw.array(shape, dtype, 0.01)
    x, a = draw.given(shape, 1 + values if dtype.kind == "f" else values | 1)
    return [(ops.cumprod(x, axis), np.cumprod(exact(a), axis))]


@family
def sort(draw):
    length = draw.extent(1, 2, 5, 21, 64, 100, 129, 300, 1100)
    shape = [*(draw.extent(1, 2, 3) for _ in range(draw.pick(0, 1))), length]
    values = draw.array(shape, draw.pick(*DTYPES))
    x, a = draw.given(shape, np.round(values * 4) if values.dtype.kind == "f" else values)
    count = draw.pick(1, 3, 70, None)
    count = length if count is None or count > a.shape[-1] else count
    largest = draw.chance(0.5)
    order = np.argsort(-exact(a) if largest else a, -1, "stable")[..., : draw.sizes([count])[0]]
    best, indices = ops.top_k(x, count, largest=largest)
    return [(indices, order), (best, np.take_along_axis(a, order, -1))]


@family
def scatter(draw):
    rows, count, width = draw.extent(1, 3, 50), draw.extent(1, 2, 9, 150), draw.extent(1, 3, 8, 20)
    mode, dtype = draw.pick("set", "set", "add", "mul", "max", "min"), draw.pick(*DTYPES)
    dtype = F32 if dtype == F16 and mode in ("add", "mul") else dtype
    x, a = draw.operand((rows, width), dtype)
    i, places = draw.given((count, 1), draw.rng.integers(-len(a), len(a), draw.sizes((count, 1))))
    u, updates = draw.input((count, width), dtype)
    apply = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(mode)
    want = exact(a)
    for [row], update in zip(places, exact(updates), strict=True):
        want[row] = update if apply is None else apply(want[row], update)
    return draw.finish(ops.scatter_nd(x, i, u, mode), want)


@family
def attention(draw):
    batch = [draw.extent(1, 2), draw.pick(1, 3)][: draw.pick(0, 1, 2, 2)]
    queries, keys = draw.extent(1, 7, 16, 33, 64), draw.extent(1, 5, 16, 32, 77, 128, 197)
    depth = draw.pick(1, 4, 15, 16, 32, 32, 40, 64, 128)
    columns = draw.pick(depth, depth, 3, 8, 24)
    shapes = (queries, depth), (keys, depth), (keys, columns)
    (q, a), (k, b), (v, c) = (draw.operand((*batch, *shape)) for shape in shapes)
    scores, bias = exact(a) @ np.swapaxes(b, -1, -2) / np.sqrt(depth), None
    low = draw.pick(None, 2.0, -np.inf, -3.4e38)
    safe = low == -np.inf and draw.chance(0.5)
    if low is not None:
        shape = [draw.pick(n, 1) for n in (*batch, queries)] + [keys]
        hidden = draw.rng.random(draw.sizes(shape)) < draw.pick(0.3, 0.9, 1)
        if low == -np.inf and not safe:
            hidden[..., -1] = False
        bias, values = draw.given(shape, np.where(hidden, low, 0).astype(F32))
        scores = scores + values
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(references.softmax(scores))
    return draw.finish(ops.attention(q, k, v, bias, safe=safe), weights @ c)


def _product_dtypes(draw):
    return draw.pick(
        *[(F32, F32)] * 5,
        (F32, F16),
        (F16, F16),
        (F32, I8),
        (I8, I8),
        (I8, I8),
        (U8, I8),
        (I16, I8),
        (I32, I32),
    )


def _weights(draw, shape, dtype, depth):
    if all(isinstance(extent, int) for extent in shape) and draw.chance(0.75):
        values = draw.array(shape, dtype, depth**-0.5)
        return values, values
    return draw.operand(shape, dtype)


@family
def matmul(draw):
    left, right = _product_dtypes(draw)
    batch = [draw.extent(1, 2, 3) for _ in range(draw.pick(0, 0, 1, 2))]
    m, n, k = draw.extent(*RAGGED, 130), draw.pick(*RAGGED, 136), draw.pick(*RAGGED, 200, 520)
    if draw.chance(0.25):
        n, k = draw.extent(*RAGGED), draw.extent(*RAGGED)
    x, a = draw.operand((*batch, m, k), left)
    w, b = _weights(draw, (*draw.pick([], [], batch, batch[1:]), k, n), right, draw.sizes([k])[0])
    return draw.finish(ops.matmul(x, w), exact(a) @ exact(b))


def _window(draw):
    """The input's spatial extents, and the window's size, stride, padding and dilation."""
    rank = draw.pick(1, 2, 2, 2, 2, 3)
    size = [draw.pick(1, 2, 3, 3, 5 if rank < 3 else 1) for _ in range(rank)]
    size = draw.pick(size, [size[0]] * rank, [1] * rank)
    stride, dilation = ([draw.pick(1, 1, 1, 2, most) for _ in size] for most in (3, 1))
    padding = [(draw.pick(0, n // 2, n - 1), draw.pick(0, n // 2)) for n in size]
    more = (0, 1, 3) if rank == 3 else (0, 1, 4, 6, 13)
    extents = [
        draw.extent(*((n - 1) * d + 1 + m for m in more))
        for n, d in zip(size, dilation, strict=True)
    ]
    return extents, size, stride, padding, dilation


@family
def conv(draw):
    extents, size, stride, padding, dilation = _window(draw)
    left, right = _product_dtypes(draw)
    groups, depth, outputs = draw.pick(
        (1, draw.pick(*RAGGED), draw.pick(*RAGGED)),
        (1, draw.pick(1, 3, 4), draw.pick(*RAGGED)),
        (draw.pick(*RAGGED), 1, draw.pick(1, 1, 1, 2)),
        (draw.pick(2, 3), draw.pick(2, 4, 8), draw.pick(1, 4, 8)),
    )
    x, a = draw.operand((draw.extent(1, 1, 2, 3), *extents, groups * depth), left)
    w, b = _weights(draw, (groups * outputs, *size, depth), right, depth * np.prod(size))
    options = stride, padding, dilation, groups, draw.pick(0, 7) if left.kind != "f" else 0
    return draw.finish(ops.conv(x, w, *options), references.conv(a, b, *options))


@family
def conv_transpose(draw):
    rank = draw.pick(1, 2, 2)
    taps, stride, dilation, before = (
        [draw.pick(*options) for _ in range(rank)]
        for options in ((1, 2, 3, 4), (1, 2, 2, 3), (1, 1, 2), (0, 0, 1))
    )
    extents = [draw.extent(2, 3, 6) for _ in taps]
    axes = zip(extents, stride, taps, dilation, before, strict=True)
    size = [(n - 1) * s + (t - 1) * d + 1 - b + draw.pick(0, s - 1) for n, s, t, d, b in axes]
    x, a = draw.operand((draw.extent(1, 2), *extents, draw.pick(1, 5, 7, 16)))
    w, b = _weights(draw, (draw.pick(1, 3, 8), *taps, a.shape[-1]), F32, a.shape[-1])
    want = references.conv_transpose(a, b, draw.sizes(size), stride, before, dilation)
    return draw.finish(ops.conv_transpose(x, w, size, stride, before, dilation), want)


@family
def pool(draw):
    extents, size, stride, padding, _ = _window(draw)
    shape = (draw.extent(1, 1, 2), *extents, draw.extent(*RAGGED))
    taps, ones = tuple(range(-len(size), 0)), [1] * len(size)
    if draw.chance(0.5):
        x, a = draw.operand(shape, draw.pick(F32, F32, F16, I8, U8, I32))
        want = references.windows(a.astype(np.float64), size, stride, padding, ones, -np.inf)
        return draw.finish(ops.max_pool(x, size, stride, padding), want.max(taps))
    x, a = draw.operand(shape, draw.pick(F32, F32, F16))
    want = references.windows(exact(a), size, stride, padding, ones, np.nan)
    return draw.finish(ops.average_pool(x, size, stride, padding), np.nanmean(want, taps))


@family
def chain(draw):
    """Runs of layers that may fuse through shared memory, with residuals and gates."""
    shape = (
        draw.extent(1, 1, 2),
        draw.extent(4, 7, 14),
        draw.extent(5, 7, 9),
        draw.pick(3, 8, 16, 24),
    )
    x, a = draw.operand(shape)
    earlier = [(x, a := exact(a))]
    for _ in range(draw.pick(2, 3, 3, 4)):
        channels = a.shape[-1]
        outputs = draw.pick(8, 12, 16, 48, shape[-1], shape[-1])
        kind = draw.pick(
            "point", "point", "depth", "depth", "full", "dense", "pool", "excite", "norm"
        )
        size, stride = draw.pick(3, 3, 5) if kind == "depth" else 3, [draw.pick(1, 1, 2)] * 2
        padding = [(size // 2, size // 2)] * 2
        if kind == "pool":
            x = ops.max_pool(x, size, stride, padding)
            a = references.windows(a, [size] * 2, stride, padding, [1, 1], -np.inf).max((-1, -2))
        elif kind == "norm":
            scale = draw.array([channels])
            x = ops.layer_norm(x, 0.1) * scale
            a = (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 0.1) * scale
        elif kind == "excite":
            w = draw.array((channels, channels), F32, channels**-0.5)
            x = x * ops.sigmoid(ops.mean(x, (1, 2), keepdims=True) @ w)
            a = a / (1 + np.exp(-a.mean((1, 2), keepdims=True) @ w))
        elif kind == "dense":
            w = draw.array((channels, outputs), F32, channels**-0.5)
            x, a = x @ w, a @ w
        else:
            filters, options = {
                "point": ((outputs, 1, 1, channels), ([1, 1], [(0, 0)] * 2, (1, 1), 1)),
                "depth": ((channels, size, size, 1), (stride, padding, (1, 1), channels)),
                "full": ((outputs, size, size, channels), (stride, padding, (1, 1), 1)),
            }[kind]
            w = draw.array(filters, F32, np.prod(filters[1:]) ** -0.5)
            x, a = ops.conv(x, w, *options), references.conv(a, w, *options)
        bias = draw.array(a.shape[-1:])
        x, a = x + bias, a + bias
        if draw.chance(0.6):
            x, a = ops.clip(x, 0.0, 6.0), np.clip(a, 0, 6)
        alike = [pair for pair in earlier if repr(pair[0].shape) == repr(x.shape)]
        if alike and draw.chance(0.6):
            other, values = draw.pick(*alike)
            x, a = x + other, a + values
        earlier.append((x, a))
    return draw.finish(x, a) + ([draw.pick(*earlier[1:])] if draw.chance(0.15) else [])


@family
def movement(draw):
    """Runs of light primitives, written the same way in NumPy."""
    shape = [*(draw.extent(*SMALL) for _ in range(draw.pick(0, 1, 2, 3))), draw.extent(*RAGGED[:9])]
    x, a = draw.input(shape, draw.pick(*DTYPES, BOOL))
    for _ in range(draw.pick(1, 2, 3, 5)):
        axis = draw.pick(*range(a.ndim))
        match draw.pick("transpose", "merge", "slice", "pad", "tile", "join", "take", "choose"):
            case "transpose":
                order = draw.rng.permutation(a.ndim).tolist()
                x, a = x.transpose(order), a.transpose(order)
            case "merge":
                x, a = (t.reshape(*t.shape[:axis], -1, 1) for t in (x, a))
            case "slice":
                part = slice(draw.pick(None, a.shape[axis] // 2), None, draw.pick(1, 2, -1, -3))
                x, a = (t[(*[slice(None)] * axis, part)] for t in (x, a))
            case "pad":
                widths = [(draw.pick(0, 0, 1, 4), draw.pick(0, 0, 2)) for _ in a.shape]
                mode = draw.pick("constant", "constant", "edge", "reflect", "symmetric", "wrap")
                x, a = ops.pad(x, widths, mode), np.pad(a, widths, mode)
            case "tile":
                repeats = [2 if i == axis else 1 for i in range(a.ndim)]
                x, a = ops.tile(x, repeats), np.tile(a, repeats)
            case "join":
                other = [*x.shape[:axis], draw.pick(1, 3, 4), *x.shape[axis + 1 :]]
                parts = [(x, a), *(draw.input(other, a.dtype) for _ in range(draw.pick(1, 2, 9)))]
                tensors, arrays = zip(*parts, strict=True)
                x, a = ops.concatenate(tensors, axis), np.concatenate(arrays, axis)
            case "take":
                places = draw.rng.integers(-a.shape[axis], a.shape[axis], 5)
                chosen, _ = draw.given([5], places.astype(draw.pick(I32, I64)))
                x, a = ops.take(x, chosen, axis), np.take(a, places, axis)
            case "choose":
                mask, flags = draw.input([draw.pick(n, 1) for n in x.shape[axis:]], BOOL)
                other, values = draw.input([draw.pick(n, 1) for n in x.shape], a.dtype)
                x, a = ops.where(mask, x, other), np.where(flags, a, values)
        if a.size > 5000:
            break
    return draw.finish(x, a)
