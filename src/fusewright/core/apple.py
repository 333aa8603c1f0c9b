"""The capabilities of Metal devices, which the dialect and the runtime both need."""

from fusewright.core.target import Rates, Target

# The `Target.architecture` of kernels that take all their arguments in one argument buffer.
ARGUMENT_BUFFER = "argument_buffer"


def apple_target(simdgroups: bool = True, argument_buffer: bool = False) -> Target:
    """`simdgroups`: the GPU has 32-lane SIMD groups and matrices, as all Apple silicon Macs do."""
    return Target(
        "metal",
        ARGUMENT_BUFFER if argument_buffer else "",
        max_threads=1024,
        max_shared_bytes=32 << 10,
        max_buffers=30,  # The scalars take the last of the 31 indices.
        max_binding_bytes=1 << 30,
        max_grid=1 << 20,  # So that a thread's position in the grid fits in 32 bits.
        subgroup_size=32 if simdgroups else 0,
        narrow_access=True,
        int64=True,
        atoms=("simdgroup_f32",) if simdgroups else (),
        texture_limits=(
            ("2d", (16384, 16384, 1)),
            ("2d_array", (16384, 16384, 2048)),
            ("3d", (2048, 2048, 2048)),
            ("buffer", (1 << 26, 1, 1)),
        ),
        rates=Rates(10, 1e5, 2.5e6, 2.5e6, 4.0),
    )
