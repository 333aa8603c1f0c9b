"""The operators, by family. Importing a module registers its functions in `registry.LOWERINGS`."""

from fusewright.frontends.onnx.operators import (
    control,
    indexing,
    maps,
    movement,
    norms,
    products,
    quantised,
    reductions,
    resize,
    windows,
)

__all__ = [
    "control",
    "indexing",
    "maps",
    "movement",
    "norms",
    "products",
    "quantised",
    "reductions",
    "resize",
    "windows",
]
