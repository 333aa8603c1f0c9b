"""Kernel IR as source text.

A dialect is the module `dialects/<target.dialect>.py`. It offers `PRINTER`, a subclass of
`printer.Printer`, and `TARGET`, a typical `Target` for compiling with no device.
"""

from collections.abc import Mapping
from importlib import import_module

from fusewright.core.target import Target
from fusewright.dialects.printer import Printed
from fusewright.lang.ir import Function

__all__ = ["Printed", "print_kernel", "typical_target"]


def print_kernel(function: Function, target: Target, fixed: Mapping[str, int] = {}) -> Printed:
    """`fixed` gives the values of symbols, whose extents then print as literals."""
    dialect = import_module(f"fusewright.dialects.{target.dialect}")
    printed: Printed = dialect.PRINTER(function, target, fixed).print()
    return printed


def typical_target(dialect: str) -> Target:
    target: Target = import_module(f"fusewright.dialects.{dialect}").TARGET
    return target
