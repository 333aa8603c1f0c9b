"""A shader inside a graph: light primitives if it is elementwise, else a kernel of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.core.dtypes import DType, HostArray
from fusewright.core.errors import UnsupportedError
from fusewright.frontends.shader.describe import data_of, scalar_values
from fusewright.frontends.shader.frame import Frame, launch_threads, sizes_of
from fusewright.frontends.shader.pointwise import as_maps
from fusewright.frontends.shader.snippet import Snippet
from fusewright.frontends.shader.storage import Axes, Ported
from fusewright.frontends.shader.translate import translate
from fusewright.graph import ops
from fusewright.graph.tensor import Tensor
from fusewright.kernels import custom
from fusewright.kernels.custom import Kind, Port
from fusewright.lang.values import TRUE, Value, bitcast, const
from fusewright.lang.writer import Writer


def lower(
    snippet: Snippet,
    contents: Mapping[str, HostArray],
    inputs: Sequence[Tensor],
    outputs: Sequence[Kind],
    workload: tuple[int, ...] | None,
    words: Tensor,
) -> list[Tensor]:
    """`words` holds the bits of the uniforms, in the order of `scalar_values`."""
    tensors = {r.name: x for r, x in zip(snippet.named("input"), inputs, strict=True)}
    for resource in snippet.named("object") + snippet.named("parameter"):
        if resource.writable:
            raise UnsupportedError(
                f"a graph has no place for the writable object '{resource.name}': make it an output"
            )
        tensors[resource.name] = ops.constant(data_of(resource, contents))
    results = {r.name: kind for r, kind in zip(snippet.named("output"), outputs, strict=True)}
    shapes = {name: tuple(map(int, x.shape)) for name, x in tensors.items()}
    shapes |= {name: shape for name, (shape, _) in results.items()}
    extents = {name: snippet.resources[name].extents(shape) for name, shape in shapes.items()}
    sizes = snippet.sizes(extents, workload)
    uniforms = {name: position for position, name in enumerate(scalar_values(snippet, contents))}
    each = {name: words[position] for name, position in uniforms.items()}
    if (maps := as_maps(snippet, tensors, results, extents, sizes, each)) is not None:
        return maps

    def body(k: Writer, sources: Sequence[Port], sinks: Sequence[Port]) -> None:
        loaded = {name: sources[-1].load([position], TRUE) for name, position in uniforms.items()}

        def scalar(name: str, dtype: DType) -> Value:
            return const(sizes[name]) if name in sizes else bitcast(loaded[name], dtype)

        grids = {}
        ports = [*zip(tensors, sources, strict=False), *zip(results, sinks, strict=True)]
        for name, port in ports:
            axes = Axes.of(extents[name])
            size = sizes_of(snippet, name, axes, scalar)
            grids[name] = Ported(snippet.resources[name], size, axes, True, port)
        threads = launch_threads(k, snippet, scalar, snippet.workgroup_count(sizes, k.workgroup))
        translate(Frame(k, snippet, scalar, grids, threads))

    op = custom.Custom("shader", body, snippet.grouping, tuple(outputs))
    operands = [*tensors.values(), *[words] * bool(uniforms)]
    return custom.call(op, operands, complete=workload is None and snippet.stores_everything)
