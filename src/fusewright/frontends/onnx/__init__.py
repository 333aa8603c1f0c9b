"""Reads ONNX files: `reader` checks a file and builds a network from the `operators` package."""

from fusewright.frontends.onnx import operators
from fusewright.frontends.onnx.files import parse
from fusewright.frontends.onnx.reader import read, to_network

__all__ = ["operators", "parse", "read", "to_network"]
