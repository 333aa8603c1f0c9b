"""Running networks: tracing them into segments, compiling those, and keeping the results."""
