"""The Metal Shading Language.

Arguments are ordered by kind and then by name, and scalars travel in one struct, `U`, which comes
last. Other people's host code relies on that order, and on the offsets within `U`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from fusewright.core.apple import ARGUMENT_BUFFER, apple_target
from fusewright.core.dtypes import BOOL, F32, I32, U32, DType
from fusewright.core.errors import UnsupportedError
from fusewright.core.program import Texture
from fusewright.core.target import Target
from fusewright.dialects.portable import PortablePrinter, indented
from fusewright.dialects.printer import Printed, Printer, bare
from fusewright.dialects.scalarize import scalarize
from fusewright.lang import affine
from fusewright.lang.ir import Function, Memory, Statement
from fusewright.lang.textures import texel_dtype
from fusewright.lang.values import Value, const

TARGET = apple_target()

_LIBRARY = (
    "floor", "ceil", "trunc", "rint", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sin", "cos",
    "isnan", "clz",
)  # fmt: skip
# In the order of binding.
_TEXTURES = {
    "2d": "texture2d", "2d_array": "texture2d_array", "3d": "texture3d", "buffer": "texture_buffer"
}  # fmt: skip
_SPACES = {"shared": "threadgroup", "local": "thread", "output": "device"}
_POSITIONS = {
    "thread": "thread_position_in_threadgroup",
    "workgroup": "threadgroup_position_in_grid",
}
_MAX_BUFFERS = 31


@dataclass(frozen=True)
class Interface:
    """How host code passes a kernel its arguments."""

    binding: Literal["direct", "argument_buffer"] = "direct"
    scalars: Literal["vec4", "fields"] = "vec4"
    first_buffer: int = 0
    first_texture: int = 0
    keeps_scalars: bool = False  # Even those that the body does not use get a slot.
    halves: frozenset[str] = frozenset()  # Scalars that follow the other floats.
    constant_space: frozenset[str] = frozenset()  # Buffers that are `constant`, not `device`.


def _compare_exchange(space: str, name: str) -> str:
    """Metal has only the weak form, which may fail for no reason."""
    return f"""
inline {name} fw_compare_exchange({space} atomic_{name}* cell, {name} expected, {name} value) {{
    {name} seen = expected;
    while (!atomic_compare_exchange_weak_explicit(
        cell, &seen, value, memory_order_relaxed, memory_order_relaxed) && seen == expected) {{}}
    return seen;
}}"""


class MetalPrinter(PortablePrinter):
    # Metal's tanh overflows to NaN, and it lacks erf, expm1 and log1p: these are expanded.
    OPS: ClassVar = {
        **Printer.OPS,
        **{op: f"{op}({{0}})" for op in _LIBRARY},
        **{
            op: f"{op}({{0}}, {{1}})"
            for op in ("min", "max", "fmin", "fmax", "pow", "atan2", "mulhi")
        },
        "abs.f": "fabs({0})", "abs.i": "abs({0})", "mod.f": "fmod({0}, {1})",
        "fma.f": "fma({0}, {1}, {2})", "quotient": "({0} / {1})",
        "pack_half": "as_type<uint>(half2(half({0}), half({1})))",
        "unpack_half": "float(as_type<half2>({0})[{data}])",
    }  # fmt: skip
    HELPERS: ClassVar = {
        "fw_compare_exchange": "".join(
            _compare_exchange(space, name)
            for space in ("device", "threadgroup")
            for name in ("int", "uint")
        ),
        "fw_mma": """
inline float2 fw_mma(float2 a, float2 b, float2 c) {
    simdgroup_float8x8 left, right, before, after;
    left.thread_elements()[0] = a.x; left.thread_elements()[1] = a.y;
    right.thread_elements()[0] = b.x; right.thread_elements()[1] = b.y;
    before.thread_elements()[0] = c.x; before.thread_elements()[1] = c.y;
    simdgroup_multiply_accumulate(after, left, right, before);
    return float2(after.thread_elements()[0], after.thread_elements()[1]);
}""",
    }
    BUILTINS: ClassVar = {
        f"{name}_{axis}": f"int({name}_position.{axis})" for name in _POSITIONS for axis in "xyz"
    }
    SHUFFLES: ClassVar = {"xor": "simd_shuffle_xor", "index": "simd_shuffle"}
    BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"

    def __init__(
        self,
        function: Function,
        target: Target,
        fixed: Mapping[str, int],
        interface: Interface | None = None,
    ) -> None:
        self.is_export = interface is not None
        super().__init__(function, target, fixed)
        usual = Interface("argument_buffer" if target.architecture == ARGUMENT_BUFFER else "direct")
        self.interface = interface = interface or usual
        self.is_direct = interface.binding == "direct"
        self.prefix = "" if self.is_direct else "args."
        self.arguments.sort(
            key=lambda x: (list(_TEXTURES).index(x.texture.kind) if x.texture else -1, x.name)
        )
        self.members = {memory: self.names[memory] for memory in self.arguments}
        self.names |= {memory: self.prefix + name for memory, name in self.members.items()}
        names = self.scalars
        if interface.keeps_scalars:
            names = {x: f"unused{i}" for i, x in enumerate(function.scalars)} | names
        order = sorted(names, key=lambda x: (x.dtype != F32, repr(x) in interface.halves, repr(x)))
        self.scalars = {scalar: names[scalar] for scalar in order}
        floats = sum(scalar.dtype == F32 for scalar in order)
        gap = -floats % 4 if interface.scalars == "vec4" else 0
        self.places = {x: i if i < floats else i + gap for i, x in enumerate(order)}
        self.float_vectors = -(-floats // 4)

    def print(self) -> Printed:
        printed = super().print()
        pairs = zip(printed.kernel.scalars, self.scalars, strict=True)
        scalars = tuple(replace(scalar, offset=4 * self.places[value]) for scalar, value in pairs)
        return replace(printed, kernel=replace(printed.kernel, scalars=scalars))

    # The kernel's frame.

    def prepare(self, function: Function) -> Function:
        """An exported shader addresses texels itself, and may both read and write a texture."""
        return scalarize(function, self.target) if self.is_export else super().prepare(function)

    def slot(self, memory: Memory) -> int:
        earlier = self.arguments[: self.arguments.index(memory)]
        if not self.is_direct:
            return len(earlier)
        first = self.interface.first_texture if memory.texture else self.interface.first_buffer
        return first + sum(bool(other.texture) == bool(memory.texture) for other in earlier)

    @property
    def uniform_slot(self) -> int:
        if not self.is_direct:
            return len(self.arguments)
        return self.interface.first_buffer + sum(not memory.texture for memory in self.arguments)

    def scalar_bytes(self) -> int:
        return 16 * (max(self.places.values(), default=-1) // 4 + 1)

    def scalar_text(self, scalar: Value, name: str) -> str:
        if self.interface.scalars == "fields":
            return f"{self.prefix}U.{name}"
        vector, lane = divmod(self.places[scalar], 4)
        text = f"{self.prefix}U.{self._vector_field(vector)[1]}.{'xyzw'[lane]}"
        return f"uint({text})" if scalar.dtype == U32 else text

    def _vector_field(self, number: int) -> tuple[str, str]:
        kind = "float4" if number < self.float_vectors else "int4"
        return kind, f"cmp_{kind}_{number}"

    def _uniform_fields(self) -> list[str]:
        count = self.scalar_bytes() // 4
        if self.interface.scalars == "fields":
            fields = [f"{self.type_name(x.dtype)} {name};" for x, name in self.scalars.items()]
            return fields + [f"int dummy{i};" for i in range(count - len(fields))]
        return [
            "{} {};  // ".format(*self._vector_field(number))
            + ", ".join(name for x, name in self.scalars.items() if self.places[x] // 4 == number)
            for number in range(count // 4)
        ]

    def source(self, body: str, comment: str) -> str:
        structs = f"struct Uniforms {{\n{indented(self._uniform_fields())}}};\n" * bool(
            self.scalars
        )
        parameters = [self._argument(memory) for memory in self.arguments]
        if self.is_direct:
            if self.uniform_slot + bool(self.scalars) > _MAX_BUFFERS:
                raise UnsupportedError(f"Metal has only {_MAX_BUFFERS} buffer indices")
            parameters += [f"constant Uniforms& U [[buffer({self.uniform_slot})]]"] * bool(structs)
        elif members := parameters + [f"Uniforms U [[id({self.uniform_slot})]]"] * bool(structs):
            structs += f"struct Arguments {{\n{indented([f'{line};' for line in members])}}};\n"
            parameters = ["constant Arguments& args [[buffer(0)]]"]
        parameters += [
            f"uint3 {name}_position [[{attribute}]]"
            for name, attribute in _POSITIONS.items()
            if any(builtin.startswith(name) for builtin in self.builtins)
        ]
        storage = [
            f"{'threadgroup ' * (x.space == 'shared')}{self.type_name(*self._declared(x))} "
            f"{self.names[x]}[{self.size(x) // (4 * self._declared(x)[1])}];"
            for x in self.shared + self.locals
        ]
        x, y, z = self.function.workgroup
        # Contraction would let constant sizes change the rounding.
        return (
            f"{comment}#include <metal_stdlib>\nusing namespace metal;\n"
            f"#pragma METAL fp contract(off)\n\n{structs}{self.helpers(body)}\n"
            f"[[max_total_threads_per_threadgroup({x * y * z})]]\nkernel void {self.name}("
            + ",".join(f"\n    {parameter}" for parameter in parameters)
            + f")\n{{\n{indented(storage)}{body}\n}}\n"
        )

    def _argument(self, memory: Memory) -> str:
        name, texture = self.members[memory], memory.texture
        table = "id" if not self.is_direct else "texture" if texture else "buffer"
        if texture is None:
            kind = self.pointer_type(memory, self.type_name(*self._declared(memory)))
        else:
            access = "sample" if texture.sampled and texture.kind != "buffer" else "read"
            if memory.space == "output":
                access = "read_write" if memory in self.usage.read else "write"
            lanes = self.type_name(texel_dtype(texture))
            kind = f"{_TEXTURES[texture.kind]}<{lanes}, access::{access}>"
        return f"{kind} {name} [[{table}({self.slot(memory)})]]"

    # Memory.

    def _declared(self, memory: Memory) -> tuple[DType, int]:
        """Shared and local arrays are declared as whole vectors, which aligns them."""
        element = self.usage.element(memory)
        return element.dtype, element.width if memory.is_argument else 4

    def _layout(self, statement: Statement, words: Sequence[Value]) -> tuple[DType, int]:
        """Every word of a memory has one type, so that type-based alias analysis does no harm."""
        dtype, width = super()._layout(statement, words)
        return self._declared(statement.subject)[0] if dtype.itemsize == 4 else dtype, width

    def pointer_type(self, memory: Memory, pointee: str) -> str:
        in_constant = memory.name in self.interface.constant_space
        read_only = "constant" if in_constant else "device const"
        return f"{_SPACES.get(memory.space, read_only)} {pointee}*"

    def element(self, memory: Memory, index: Value, dtype: DType, width: int) -> str:
        if (dtype, width) != self._declared(memory):
            return super().element(memory, index, dtype, width)
        return f"{self.names[memory]}[{bare(self.text(affine.divide(index, const(width))))}]"

    def atomic(self, statement: Statement, element: str, numbers: list[str], dtype: DType) -> str:
        kind, pointee = statement.data, f"atomic_{self.type_name(dtype)}"
        cell = f"({self.pointer_type(statement.subject, pointee)})&{element}"
        if kind == "compare_exchange":
            return f"fw_compare_exchange({cell}, {numbers[1]}, {numbers[0]})"
        name = kind if kind == "exchange" else f"fetch_{kind}"
        return f"atomic_{name}_explicit({cell}, {numbers[0]}, memory_order_relaxed)"

    def position(self, texture: Texture, coordinates: Sequence[str]) -> str:
        x, y, z = (self.convert(text, I32, U32) for text in coordinates)
        flat = f"uint2({x}, {y})"
        forms = {"buffer": x, "2d": flat, "2d_array": f"{flat}, {z}", "3d": f"uint3({x}, {y}, {z})"}
        return forms[texture.kind]

    def read_texel(self, name: str, texture: Texture, position: str) -> str:
        return f"{name}.read({position})"

    def write_texel(self, name: str, texture: Texture, position: str, texel: str) -> str:
        return f"{name}.write({texel}, {position})"

    # Expressions and statements.

    def reinterpret(self, text: str, source: DType, dtype: DType) -> str:
        return f"as_type<{self.type_name(dtype)}>({bare(text)})"

    def loop_header(self, counter: str, stop: str, unroll: int) -> str:
        if unroll:
            hint = "unroll(disable)" if unroll == 1 else f"unroll_count({unroll})"
            self.line(f"#pragma clang loop {hint}")
        return super().loop_header(counter, stop, unroll)

    def emit_shuffle(self, statement: Statement) -> None:
        [result], (value, lane) = statement.results, map(self.text, statement.operands)

        def moved(text: str) -> str:
            return f"{self.SHUFFLES[statement.data]}({text}, ushort({bare(lane)}))"

        if result.dtype.itemsize == 8:
            low, high = (f"ulong({moved(f'uint({value} >> {bits})')})" for bits in (0, 32))
            self.define(result, self.convert(f"{low} | {high} << 32", U32, result.dtype))
        elif result.dtype == BOOL:
            self.define(result, f"{moved(f'uint({value})')} != 0u")
        else:
            self.define(result, moved(value))

    def emit_mma(self, statement: Statement) -> None:
        lanes = list(map(self.text, statement.operands))
        fragments = ", ".join(self.vector(F32, lanes[i : i + 2]) for i in (0, 2, 4))
        name = self.declare(f"fw_mma({fragments})", F32, 2)
        self.texts.update(zip(statement.results, (f"{name}.x", f"{name}.y"), strict=True))


PRINTER = MetalPrinter
