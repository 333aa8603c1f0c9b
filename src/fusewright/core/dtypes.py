"""Element types, which are NumPy's.

Types narrower than 32 bits exist only in memory: kernels compute in `register_dtype`.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
I64: DType = np.dtype(np.int64)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

INTEGER_RANGES: dict[DType, tuple[int, int]] = {
    dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for dtype in (I8, U8, I16, U16, I32, U32, I64, U64)
}
HALF_MAX = 65504.0

_WIDENED = {I8: I32, U8: I32, I16: I32, U16: I32, F16: F32}


def register_dtype(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` happens."""
    return _WIDENED.get(dtype, dtype)


def is_narrow(dtype: DType) -> bool:
    return dtype in _WIDENED
