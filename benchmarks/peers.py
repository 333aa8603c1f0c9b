"""The other engines, each at its best settings, and the references that results are held to."""

from __future__ import annotations

import os
from itertools import cycle
from typing import Any

import numpy as np

from benchmarks import architectures
from benchmarks.harness import Contender
from benchmarks.workloads import CorpusModel, Exported, Workload


def alternating(function: Any, workload: Workload) -> Contender:
    """`function` takes and returns lists of arrays."""
    inputs = [workload.inputs(seed) for seed in (0, 1)]
    turns = cycle(inputs)
    return Contender({"host": lambda: function(next(turns))}, function(inputs[0]))


def through_interpreter(interpreter: Any, workload: Workload) -> Contender:
    interpreter.allocate_tensors()
    inputs = [details["index"] for details in interpreter.get_input_details()]
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return alternating(call, workload)


def through_session(session: Any, workload: Workload) -> Contender:
    names = [spec.name for spec in session.get_inputs()]
    return alternating(
        lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))), workload
    )


def reference(workload: Workload) -> Contender:
    if isinstance(workload, Exported):
        return Contender({}, [np.load(workload.path.with_suffix(".npz"))["y"]])
    if workload.path.suffix == ".onnx":
        return Contender({}, native_cpu(workload, 1).outputs)
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    # Only the reference kernels define quantised results, but they lack MediaPipe's operators.
    interpreter = Interpreter(str(workload.path))
    if any(tensor["dtype"] in (np.int8, np.uint8) for tensor in interpreter.get_tensor_details()):
        kind = OpResolverType.BUILTIN_REF
        interpreter = Interpreter(str(workload.path), experimental_op_resolver_type=kind)
    return Contender({}, through_interpreter(interpreter, workload).outputs)


def native_cpu(workload: Workload, threads: int) -> Contender:
    """LiteRT with XNNPACK, or ONNX Runtime."""
    if workload.path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return through_interpreter(Interpreter(str(workload.path), num_threads=threads), workload)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return through_session(onnxruntime.InferenceSession(workload.path, options), workload)


def litert_gpu_function(path: str, precision: str) -> Any:
    from ai_edge_litert import compiled_model as litert

    model = litert.CompiledModel.from_file(
        path,
        options=litert.Options(
            litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU,
            gpu_options=litert.GpuOptions(enforce_f32=precision == "fp32"),
        ),
    )
    used = model.get_delegation_metrics()["accelerators"]
    if not any("GPU" in each["accelerator_name"] and each["delegated_node_count"] for each in used):
        raise RuntimeError("LiteRT runs none of the model on a GPU")
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    details = [buffer.get_tensor_details() for buffer in outputs]
    kinds = [(int(np.prod(each["shape"])), np.dtype(each["dtype"]).type) for each in details]

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        for buffer, array in zip(inputs, arrays, strict=True):
            buffer.write(array)
        model.run_by_index(0, inputs, outputs)
        return [buffer.read(*kind) for buffer, kind in zip(outputs, kinds, strict=True)]

    return call


def litert_gpu(workload: CorpusModel, precision: str) -> Contender:
    return alternating(litert_gpu_function(str(workload.path), precision), workload)


def onnxruntime_webgpu(workload: Exported, layout: str, captures: bool) -> Contender:
    """In half precision."""
    import onnx
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [
        each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()
    ]
    options = onnxruntime.SessionOptions()
    settings = {
        "preferredLayout": layout, "validationMode": "disabled",
        "enableGraphCapture": str(int(captures)),
    }  # fmt: skip
    options.add_provider_for_devices(devices[:1], settings)
    model = convert_float_to_float16(onnx.load(workload.path), keep_io_types=True)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.disable_fallback()
    if not captures:
        return through_session(session, workload)

    # A captured graph needs its input and output at fixed places on the device.
    saved, binding = np.load(workload.path.with_suffix(".npz")), session.io_binding()
    x, y = (
        session.create_ortvalue_from_shape_and_type(saved[name].shape, saved[name].dtype, "webgpu")
        for name in "xy"
    )
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        x.update_inplace(arrays[0])
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return alternating(call, workload)


def torch_compile(workload: Exported, precision: str) -> Contender:
    """Frozen, channels-last, and captured in one CUDA graph for each of the two inputs."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch
    import torch._inductor.config

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    dtype, layout = torch.float16 if precision == "fp16" else torch.float32, torch.channels_last
    module = architectures.build(workload.name).to("cuda", dtype, memory_format=layout)

    @torch.compile
    def forward(x: Any) -> Any:
        return module(x.to(dtype, memory_format=layout) if x.ndim == 4 else x).float()

    captured = []
    for seed in (0, 1):
        x, graph = torch.from_numpy(workload.inputs(seed)[0]).cuda(), torch.cuda.CUDAGraph()
        for _ in range(3):
            forward(x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            captured.append((graph, x, forward(x)))
    graphs, wait = (
        cycle([graph for graph, _, _ in captured]),
        torch.cuda.current_stream().synchronize,
    )

    def resident() -> None:
        next(graphs).replay()
        wait()

    def host(arrays: list[np.ndarray]) -> list[np.ndarray]:
        graph, x, y = captured[0]
        x.copy_(torch.from_numpy(arrays[0]))
        graph.replay()
        return [y.cpu().numpy()]

    contender = alternating(host, workload)
    contender.calls["resident"] = resident
    return contender
