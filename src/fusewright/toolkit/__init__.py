"""The parts of `fw.Shader`, `fw.kernel` and `fw.fuse`."""
