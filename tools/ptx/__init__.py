"""Executes the PTX that the GPU kernels compile to, on a CPU. docs/internals/ptx-executor.md is its manual."""
