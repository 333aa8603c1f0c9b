"""How far one result is from another, and how far it may be."""

import numpy as np

from fusewright.core.dtypes import HostArray

MODEL_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2}


def relative_error(actual: HostArray, expected: HostArray) -> float:
    """Relative L2 error. Infinite if the shapes, or any NaN or infinity, differ."""
    if actual.shape != expected.shape:
        return np.inf
    wide = np.result_type(actual, expected, np.float64)
    a, b = actual.astype(wide).ravel(), expected.astype(wide).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    gap, scale = np.linalg.norm(a[finite] - b[finite]), np.linalg.norm(b[finite])
    return float(gap / scale if scale else gap)
