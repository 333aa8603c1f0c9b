"""CUDA C++ to machine code. It needs no card and no driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from cuda.bindings import nvrtc

from fusewright.core.errors import DeviceError
from fusewright.runtimes import sharing

# Without contraction, a kernel rounds the same way whether or not its sizes are constants.
_OPTIONS = ("--fmad=false", "--disable-warnings")


def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(f"cuda needs `pip install 'fusewright[cuda]'` ({error})") from error
    return major, minor


def _compiler(architecture: str) -> tuple[str, Callable[[str], bytes]]:
    options = (f"--gpu-architecture={architecture}", *_OPTIONS)
    return f"nvrtc {version()} {options}", partial(_compile, options)


def anticipate(source: str, architecture: str) -> None:
    sharing.anticipate(source, *_compiler(architecture))


def cubins(sources: Sequence[str], architecture: str) -> list[bytes]:
    return sharing.compile_all(sources, *_compiler(architecture))


def _compile(options: Sequence[str], source: str) -> bytes:
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    if status:
        raise DeviceError(f"NVRTC could not start: {status.name}")
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        if status:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            reason = log[:-1].decode(errors="replace")[:2000]
            raise DeviceError(f"NVRTC could not compile a kernel ({status.name}):\n{reason}")
        binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)
