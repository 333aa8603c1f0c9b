"""The runtime's own two kernels.

Copying pinned memory with a kernel keeps a run on one engine, where a handover to the copy engine
and back costs more than moving a small image does.
"""

from fusewright.core.program import Kernel
from fusewright.core.target import Target

COPY_THREADS = 256

_SOURCES = {
    "copy": """
extern "C" __global__ void copy(const uint4* source, uint4* destination, unsigned count) {
    WAIT
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) destination[i] = source[i];
}""",
    "stamp": """
extern "C" __global__ void stamp(unsigned long long* nanoseconds) {
    WAIT
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    *nanoseconds = now;
}""",
}
_WAIT = 'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");'


def kernel(name: str, target: Target) -> Kernel:
    source = _SOURCES[name].replace("WAIT", _WAIT if target.dependent_launch else "")
    threads = COPY_THREADS if name == "copy" else 1
    return Kernel(name, source, (threads, 1, 1), (), waits=target.dependent_launch)
