"""Run a graph on a runtime, or in the checking interpreter as any target would."""

from dataclasses import replace

import numpy as np

from fusewright.compiler import compile_graph
from fusewright.core.extent import evaluate
from fusewright.core.target import Target
from fusewright.dialects import print_kernel, typical_target
from fusewright.lang.interpreter import interpret
from fusewright.runtimes.sharing import raise_error

CUDA = typical_target("cuda")
PORTABLE = Target("glsl")


def run_on(runtime, graph, inputs, precision="fp32", extents=None, target=None, **options):
    program = compile_graph(graph, target or runtime.target, precision, **options)
    executable = runtime.load(program.bind(extents or {}), {})
    try:
        return executable.run(inputs)
    finally:
        executable.close()


def run_checked(target, graph, inputs, precision="fp32", extents=None, **options):
    """Raises KernelError for a bad access, a race, or a read of memory that nothing wrote."""
    traced = {}

    def emit(function, target, fixed):
        printed = print_kernel(function, target, fixed=fixed)
        printed = replace(printed, kernel=replace(printed.kernel))
        traced[id(printed.kernel)] = function, printed
        return printed

    program = compile_graph(graph, target, precision, emit=emit, **options).bind(extents or {})
    memory = [np.zeros(b.nbytes, np.uint8) if b.data is None else b.data for b in program.buffers]
    written = [np.full(b.nbytes, b.role not in ("scratch", "output")) for b in program.buffers]
    for index, array in zip(program.indices("input"), inputs, strict=True):
        memory[index][: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for dispatch in program.dispatches:
        function, printed = traced[id(dispatch.kernel)]
        # The printer drops an argument that only dead loads use; the interpreter still runs them.
        views = {
            argument: np.zeros(evaluate(argument.nbytes, extents or {}), np.uint8)
            for argument in function.memories
            if argument.is_argument
        }
        flags = {}
        for argument, binding in zip(printed.memories, dispatch.bindings, strict=True):
            size = evaluate(argument.nbytes, extents or {})
            span = slice(binding.offset, binding.offset + size)
            views[argument] = memory[binding.buffer][span]
            flags[argument] = written[binding.buffer][span]
        pairs = zip(printed.scalars, dispatch.scalars, strict=True)
        scalars = {value: number for value, number in pairs if value.op == "leaf"}
        interpret(function, target, views, scalars, extents, flags)
    for index in program.indices("error"):
        if word := int(memory[index].view(np.int32)[0]):
            raise_error(program, word)
    outputs = []
    for index in program.indices("output"):
        buffer = program.buffers[index]
        size = int(np.prod(buffer.shape)) * buffer.dtype.itemsize
        assert written[index][:size].all(), f"output {buffer.name} is not fully written"
        outputs.append(memory[index][:size].view(buffer.dtype).reshape(buffer.shape))
    return outputs
