"""Builds a `Network` from a subgraph."""

from __future__ import annotations

from fusewright.frontends.tflite import operators  # noqa: F401
from fusewright.frontends.tflite.registry import bind
from fusewright.frontends.tflite.structure import ModelFile
from fusewright.graph.network import Network, Operator, TensorSpec


def build_network(file: ModelFile, index: int = 0) -> Network:
    subgraph = file.subgraphs[index]
    inputs, outputs = (
        tuple(
            TensorSpec(t.key, tuple(None if n < 0 else n for n in t.signature), t.dtype)
            for t in infos
        )
        for infos in (subgraph.inputs, subgraph.outputs)
    )
    steps = tuple(
        Operator(
            node.output.key,
            node.kind,
            tuple(info.key if info else "" for info in node.inputs),
            tuple(info.key for info in node.outputs),
            bind(node),
        )
        for node in subgraph.nodes
    )
    constants = {info.key: info.data for info in subgraph.tensors if info.data is not None}
    return Network(inputs, outputs, steps, constants)
