from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from fusewright.compiler.memory import Access, Lifetime, dependencies, plan_memory
from fusewright.core.program import Binding
from fusewright.core.target import Target

TARGET = Target("glsl")


def overlap(a, b):
    return (
        a.buffer == b.buffer and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
    )


@pytest.mark.parametrize("limit", [1 << 30, 1 << 16])
@pytest.mark.parametrize("seed", range(4))
def test_live_tensors_never_share_bytes(seed, limit):
    rng = np.random.default_rng(seed)
    lives = {
        n: Lifetime(16 * int(rng.integers(1, 4000)), n, n + int(rng.integers(1, 6)))
        for n in range(100)
    }
    layout = plan_memory(lives, replace(TARGET, max_binding_bytes=limit))
    for a, b in combinations(lives, 2):
        assert lives[a].last < lives[b].first or not overlap(layout.places[a], layout.places[b])
    assert all(place.offset % TARGET.offset_alignment == 0 for place in layout.places.values())
    assert max(layout.sizes) <= limit


def test_a_chain_needs_one_buffer_of_its_two_largest_neighbours():
    sizes = [4096, 16384, 8192, 1024, 2048]
    lives = {n: Lifetime(size, n, n + 1) for n, size in enumerate(sizes)}
    assert plan_memory(lives, TARGET).sizes == [16384 + 8192]


def test_a_write_follows_the_readers_of_the_bytes_that_it_reuses():
    a, b, c = (Binding(0, offset, 256) for offset in (0, 256, 512))
    accesses = [[(a, True)], [(a, False), (b, True)], [(a, False), (c, True)], [(a, True)]]
    assert dependencies([[Access(*pair) for pair in pairs] for pairs in accesses]) == [
        (),
        (0,),
        (0,),
        (1, 2),
    ]
