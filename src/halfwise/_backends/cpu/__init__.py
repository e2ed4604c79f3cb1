"""SIMD kernels for CPUs, generated as LLVM IR and compiled on first use."""
