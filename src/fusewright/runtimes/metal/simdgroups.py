"""A test of which matrix elements each lane holds, since Apple does not document it."""

import numpy as np

from fusewright.core.dtypes import F32, HostArray

LANES = 32
THREADS = 2 * LANES
ENTRY = "simdgroup_layout"
SOURCE = """#include <metal_stdlib>
using namespace metal;

kernel void simdgroup_layout(
    device float4* cells [[buffer(0)]],
    uint3 position [[thread_position_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]])
{
    float4 mine = cells[position.x];
    simdgroup_float8x8 left, right, product;
    left.thread_elements()[0] = mine.x; left.thread_elements()[1] = mine.y;
    right.thread_elements()[0] = mine.z; right.thread_elements()[1] = mine.w;
    simdgroup_multiply_accumulate(product, left, right, left);
    cells[position.x] = float4(
        product.thread_elements()[0], product.thread_elements()[1],
        float(lane), simd_shuffle_xor(mine.x, ushort(LANES - 1)));
}
"""


def fragments(matrices: HostArray) -> HostArray:
    """The two elements that each thread should hold of its SIMD group's 8 x 8 matrix."""
    lane = np.arange(LANES)[:, None]
    rows = (lane >> 1 & 3) + 4 * (lane >> 4)
    columns = 2 * (lane & 1) + 4 * (lane >> 3 & 1) + np.arange(2)
    return matrices[:, rows, columns].reshape(-1, 2)


def cases() -> tuple[HostArray, HostArray]:
    """What each thread is given, and what it should leave."""
    left, right = np.random.default_rng(0).integers(-99, 99, (2, THREADS // LANES, 8, 8))
    thread = np.arange(THREADS)
    given = np.column_stack([fragments(left), fragments(right)])
    expected = [fragments(left @ right + left), thread % LANES, given[thread ^ (LANES - 1), 0]]
    return given.astype(F32), np.column_stack(expected).astype(F32)
