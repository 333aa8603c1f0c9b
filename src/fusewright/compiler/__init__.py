"""From a graph to a `Program`: fusion, scheduling, tracing and memory planning."""

from fusewright.compiler.pipeline import Choice, compile_graph, unsupported

__all__ = ["Choice", "compile_graph", "unsupported"]
