"""Running programs as other processors would: by other compiler options, or under qemu."""

import os
import platform
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

from fusewright.core.processors import ARCHITECTURES, processor_target
from fusewright.core.program import Binding, Buffer, Dispatch, Program, padded_bytes
from fusewright.dialects import print_kernel
from fusewright.runtimes.cpu import CpuDevice
from fusewright.runtimes.cpu.standalone import c_sources
from fusewright.runtimes.cpu.toolchain import Toolchain

NEEDS = {
    "avx512_vnni": "__AVX512VNNI__", "avx512": "__AVX512VL__", "avx2_vnni": "__AVXVNNI__",
    "avx2": "__AVX2__", "generic": "__x86_64__",
}  # fmt: skip


@cache
def _device(command):
    return CpuDevice(Toolchain(command))


class Processor:
    """`name` is a compiler and an architecture, such as "clang avx2"."""

    def __init__(self, name, folder, missing):
        compiler, self.architecture = name.split()
        self.folder, self.options = folder, ARCHITECTURES[self.architecture][2]
        self.target = processor_target(self.architecture, 2)
        self.is_emulated = self.architecture.startswith("neon")
        if platform.machine() != "x86_64":
            pytest.skip("other processors are imitated only on x86-64")
        for tool in ["aarch64-linux-gnu-gcc", "qemu-aarch64", "make"] * self.is_emulated + [
            compiler
        ]:
            if not shutil.which(tool):
                missing(f"{tool} is not installed")
        if self.is_emulated:
            cross = {"gcc": "aarch64-linux-gnu-gcc", "clang": "clang --target=aarch64-linux-gnu"}
            self.compiler = cross[compiler]
        elif NEEDS[self.architecture] in _device(compiler).toolchain.macros:
            self.device = _device(f"{compiler} {self.options or '-march=x86-64'}")
            assert self.device.target.architecture == self.architecture
        else:
            pytest.skip(f"this processor lacks {self.architecture}")

    def run(self, program, inputs):
        if not self.is_emulated:
            return self.device.load(program, {}).run(inputs)
        settings = [f"CC={self.compiler}", f"ARCH={self.options}", "LDFLAGS=-static"]
        build_standalone(program, self.folder, settings)
        return run_standalone(program, self.folder, inputs, ["qemu-aarch64"])


def build_standalone(program, folder, settings=()):
    for name, content in c_sources(program).items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    subprocess.run(["make", "-sB", f"-j{os.cpu_count()}", *settings], cwd=folder, check=True)


def run_standalone(program, folder, inputs, emulator=()):
    outputs = [program.buffers[index] for index in program.indices("output")]
    paths = [folder / f"array{n}" for n in range(len(inputs) + len(outputs))]
    for path, array in zip(paths, inputs, strict=False):
        array.tofile(path)
    command = [*emulator, "./run", "model.weights", *paths]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return [
        np.fromfile(path, buffer.dtype).reshape(buffer.shape)
        for path, buffer in zip(paths[len(inputs) :], outputs, strict=True)
    ]


def one_kernel(k, arrays, scalars=(), roles=None, errors=()):
    """The program that launches a writer's kernel once. Each array is a buffer."""
    function = k.finish()
    printed = print_kernel(function, k.target)
    buffers = tuple(
        Buffer(
            array.memory.name, (roles or {}).get(array.memory.name, array.memory.space),
            padded_bytes(array.memory.nbytes), (array.size,), array.dtype,
        )
        for array in arrays
    )  # fmt: skip
    memories = [array.memory for array in arrays]
    bindings = tuple(Binding(memories.index(m), 0, m.nbytes) for m in printed.memories)
    return Program(buffers, (Dispatch(printed.kernel, function.grid, bindings, scalars),), errors)
