"""Metal without a Mac: the real runtime drives a stand-in framework, and clang runs the source."""

import shutil
import sys


def install():
    """From now on `metal:0` binds directly and `metal:1` through an argument buffer.

    A Mac keeps its real framework, and a machine without clang has no Metal.
    """
    if sys.platform == "darwin" or "Metal" in sys.modules or not shutil.which("clang"):
        return
    from support.metal import framework

    from fusewright.runtimes import metal

    sys.modules.update(Metal=framework, Foundation=framework.FOUNDATION, objc=framework.OBJC)
    real = metal.open_device
    metal.open_device = lambda index=None, argument_buffer=False: real(
        index, argument_buffer or index == 1
    )
