"""Metal's RGBA pixel formats."""

from fusewright.core.dtypes import BOOL, F16, F32, I8, I16, I32, U8, U16, U32, DType
from fusewright.core.errors import UnsupportedError

_PLAIN = {
    F32: "32Float", F16: "16Float", I32: "32Sint", U32: "32Uint", I16: "16Sint", U16: "16Uint",
    I8: "8Sint", U8: "8Uint", BOOL: "8Uint",
}  # fmt: skip
_NORMALIZED = {I16: "16Snorm", U16: "16Unorm", I8: "8Snorm", U8: "8Unorm"}


def pixel_format(dtype: DType, normalized: bool = False) -> str:
    """The name of the `MTLPixelFormat` constant."""
    if (suffix := (_NORMALIZED if normalized else _PLAIN).get(dtype)) is None:
        raise UnsupportedError(f"Metal has no {'normalised ' * normalized}texture of {dtype}")
    return f"MTLPixelFormatRGBA{suffix}"


def pixel_bytes(dtype: DType) -> int:
    pixel_format(dtype)
    return 4 * dtype.itemsize
