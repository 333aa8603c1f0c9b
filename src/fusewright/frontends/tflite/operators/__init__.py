"""Importing this package fills the registry."""

from fusewright.frontends.tflite.operators import (  # noqa: F401
    arithmetic,
    integer_arithmetic,
    integer_layers,
    layers,
    movement,
    reductions,
    tables,
)
