"""TFLite models: `file` parses one, `operators` lowers its nodes, `builder` joins the two."""

from __future__ import annotations

import os

from fusewright.frontends.tflite.builder import build_network
from fusewright.frontends.tflite.file import parse
from fusewright.graph.network import Network


def read(source: str | os.PathLike[str] | bytes) -> Network:
    """The model's main subgraph."""
    return build_network(parse(source))
