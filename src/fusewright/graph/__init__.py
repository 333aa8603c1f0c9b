"""Graphs of primitives, the NumPy-like operations that build them, and their rewrites."""
