"""Counting n-grams of integer tokens."""

from typing import Literal

import numpy as np

from fusewright.core.dtypes import F32, I64
from fusewright.frontends.onnx.registry import Floats, Ints, lowers
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor


@lowers("TfIdfVectorizer")
def tf_idf(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Tensor:
    rows, tokens, counts = x.shape[:-1], int(x.shape[-1]), []
    pools = np.split(np.array(pool_int64s, I64), ngram_counts[1:])
    for length, pool in enumerate(pools, 1):
        grams = pool.reshape(-1, length)
        found = ops.full((*rows, len(grams)), 0, F32)
        widest = 1 if length == 1 else min(max_skip_count + 1, (tokens - 1) // (length - 1))
        for gap in range(1, widest + 1) if min_gram_length <= length <= max_gram_length else ():
            shape = (*rows, tokens - gap * (length - 1), 1, length)
            runs = ops.reindex(x, shape, lambda at, g=gap: [*at[:-3], at[-3] + at[-1] * g])
            found = found + ops.sum(ops.all(runs == grams, -1), -2)
        counts.append(found)
    zeros = ops.full((max(ngram_indexes) + 1, *rows), 0, F32)
    places = ops.constant(ngram_indexes, I64)[:, None]
    total = ops.scatter_nd(
        zeros, places, ops.concatenate(counts, -1).transpose(), "add"
    ).transpose()
    total = ops.minimum(total, 1) if mode == "IDF" else total
    return total * np.array(weights, F32) if weights and mode != "TF" else total
