"""Reads ONNX files: `reader` checks a file and builds a network from the `operators` package."""

import onnx

from fusewright.frontends.onnx import operators
from fusewright.frontends.onnx.files import parse
from fusewright.frontends.onnx.reader import read
from fusewright.frontends.onnx.registry import LOWERINGS

__all__ = ["missing", "operators", "parse", "read", "supported"]

# The standard defines these by functions, but those use operators or types that are missing.
_UNUSABLE_DEFINITIONS = {"SequenceMap"}


def supported() -> list[str]:
    """The operators that models may use. One outside the default domain has its domain in front."""
    defined = {
        (schema.domain, schema.name)
        for schema in onnx.defs.get_all_schemas()
        if schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    }
    kinds = {*LOWERINGS, *defined, ("", "Constant")}
    names = {f"{domain}.{kind}" if domain else kind for domain, kind in kinds}
    return sorted(names - _UNUSABLE_DEFINITIONS)


def missing() -> list[str]:
    """The default domain's other operators."""
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return sorted(standard.difference(supported()))
