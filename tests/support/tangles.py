"""Random graphs whose operations share operands, so that fusion has hard choices to make."""

from dataclasses import replace

import numpy as np

from fusewright.core.dtypes import F32
from fusewright.graph import ops
from fusewright.graph.evaluate import evaluate
from fusewright.graph.tensor import Graph, placeholder


def tangle(seed, steps=14):
    """A graph over images, and inputs for it."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def weights(*shape):
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(F32)

    def alike(x, axes=slice(None)):
        return pick(*([t for t in made if t.shape[axes] == x.shape[axes]] or [x]))

    def convolved(x):
        size = pick(1, 1, 3)
        w = weights(pick(x.shape[3], 8, 12, 24), size, size, x.shape[3])
        return ops.conv(x, w, pick(1, 1, 1, 2), "same") + weights(len(w))

    def depthwise(x):
        w = weights(x.shape[3], *[pick(3, 3, 5)] * 2, 1)
        return ops.conv(x, w, pick(1, 1, 2), "same", groups=x.shape[3])

    def shuffled(x):
        n, h, w, c = x.shape
        return x if c % 2 else x.reshape(n, h, w, 2, -1).transpose(0, 1, 2, 4, 3).reshape(x.shape)

    def padded_sum(x):
        other = alike(x, slice(3))
        return x + ops.pad(other, [(0, 0)] * 3 + [(0, x.shape[3] - other.shape[3])])

    moves = [
        *[convolved] * 4,
        *[depthwise] * 2,
        *[lambda x: x + alike(x)] * 3,
        shuffled,
        padded_sum,
        ops.relu,
        ops.layer_norm,
        lambda x: x * ops.sigmoid(x),
        lambda x: x * ops.sigmoid(convolved(ops.mean(x, (1, 2), keepdims=True))[..., :1]),
        lambda x: ops.max_pool(x, pick(2, 3), pick(1, 2), "same"),
        lambda x: x - x.transpose(0, 2, 1, 3),
        lambda x: x[..., pick(0, x.shape[3] // 2) :: pick(1, 2)],
        lambda x: ops.resize(x, alike(x, slice(1)).shape[1:3]),
        lambda x: ops.concatenate([x, *(alike(x, slice(3)) for _ in range(pick(1, 1, 5)))], 3),
    ]
    side = pick(5, 8, 13, 20)
    inputs = [placeholder(f"x{i}", (1 + seed % 2, side, side, pick(3, 8)), F32) for i in range(2)]
    made = list(inputs)
    for _ in range(steps):
        x = made[-1] if rng.random() < 0.75 else pick(*made)
        made.append(pick(*moves)(x if x.shape[3] <= 64 else x[..., :32]))
    outputs = [made[-1], *(pick(*made) for _ in range(pick(0, 1, 3)))]
    arrays = [rng.standard_normal(x.shape).astype(F32) for x in inputs]
    return Graph(inputs, {f"y{i}": y for i, y in enumerate(outputs)}), arrays


def any_schedule(seed):
    """A chooser that takes any schedule, and prices chains so that most are taken."""
    rng = np.random.default_rng(seed)

    def choose(choice):
        schedule = choice.schedules[rng.integers(len(choice.schedules))]
        return replace(schedule, microseconds=1 + rng.random())

    return choose


def check_tangle(run, seed):
    graph, arrays = tangle(seed)
    precision = "fp16" if seed % 3 == 0 else "fp32"
    expected = evaluate(graph.results, dict(zip(graph.inputs, arrays, strict=True)))
    results = run(graph, arrays, precision, choose=any_schedule(seed))
    for result, wanted in zip(results, expected, strict=True):
        error = np.linalg.norm(result - wanted) / max(np.linalg.norm(wanted), 1e-3)
        assert error <= (2e-2 if precision == "fp16" else 1e-4), f"seed {seed}: {error}"
