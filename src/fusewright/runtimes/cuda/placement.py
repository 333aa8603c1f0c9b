"""Keeping a kernel's workgroups spread over the card.

The card gives each workgroup to the multiprocessor with the most room. A kernel that starts early
would so pile up on the few that its predecessor leaves idle. Taking more shared memory than it
needs holds it to its fair number on each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from fusewright.runtimes.cuda.driver import Context
from fusewright.runtimes.cuda.graphs import Launch, ancestors

_LARGEST_CROWD = 8
_GRANULE = 128
_NEIGHBOURS = 32


def spread(context: Context, launches: Sequence[Launch]) -> list[Launch]:
    units = context.attribute("MULTIPROCESSOR_COUNT")
    total = context.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
    overhead = context.attribute("RESERVED_SHARED_MEMORY_PER_BLOCK")
    earlier, sizes = ancestors(launches), [prod(launch.grid) for launch in launches]

    def held(index: int, launch: Launch) -> Launch:
        # Kernels that may run at the same time need room too.
        near = range(max(index - _NEIGHBOURS, 0), min(index + _NEIGHBOURS, len(launches)))
        unordered = [i for i in near if not earlier[max(i, index)] >> min(i, index) & 1]
        beside = max((sizes[i] for i in unordered if i != index), default=0)
        crowd = -(-(sizes[index] + beside) // units)
        if not launch.function.kernel.waits or not 0 < crowd <= _LARGEST_CROWD:
            return launch
        too_much_for_one_more = total // (crowd + 1) // _GRANULE * _GRANULE + 2 * _GRANULE
        return replace(launch, reserved_bytes=too_much_for_one_more - overhead)

    return [held(index, launch) for index, launch in enumerate(launches)]
