"""The kernel language: traced values, statements and the writer that records them."""

# `values` and `affine` refer to each other, and must load in this order.
from fusewright.lang import values as values
