"""Seeded random inputs, for trying a model that has been given none."""

import numpy as np

from fusewright.core.dtypes import DType, HostArray


def random_array(shape: tuple[int, ...], dtype: DType, seed: int = 0) -> HostArray:
    """Floats lie in [0, 1) and quantised integers span their type.

    Wider integers are usually indices or masks, so they are 0 or 1, and 1 at the start.
    """
    generator = np.random.default_rng(seed)
    if dtype.kind in "fc":
        return np.asarray(generator.random(shape, np.float32), dtype)
    if dtype.kind != "b" and dtype.itemsize <= 2:
        limits = np.iinfo(dtype)
        return np.asarray(generator.integers(limits.min, limits.max, shape, endpoint=True), dtype)
    array = np.asarray(generator.integers(0, 2, shape), dtype)
    array.flat[:1] = 1
    return array
