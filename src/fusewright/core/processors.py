"""Targets for the families of CPU, named by their vector instructions."""

from fusewright.core.errors import DeviceError
from fusewright.core.target import Rates, Target

# Bytes in a vector register, how many there are, and the compiler options that select the family.
ARCHITECTURES = {
    "avx512_vnni": (64, 32, "-march=x86-64-v4 -mavx512vnni"),
    "avx512": (64, 32, "-march=x86-64-v4"),
    "avx2_vnni": (32, 16, "-march=x86-64-v3 -mavxvnni"),
    "avx2": (32, 16, "-march=x86-64-v3"),
    "neon_dot": (16, 32, "-march=armv8.2-a+dotprod"),
    "neon": (16, 32, "-march=armv8-a"),
    "generic": (16, 16, ""),
}


def processor_target(architecture: str, cores: int) -> Target:
    if architecture not in ARCHITECTURES:
        raise DeviceError(
            f"unknown processor '{architecture}': choose from {', '.join(ARCHITECTURES)}"
        )
    vector_bytes, registers, _ = ARCHITECTURES[architecture]
    # Two multiply-add units at 3 GHz.
    flops_per_us = cores * vector_bytes * 3e3
    return Target(
        "c", architecture, max_threads=1, max_shared_bytes=1 << 20, max_buffers=1 << 10,
        max_binding_bytes=1 << 40, offset_alignment=64, max_grid=(1 << 31) - 1,
        vector_bytes=vector_bytes, vector_registers=registers, free_vector_access=True,
        narrow_access=True, int64=True, float64=True,
        rates=Rates(cores, cores * 2e4, flops_per_us, flops_per_us, 1.0 if cores > 1 else 0.1),
    )  # fmt: skip
