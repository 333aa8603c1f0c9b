"""Importing this package fills the registry."""

from fusewright.frontends.tflite.operators import arithmetic, layers, movement, reductions

__all__ = ["arithmetic", "layers", "movement", "reductions"]
