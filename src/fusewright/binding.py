"""ONNX Runtime's `OrtValue` and `IOBinding`, which keep a session's tensors on the device.

The device type "cpu" means a NumPy array. A Fusewright device's name, such as "cuda" or "webgpu",
means an `Array` there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.arrays import Array, device_of, to_device, to_host
from fusewright.core.dtypes import DType, HostArray
from fusewright.core.errors import InputError
from fusewright.model import Model


def type_name(dtype: DType) -> str:
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype.name, dtype.name) })"


def _dtype(element_type: Any) -> DType:
    if isinstance(element_type, int):
        from fusewright.frontends.onnx.files import to_dtype

        return to_dtype(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype


class OrtValue:
    """`array` is a NumPy array or an `Array`."""

    def __init__(self, array: HostArray | Array) -> None:
        self.array = array

    @staticmethod
    def ortvalue_from_numpy(array: Any, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        if device_type == "cpu":
            return OrtValue(to_host(array))
        return OrtValue(
            to_device(array, f"{device_type}:{device_id}" if device_id else device_type)
        )

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        zeros = np.zeros(shape, _dtype(element_type))
        return OrtValue.ortvalue_from_numpy(zeros, device_type, device_id)

    @staticmethod
    def from_dlpack(data: Any) -> OrtValue:
        device = device_of(data)
        return OrtValue(to_device(data, device) if device else np.from_dlpack(data))

    def numpy(self) -> HostArray:
        return np.asarray(self.array)

    def update_inplace(self, array: HostArray) -> None:
        if isinstance(self.array, Array):
            self.array.write(array)
        elif (array.shape, array.dtype) == (self.array.shape, self.array.dtype):
            self.array[...] = array
        else:
            held = f"{self.array.dtype}{self.shape()}"
            raise InputError(f"a value of {held} cannot hold {array.dtype}{list(array.shape)}")

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def data_type(self) -> str:
        return type_name(self.array.dtype)

    def device_name(self) -> str:
        return self.array.device.partition(":")[0] if isinstance(self.array, Array) else "cpu"

    def data_ptr(self) -> Pointer:
        return Pointer(self)

    def tensor_size_in_bytes(self) -> int:
        return self.array.nbytes

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()


class Pointer:
    """What `data_ptr` gives. Not every device has addresses, so it names the value instead."""

    def __init__(self, value: OrtValue) -> None:
        self.value = value


def _pointed_at(pointer: Any, element_type: Any, shape: Sequence[int]) -> OrtValue:
    if not isinstance(pointer, Pointer):
        raise InputError(
            "a bare address cannot be bound: wrap the array with OrtValue.from_dlpack, "
            "and use bind_ortvalue_input or bind_ortvalue_output"
        )
    value = pointer.value
    if (value.array.dtype, value.shape()) != (_dtype(element_type), list(shape)):
        raise InputError(f"the buffer holds {value.array.dtype}{value.shape()}")
    return value


class IOBinding:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | str] = {}  # A value to fill, or a device type.
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: HostArray) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: Any,
    ) -> None:
        self._inputs[name] = _pointed_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] = (),
        buffer_ptr: Any = None,
    ) -> None:
        """Without a buffer, any device type but "cpu" leaves the output on the session's device."""
        fresh = buffer_ptr is None
        self._outputs[name] = device_type if fresh else _pointed_at(buffer_ptr, element_type, shape)

    def run(self, run: Callable[[list[str], dict[str, Any], Any], list[Any]]) -> None:
        if not self._outputs:
            raise InputError("no output is bound")
        feed = {name: value.array for name, value in self._inputs.items()}
        if any(isinstance(bound, str) and bound != "cpu" for bound in self._outputs.values()):
            feed = {name: to_device(array, self._model.runtime) for name, array in feed.items()}
        targets = [getattr(self._outputs.get(s.name), "array", None) for s in self._model.outputs]
        direct = all(isinstance(target, Array) for target in targets)
        results = run(list(self._outputs), feed, targets if direct else None)
        self._results = list(map(_deliver, results, self._outputs.values()))

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[HostArray]:
        return [np.array(value.array) for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        self._model.synchronize()

    synchronize_outputs = synchronize_inputs


def _deliver(result: Any, bound: OrtValue | str) -> OrtValue:
    if isinstance(bound, str):
        return OrtValue(np.asarray(result) if bound == "cpu" else result)
    if bound.array is not result:
        bound.update_inplace(np.asarray(result))
    return bound
