"""`Shader`: a kernel in the `$...$` or the `args.` language, on any device."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fusewright.arrays import Array, to_device
from fusewright.core.dtypes import F16, F32, F64, I32, DType, HostArray
from fusewright.core.errors import InputError, KernelError
from fusewright.core.specs import TensorSpec
from fusewright.core.target import Target
from fusewright.dialects import typical_target
from fusewright.discovery import choose_device, requested_device
from fusewright.execution.checks import checked_outputs
from fusewright.frontends.shader import describe as described
from fusewright.frontends.shader.describe import Declarations, Object, describe
from fusewright.frontends.shader.errors import ShaderError, unknown
from fusewright.frontends.shader.lowering import lower
from fusewright.frontends.shader.translate import exported
from fusewright.fusion import captured_words
from fusewright.graph import ops
from fusewright.graph.network import check_size
from fusewright.graph.tensor import Tensor, originating_from
from fusewright.kernels.custom import Kind
from fusewright.lang.ir import Memory as Argument
from fusewright.lang.ir import all_statements
from fusewright.lang.uniformity import make_uniform
from fusewright.runtimes.base import Device, Executable, Memory
from fusewright.toolkit.shader_export import Export, Slot, export
from fusewright.toolkit.shader_program import Interpretation, Kernels, Launch
from fusewright.toolkit.shapes import as_operand, result_kind, three

__all__ = ["Export", "Object", "Shader", "ShaderError", "Slot"]

_KEPT_SHAPES = 16
_DEVICE_FENCES = {
    "memoryBarrier", "memoryBarrierBuffer", "groupMemoryBarrier", "CLK_GLOBAL_MEM_FENCE",
    "mem_device",
}  # fmt: skip


@dataclass
class _Loaded:
    launch: Launch
    executable: Executable
    results: list[Kind]
    uniforms: Mapping[str, Any]


class Shader:
    """Call it with NHWC arrays. It returns an array, or a tuple if it has several outputs.

    `docs/shaders.md` describes the languages and every option.
    """

    Object = Object

    def __init__(
        self,
        source: str,
        *,
        parameters: Mapping[str, Any] | None = None,
        objects: Mapping[str, Any] | None = None,
        inputs: int | str | Sequence[str] | None = None,
        outputs: Any = None,
        inline: bool = False,
        device: str | Device = "auto",
        precision: str = "fp32",
        workload: Any = None,
        workgroup: Any = None,
        shared: Mapping[str, Any] | None = None,
        storage: str = "buffer",
        sampler_textures: bool = False,
        input_mode: str = "auto",
        output_mode: str | None = None,
        dtypes: Mapping[str, Any] | None = None,
        axes: str | None = None,
    ) -> None:
        if not isinstance(source, str):
            raise KernelError(f"a shader's source is text, not a {type(source).__name__}")
        names, self._shapes = _outputs(outputs)
        self._device, self._workload = device, workload
        inputs = [inputs] if isinstance(inputs, str) else inputs
        declared = Declarations(
            dict(parameters or {}), dict(objects or {}), inputs,
            names, inline, dict(shared or {}), storage, sampler_textures, precision, input_mode,
            output_mode, dict(dtypes or {}), axes,
            None if workgroup is None else three("workgroup", workgroup, 1),
        )  # fmt: skip
        self._snippet, self._contents = describe(source, declared)
        self._dtypes = declared.dtypes
        if not callable(workload):
            self._workload_for([])
        # Tracing once now finds the text's errors, and what it does with each resource.
        function = make_uniform(exported(self._snippet, typical_target("metal")))
        accesses = [s for s in all_statements(function.body) if isinstance(s.subject, Argument)]
        read = {s.subject.name for s in accesses if s.results and s.subject.space == "output"}
        self._two_way = frozenset(
            name for name in self._snippet.resources for n in read if n.startswith(f"{name}_")
        )
        loads = (s.subject for s in accesses if s.op in ("load", "texel_load"))
        if self._snippet.words & _DEVICE_FENCES and any(m.space == "output" for m in loads):
            raise KernelError(
                "barriers order only shared memory, but this shader fences and reads an output "
                "or a writable object: exchange values through a shared array"
            )
        self.revision = 0  # Counts the changes that a graph must be traced again for.
        self._start()

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._kernels: dict[Device, Kernels] = {}
        self._loaded: dict[Any, _Loaded] = {}
        self._state: dict[str, Array] = {}
        self._stale: list[_Loaded] = []
        self._refresh()

    def _refresh(self) -> None:
        self._uniforms = described.scalar_values(self._snippet, self._contents)
        numbers = self._uniforms.values()
        bits = [
            np.float32(x).view(I32) if isinstance(x, float) else np.int64(x).astype(I32)
            for x in numbers
        ]
        self.words = np.array(bits, I32)

    def __getstate__(self) -> dict[str, Any]:
        self._read_back()
        transient = ("_lock", "_kernels", "_loaded", "_state", "_stale")
        state = {name: value for name, value in vars(self).items() if name not in transient}
        return state | {"_device": getattr(self._device, "name", self._device)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    # Parameters and objects.

    def set(self, /, **values: Any) -> Self:
        """Change parameters and rebind objects. Only an inlined parameter compiles again."""
        with self._lock:
            snippet, changed = self._snippet, {}
            for name, value in values.items():
                resource = snippet.resources.get(name)
                is_object = resource is not None and resource.role == "object"
                if name in snippet.parameters and not (is_object and np.ndim(value) > 1):
                    changed[f"${name}"] = described.updated(name, snippet.parameters[name], value)
                elif resource is not None and is_object:
                    changed[name] = described.object_data(resource, value)
                else:
                    objects = [resource.name for resource in snippet.named("object")]
                    raise KernelError(
                        unknown("parameter or object", name, [*snippet.parameters, *objects])
                    )
            self._contents = {**self._contents, **changed}
            if inlined := {n: changed[f"${n}"] for n in snippet.inlined if f"${n}" in changed}:
                self._snippet = replace(snippet, inlined={**snippet.inlined, **inlined})
                self._kernels = {}
            if inlined or any(name.lstrip("$") in snippet.resources for name in changed):
                self.revision += 1
                self._state = {n: array for n, array in self._state.items() if n not in changed}
                # They keep the compiled kernels alive until the next call has found them.
                self._stale, self._loaded = [*self._loaded.values()] or self._stale, {}
            self._refresh()
        return self

    def get(self, name: str) -> HostArray:
        """An object's present contents, with what the shader has written to it."""
        objects = {resource.name: resource for resource in self._snippet.named("object")}
        if name not in objects:
            raise KernelError(unknown("object", name, objects))
        self._read_back()
        array = described.data_of(objects[name], self._contents).copy()
        return array[..., 0] if objects[name].lanes == 1 else array

    def _read_back(self) -> None:
        with self._lock:
            self._contents = self._contents | {n: array.numpy() for n, array in self._state.items()}

    # Source.

    def export(self, target: str | Target, **options: Any) -> Export:
        """The source for a target, and how to bind it. It needs no device.

        Metal takes `binding`, `scalars`, `first_buffer` and `first_texture`.
        """
        return export(self._snippet, target, self._scalar_values, **options)

    def source(self, target: str | Target, **options: Any) -> str:
        return self.export(target, **options).source

    def bindings(self, target: str | Target, **options: Any) -> tuple[Slot, ...]:
        return self.export(target, **options).bindings

    def _scalar_values(self, *shapes: tuple[int, ...]) -> dict[str, Any]:
        snippet = self._snippet
        if not shapes and snippet.named("input"):
            return dict(self._uniforms)
        inputs = [
            (tuple(shape), r.dtype)
            for shape, r in zip(shapes, snippet.named("input"), strict=False)
        ]
        self._check_count(len(shapes))
        kinds = self._tensors(inputs)
        extents = {
            name: r.extents(
                kinds[name][0] if r.is_tensor else described.data_of(r, self._contents).shape
            )
            for name, r in snippet.resources.items()
        }
        return {**self._uniforms, **snippet.sizes(extents, self._workload_for(inputs))}

    # Calling.

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        self._check_count(len(arrays))
        if any(isinstance(array, Tensor) for array in arrays):
            results: Sequence[Any] = self._lower([ops.as_tensor(array) for array in arrays])
        else:
            with self._lock:
                results = self._run([as_operand(array) for array in arrays], out)
        return results[0] if len(results) == 1 else tuple(results)

    def as_operator(self, attributes: Mapping[str, Any]) -> Callable[..., Any]:
        """A copy that later changes do not reach, with a node's attributes as its parameters."""
        frozen = copy.copy(self)
        return frozen.set(**{n: v for n, v in attributes.items() if n in self._snippet.parameters})

    def _check_count(self, count: int) -> None:
        if count != len(names := [resource.name for resource in self._snippet.named("input")]):
            raise InputError(
                f"got {count} arrays, but the shader's inputs are {names}: see inputs="
            )

    def _workload_for(self, inputs: Sequence[Kind]) -> tuple[int, ...] | None:
        given = self._workload
        given = given(*(shape for shape, _ in inputs)) if callable(given) else given
        if given is None or not np.any(given):
            return None
        return three("workload", given, 0)

    def _tensors(self, inputs: Sequence[Kind]) -> dict[str, Kind]:
        """The shape and dtype of every input and output."""
        snippet, declared = self._snippet, self._dtypes
        kinds = {r.name: kind for r, kind in zip(snippet.named("input"), inputs, strict=True)}
        for name, (shape, dtype) in kinds.items():
            check_size(name, shape)
            if not shape:
                raise InputError(f"'{name}' has no axes: pass a number as a parameter")
            if dtype.kind != "f" and dtype.itemsize == 8 and name not in declared:
                raise InputError(f"'{name}' is {dtype}: convert it to a type of at most 32 bits")
            if name in declared and dtype != np.dtype(declared[name]):
                raise InputError(f"'{name}' is declared as {np.dtype(declared[name])}, not {dtype}")
            if len(shape) == 5 and shape[1] > 1 and "D" not in snippet.axes:
                raise InputError(f"'{name}' has a depth, which the shader does not address")
        usual: DType = F16 if inputs and inputs[0][1] == F16 else F32
        for position, resource in enumerate(snippet.named("output")):
            given = self._shapes[position] if self._shapes else None
            given = given(*(shape for shape, _ in inputs)) if callable(given) else given
            if given is None and not inputs:
                raise InputError("a shader without inputs needs its outputs' shapes")
            shape, _ = result_kind(inputs[0][0] if given is None else given, usual)
            kinds[resource.name] = (shape or (1,), np.dtype(declared.get(resource.name, usual)))
        return kinds

    def _lower(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = [ops.astype(x, F32) if x.dtype == F64 else x for x in tensors]
        inputs = [(tuple(map(int, x.shape)), x.dtype) for x in tensors]
        outputs = list(self._tensors(inputs).values())[len(inputs) :]
        with originating_from("shader"):
            workload = self._workload_for(inputs)
            return lower(
                self._snippet, self._contents, tensors, outputs, workload, captured_words(self)
            )

    def _run(self, arrays: Sequence[HostArray | Array], out: Any) -> Sequence[Any]:
        resident = [array for array in arrays if isinstance(array, Array)]
        follows = (
            resident
            and not isinstance(self._device, Device)
            and requested_device(self._device) == "auto"
        )
        device = resident[0].runtime if follows else choose_device(self._device)
        if elsewhere := [array.device for array in resident if array.device != device.name]:
            raise InputError(f"an input is on {elsewhere[0]}, but the shader is on {device.name}")
        loaded = self._load(device, tuple((array.shape, array.dtype) for array in arrays))
        if loaded.uniforms is not self._uniforms and not isinstance(
            loaded.executable, Interpretation
        ):
            main = loaded.launch.main
            loaded.executable.set_scalars(main, loaded.launch.scalars(main, self._uniforms))
            loaded.uniforms = self._uniforms
        if not resident and out is None:
            return loaded.executable.run(arrays)  # type: ignore[arg-type]
        outputs = self._snippet.named("output")
        specs = [TensorSpec(r.name, *kind) for r, kind in zip(outputs, loaded.results, strict=True)]
        given = (
            [None] * len(specs) if out is None else checked_outputs(specs, out, arrays, device.name)
        )
        targets = []
        for array, kind in zip(given, loaded.results, strict=True):
            if array is not None and (array.shape, array.dtype) != kind:
                raise InputError(f"out= needs {kind[1]}{list(kind[0])}, not {array!r}")
            targets.append(Array.empty(*kind, device) if array is None else array)
        sources = [to_device(array, device).memory for array in arrays]
        loaded.executable.enqueue(sources, [array.memory for array in targets])
        return targets

    def _load(self, device: Device, inputs: tuple[Kind, ...]) -> _Loaded:
        if (loaded := self._loaded.get((device, inputs))) is not None:
            return loaded
        if device not in self._kernels:
            self._kernels[device] = Kernels(self._snippet, device.target)
        tensors = self._tensors(inputs)
        launch = Launch(
            self._kernels[device],
            self._contents,
            tensors,
            self._workload_for(inputs),
            self._two_way,
        )
        state = self._state_on(device)
        executable = (
            Interpretation(launch, lambda: self._uniforms, state)
            if device.name == "numpy"
            else device.load(launch.program(self._uniforms), state)
        )
        self._stale = []
        if len(self._loaded) >= _KEPT_SHAPES:
            del self._loaded[next(iter(self._loaded))]
        results = list(tensors.values())[len(inputs) :]
        self._loaded[device, inputs] = loaded = _Loaded(launch, executable, results, self._uniforms)
        return loaded

    def _state_on(self, device: Device) -> dict[str, Memory]:
        """The writable objects, which keep their contents from call to call."""
        for resource in self._snippet.named("object"):
            if resource.writable and resource.name not in self._state:
                data = described.data_of(resource, self._contents)
                self._state[resource.name] = to_device(data, device)
        if elsewhere := [
            name for name, array in self._state.items() if array.device != device.name
        ]:
            raise InputError(f"the writable object '{elsewhere[0]}' lives on another device")
        return {name: array.memory for name, array in self._state.items()}


def _outputs(given: Any) -> tuple[int | list[str] | None, list[Any]]:
    """Their names or their count, and their shapes if any is given."""
    if given is None or isinstance(given, int):
        return given, []
    if isinstance(given, Mapping):
        return list(given), list(given.values())
    if isinstance(given, str):
        return [given], []
    if callable(given) or (
        isinstance(given, Sequence) and given and isinstance(given[0], int | np.integer)
    ):
        return 1, [given]
    if not isinstance(given, Sequence):
        raise KernelError(f"outputs= takes a count, names or shapes, not {given!r}")
    return (
        (list(given), []) if all(isinstance(n, str) for n in given) else (len(given), list(given))
    )
