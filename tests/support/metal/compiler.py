"""Compiles Metal source, unchanged, into a host library, and reads its kernel's interface."""

import atexit
import ctypes
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = [
    "-x", "cl", "-cl-std=clc++2021", "-cl-no-stdinc", "-Xclang",
    "-cl-ext=-all,+cl_khr_fp16,+__cl_clang_non_portable_kernel_param_types",
    "-Wno-unknown-attributes", "-Werror", f"-I{HERE}", "-O1", "-ffp-contract=off", "-march=native",
    "-fPIC", "-shared", "-nostdlib",
]  # fmt: skip
BUILTINS = {
    "thread_position_in_threadgroup": "uint3(ids[0], ids[1], ids[2])",
    "threadgroup_position_in_grid": "uint3(ids[3], ids[4], ids[5])",
    "thread_index_in_simdgroup": "ids[6]",
}
ATTRIBUTES = {"buffer", "texture", "id", "max_total_threads_per_threadgroup", *BUILTINS}


class CompileError(Exception):
    pass


@dataclass(frozen=True)
class Argument:
    type: str
    name: str
    table: str  # "buffer", "texture", "id" or a built-in.
    index: int | None


@cache
def _folder():
    folder = tempfile.mkdtemp(prefix="metal-stand-in-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _clang(arguments, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(dir=_folder(), suffix=".so", delete=False) as library:
        done = subprocess.run(
            ["clang", *arguments, "-o", library.name], capture_output=True, text=True
        )
    if done.returncode:
        raise CompileError(done.stderr)
    return ctypes.CDLL(library.name, mode)


@cache
def threads():
    arguments = ["-O2", "-fPIC", "-shared", str(HERE / "threads.c"), "-Wl,--no-as-needed", "-lm"]
    library = _clang(arguments, ctypes.RTLD_GLOBAL)
    library.standin_dispatch.restype = ctypes.c_char_p
    return library


def _arguments(text):
    pattern = r"\s*([\w\s:<>,]+?[\s*&]+)(\w+) \[\[(\w+)(?:\((\d+)\))?\]\]\s*[,;]?"
    if re.sub(pattern, "", text).strip():
        raise CompileError(f"an argument has no attribute: {text}")
    found = [
        Argument(kind.strip(), name, table, int(index) if index else None)
        for kind, name, table, index in re.findall(pattern, text)
    ]
    if len({(a.table, a.index) for a in found}) < len(found):
        raise CompileError(f"two arguments share an index: {text}")
    return found


class Compiled:
    """A source with one kernel. `members` are those of its argument buffer, if it has one."""

    def __init__(self, source, macros):
        if unknown := set(re.findall(r"\[\[(\w+)", re.sub("//.*", "", source))) - ATTRIBUTES:
            raise CompileError(f"unknown attributes: {unknown}")
        if (kernel := re.search(r"^kernel void (\w+)\((.*?)\)\s*\{", source, re.S | re.M)) is None:
            raise CompileError("there is no kernel")
        self.name, self.arguments = kernel[1], _arguments(kernel[2])
        struct = re.search(r"^struct Arguments \{(.*?)\};", source, re.S | re.M)
        self.members = _arguments(struct[1]) if struct else []
        limit = re.search(r"max_total_threads_per_threadgroup\((\d+)\)", source)
        self.max_threads = int(limit[1]) if limit else 1024
        self.cooperative = bool(re.search(r"threadgroup_barrier|simd", source))
        threads()
        with tempfile.TemporaryDirectory(dir=_folder()) as scratch:
            Path(scratch, "kernel.metal").write_text(source)
            Path(scratch, "launch.cl").write_text(self._launcher("struct Uniforms" in source))
            definitions = [f"-D{name}={value}" for name, value in macros.items()]
            self.library = _clang([*FLAGS, *definitions, str(Path(scratch, "launch.cl"))])
        sizes = (ctypes.c_uint32 * (2 + len(self.members))).in_dll(self.library, "layout")
        self.uniform_bytes, self.encoded_length, *offsets = sizes
        self.offsets = {m.index: offset for m, offset in zip(self.members, offsets, strict=True)}

    def _launcher(self, has_uniforms):
        values = []
        for position, argument in enumerate(self.arguments):
            slot = f"slots[{position}]"
            if argument.table in BUILTINS:
                values.append(BUILTINS[argument.table])
            elif argument.table == "texture":
                values.append(f"{{{{(device Texels*){slot}}}}}")
            elif argument.type.endswith("&"):
                values.append(f"*({argument.type[:-1]}*){slot}")
            else:
                values.append(f"({argument.type}){slot}")
        sizes = [
            "sizeof(Uniforms)" if has_uniforms else "0",
            "sizeof(Arguments)" if self.members else "0",
            *(f"__builtin_offsetof(Arguments, {member.name})" for member in self.members),
        ]
        return (
            '#include "kernel.metal"\nextern "C" {\n'
            f"extern constant uint layout[] = {{{', '.join(sizes)}}};\n"
            "void launch(device ulong* slots, device uint* ids) "
            f"{{ {self.name}({', '.join(values)}); }}\n}}\n"
        )
