"""Fourier transforms and the parts of complex numbers."""

from __future__ import annotations

from fusewright.core.errors import ModelError
from fusewright.frontends.tflite.quantization import Stored
from fusewright.frontends.tflite.registry import Ints, complex_parts, lowers, make_complex
from fusewright.frontends.tflite.structure import Node
from fusewright.graph import ops
from fusewright.graph.fft import fft, rfft
from fusewright.graph.tensor import Tensor


@lowers("RFFT2D", takes_complex=True)
def rfft_2d(x: Tensor, lengths: Ints, *, node: Node) -> Tensor:
    if len(lengths) != 2 or not 0 < min(lengths) <= max(lengths) <= 1 << 24:
        raise ModelError(f"the lengths {lengths} must be two numbers from 1 to 2^24")
    if not node.output.is_complex:
        raise ModelError("the output must be complex")
    fitted = [(0, length - extent) for length, extent in zip(lengths, x.shape[-2:], strict=True)]
    parts = rfft(ops.pad(x, [(0, 0)] * (x.ndim - 2) + fitted))
    return make_complex(*(fft(*parts, axis=-2) if lengths[0] > 1 else parts))


@lowers("REAL", "IMAG", "COMPLEX_ABS", takes_complex=True)
def part(z: Stored, *, node: Node) -> Tensor:
    if not z.info.is_complex or node.output.is_complex:
        raise ModelError("a complex input and a real output are needed")
    real, imaginary = complex_parts(z.tensor)
    if node.kind != "COMPLEX_ABS":
        return real if node.kind == "REAL" else imaginary
    # Squaring the larger part could overflow or vanish.
    large = ops.maximum(abs(real), abs(imaginary))
    small = ops.minimum(abs(real), abs(imaginary))
    ratio = ops.where(small == large, 1.0, small / large)
    return large * ops.sqrt(1 + ratio * ratio)
