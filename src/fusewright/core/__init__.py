"""What the compiler and the runtimes share: dtypes, extents, targets and programs."""
