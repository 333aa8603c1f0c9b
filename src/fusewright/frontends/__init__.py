"""Readers that turn model files and shader text into graphs and kernels."""
