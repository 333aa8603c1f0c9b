"""A GPU inference compiler and kernel toolkit."""
