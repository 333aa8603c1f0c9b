"""A shader that is called on its own, as a program whose sizes and uniforms are all scalars.

Buffers are used as the caller's NHWC arrays lie. A resource that asks for a texture is copied into
one and back, or stays a buffer if the device has no texture that will do.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from fusewright.core.dtypes import I32, U8, DType, HostArray
from fusewright.core.errors import InputError
from fusewright.core.extent import evaluate, symbol
from fusewright.core.program import Binding, Buffer, Dispatch, Program, Texture, padded_bytes
from fusewright.core.target import Target
from fusewright.dialects import Printed, print_kernel
from fusewright.frontends.shader.describe import data_of
from fusewright.frontends.shader.frame import Frame, launch_threads, sizes_of
from fusewright.frontends.shader.snippet import Extents, Resource, Snippet
from fusewright.frontends.shader.storage import Axes, Dense, Grid, Position, Sliced, Texels
from fusewright.frontends.shader.translate import Uniforms, argument, texture_of, translate
from fusewright.kernels.custom import INTERPRETER, Kind, make_portable, workgroup_for
from fusewright.lang import loop_cap
from fusewright.lang.interpreter import interpret
from fusewright.lang.ir import Function
from fusewright.lang.textures import fits, texture_bytes
from fusewright.lang.writer import Writer
from fusewright.runtimes.base import Executable, Memory

_WORKGROUPS = symbol("workgroups", 2)


@dataclass(frozen=True)
class Layout:
    """How one resource lies in one buffer. Kernels depend on this, and on no size."""

    buffer: str
    dtype: DType
    axes: Axes
    texture: Texture | None = None  # With a size of one texel.


@dataclass(frozen=True)
class Traced:
    function: Function
    printed: Printed | None  # None for the interpreter.


class Kernels:
    """A snippet's kernels for one target, each traced and printed once."""

    def __init__(self, snippet: Snippet, target: Target) -> None:
        self.snippet = snippet
        self.target = INTERPRETER if target.dialect == INTERPRETER.dialect else target
        self._traced: dict[Any, Traced] = {}

    def main(self, layouts: Mapping[str, Layout]) -> Traced:
        def body(k: Writer, uniforms: Uniforms) -> None:
            resources = self.snippet.resources
            grids = {
                name: self._grid(k, uniforms, resources[name], it) for name, it in layouts.items()
            }
            threads = launch_threads(k, self.snippet, uniforms, _WORKGROUPS)
            translate(Frame(k, self.snippet, uniforms, grids, threads))

        return self._trace("shader", tuple(layouts.items()), self.snippet.grouping, body)

    def copy(self, name: str, source: Layout | None, destination: Layout) -> Traced:
        """Without a source, it writes zeros."""

        def body(k: Writer, uniforms: Uniforms) -> None:
            resource = replace(self.snippet.resources[name], readable=True, writable=True)
            to = self._grid(k, uniforms, resource, destination)
            rest, coordinates = k.workgroups(_WORKGROUPS) * k.size + k.thread_id(), []
            for member in ("slices", "width", "height", "depth"):
                coordinates.append(rest % to.size(member))
                rest = rest // to.size(member)
            at, value = Position(rest, *reversed(coordinates)), resource.element.zero
            if source is not None:
                value = (
                    self._grid(k, uniforms, replace(resource, writable=False), source).at(at).get()
                )
            to.at(at).set(value)

        return self._trace("copy" if source else "clear", (name, source, destination), None, body)

    def _grid(self, k: Writer, uniforms: Uniforms, resource: Resource, layout: Layout) -> Grid:
        array = argument(k, layout.buffer, layout.dtype, "output" if resource.writable else "input")
        array.memory.texture = layout.texture
        common = resource, sizes_of(self.snippet, resource.name, layout.axes, uniforms), layout.axes
        if layout.texture is not None:
            return Texels(*common, True, k, array.memory)
        return (Dense if resource.is_tensor else Sliced)(*common, True, array)

    def _trace(
        self, name: str, key: Any, workgroup: Any, body: Callable[[Writer, Uniforms], None]
    ) -> Traced:
        if (name, key) not in self._traced:
            target, snippet = self.target, self.snippet
            k, uniforms = Writer(name, target, workgroup_for(workgroup, target)), Uniforms(snippet)
            body(k, uniforms)
            error = argument(k, "$error", I32, "output").memory
            function = make_portable(uniforms.finish(k, name), target)
            function = loop_cap.guard_loops(function, target, error, 1)
            function.relaxed = (
                name == "shader" and snippet.language == "dollar" and snippet.precision != "F32"
            )
            printed = None if target is INTERPRETER else print_kernel(function, target)
            self._traced[name, key] = Traced(function, printed)
        return self._traced[name, key]


class Launch:
    """The buffers and the steps for one set of shapes."""

    def __init__(
        self,
        kernels: Kernels,
        contents: Mapping[str, HostArray],
        tensors: Mapping[str, Kind],
        workload: tuple[int, ...] | None,
        two_way: frozenset[str],
    ) -> None:
        """`two_way` names the resources that the text both reads and writes."""
        snippet, self.kernels = kernels.snippet, kernels
        data = {n: data_of(r, contents) for n, r in snippet.resources.items() if not r.is_tensor}
        kinds = {**tensors, **{name: (array.shape, array.dtype) for name, array in data.items()}}
        extents = {
            name: snippet.resources[name].extents(kinds[name][0]) for name in snippet.resources
        }
        self.sizes = snippet.sizes(extents, workload)
        self.buffers: dict[str, Buffer] = {}
        self.steps: list[tuple[Traced, int]] = []
        layouts, after, textures = {}, [], 0
        for name, resource in snippet.resources.items():
            (shape, dtype), extent = kinds[name], extents[name]
            home = layouts[name] = Layout(name, dtype, Axes.of(extent))
            texture = _texture(resource, extent, kernels.target)
            if name in two_way or textures >= kernels.target.max_textures:
                texture = None
            role: Any = (
                resource.role
                if resource.is_tensor
                else "state"
                if resource.writable
                else "constant"
            )
            nbytes = padded_bytes(prod(shape) * dtype.itemsize)
            self.buffers[name] = Buffer(name, role, nbytes, shape, dtype)
            if role == "constant":
                self.buffers[name] = _constant(name, data[name], texture)
            staged = home
            if texture is not None:
                textures += 1
                label = name if role == "constant" else f"{name}$texture"
                staged = layouts[name] = Layout(
                    label, texture.dtype, home.axes, replace(texture, size=(1, 1, 1))
                )
            if staged.buffer != name:
                assert texture is not None
                self.buffers[staged.buffer] = Buffer(
                    staged.buffer, "scratch", texture_bytes(texture), texture=texture
                )
                after += [(name, staged, home, extent)] * resource.writable
            is_fresh = role == "output"
            if (is_fresh and not (workload is None and snippet.stores_everything)) or (
                not is_fresh and staged.buffer != name
            ):
                self._copy(name, None if is_fresh else home, staged, extent)
        main = kernels.main(layouts)
        workgroup = workgroup_for(snippet.grouping, kernels.target)
        self.steps.append((main, snippet.workgroup_count(self.sizes, workgroup)))
        for copy in after:
            self._copy(*copy)
        self.main = len(self.steps) - 1 - len(after)

    def _copy(self, name: str, source: Layout | None, to: Layout, extents: Extents) -> None:
        if to.texture is not None:
            to = replace(to, texture=replace(to.texture, sampled=False))
        traced = self.kernels.copy(name, source, to)
        threads = prod(extents[:4]) * extents.slices
        self.steps.append((traced, -(-threads // prod(traced.function.workgroup))))

    def scalars(self, step: int, uniforms: Mapping[str, Any]) -> list[Any]:
        traced, count = self.steps[step]
        assert traced.printed is not None
        values = ChainMap(self.sizes, dict(uniforms))
        return [
            evaluate(x.data, {"workgroups": count}) if x.op == "extent" else values[x.data]
            for x in traced.printed.scalars
        ]

    def program(self, uniforms: Mapping[str, Any]) -> Program:
        buffers, dispatches = dict(self.buffers), list[Dispatch]()
        for step, (traced, count) in enumerate(self.steps):
            assert traced.printed is not None
            names = [memory.name for memory in traced.printed.memories]
            if "$error" in names:
                buffers["$error"] = Buffer("error", "error", 16)
            x, y, z = (evaluate(n, {"workgroups": count}) for n in traced.function.grid)
            bindings = tuple(Binding(list(buffers).index(n), 0, buffers[n].nbytes) for n in names)
            scalars, before = tuple(self.scalars(step, uniforms)), (step - 1,) if step else ()
            dispatches.append(Dispatch(traced.printed.kernel, (x, y, z), bindings, scalars, before))
        return Program(tuple(buffers.values()), tuple(dispatches), (loop_cap.MESSAGE,))


def _texture(resource: Resource, extents: Extents, target: Target) -> Texture | None:
    batch, depth, height, width, _ = extents
    if resource.storage == "buffer":
        return None
    if resource.storage == "single_texture_2d" and extents.slices > 1:
        raise InputError(
            f"'{resource.name}' is a single 2D texture, which holds at most 4 channels"
        )
    texture = texture_of(resource, (width * batch, height, depth * extents.slices))
    if texture.kind == "2d":
        texture = replace(texture, size=(width * batch * depth, height * extents.slices, 1))
    elif texture.kind == "buffer":
        texture = replace(texture, size=(prod(texture.size), 1, 1))
    return texture if fits(texture, target) else None


def _constant(name: str, array: HostArray, texture: Texture | None) -> Buffer:
    if texture is not None and texture.kind == "2d" and array.ndim == 4:
        array = array.transpose(1, 0, 2, 3)
    data = np.zeros(int(padded_bytes(array.nbytes)), U8)
    data[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(U8)
    return Buffer(name, "constant", data.nbytes, array.shape, array.dtype, data, texture)


class Interpretation(Executable):
    """A launch on the `numpy` device, in the checking interpreter."""

    def __init__(
        self, launch: Launch, uniforms: Callable[[], Mapping[str, Any]], state: Mapping[str, Memory]
    ) -> None:
        self.program = Program(tuple(launch.buffers.values()), ())
        self._launch, self._uniforms, self._state = launch, uniforms, state

    def run(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        given, arrays = iter(inputs), {}
        for buffer in self.program.buffers:
            if buffer.role == "input":
                arrays[buffer.name] = np.ascontiguousarray(next(given))
            else:
                arrays[buffer.name] = _blank(buffer) if buffer.data is None else buffer.data
            if buffer.role == "state":
                self._state[buffer.name].read(arrays[buffer.name])
        values = {**self._launch.sizes, **self._uniforms()}
        for traced, count in self._launch.steps:
            function = traced.function
            memory = {
                m: arrays[m.name].reshape(-1).view(U8)
                for m in function.memories
                if m.is_argument and m.name in arrays
            }
            written = {m: np.ones(data.size, bool) for m, data in memory.items()}
            scalars = {x: values[x.data] for x in function.scalars}
            interpret(function, INTERPRETER, memory, scalars, {"workgroups": count}, written)
        for name, state in self._state.items():
            state.write(arrays[name])
        return [arrays[buffer.name] for buffer in self.program.buffers if buffer.role == "output"]

    def enqueue(self, inputs: Sequence[Memory], outputs: Sequence[Memory]) -> None:
        arrays = [_blank(self.program.buffers[index]) for index in self.program.indices("input")]
        for memory, array in zip(inputs, arrays, strict=True):
            memory.read(array)
        for memory, array in zip(outputs, self.run(arrays), strict=True):
            memory.write(array)

    def set_scalars(self, dispatch: int, values: Sequence[int | float]) -> None:
        raise IndexError("an interpreted shader reads its uniforms at each run")

    def profile(self) -> list[float]:
        return []

    def close(self) -> None:
        pass


def _blank(buffer: Buffer) -> HostArray:
    return np.zeros([int(extent) for extent in buffer.shape], buffer.dtype)
