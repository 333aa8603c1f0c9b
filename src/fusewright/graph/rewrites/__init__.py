"""Rewrites: the same results from fewer, larger primitives. Each pass visits a tensor once."""

from fusewright.graph.rewrites.composites import recognise_attention, recognise_functions
from fusewright.graph.rewrites.engine import Rewriter
from fusewright.graph.rewrites.layout import open_group_norms, settle_views, sink_transposes
from fusewright.graph.rewrites.products import fold_norm_scales, fold_scales, merge_siblings
from fusewright.graph.rewrites.slices import drop_unused_rows
from fusewright.graph.rewrites.windows import fold_padding, recognise_dilation
from fusewright.graph.tensor import Graph

__all__ = ["optimize"]

_PASSES = (
    recognise_functions,
    recognise_attention,
    recognise_dilation,
    open_group_norms,
    sink_transposes,
    settle_views,
    fold_padding,
    fold_scales,
    fold_norm_scales,
    fold_scales,
    merge_siblings,
    drop_unused_rows,
)


def optimize(graph: Graph) -> Graph:
    """An equivalent graph with the same inputs. The given one is left as it is."""
    rewriter = Rewriter(graph)
    for rewrite in _PASSES:
        rewrite(rewriter)
    return rewriter.finish()
