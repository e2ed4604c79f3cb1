"""Sums that PyTorch's CPU kernels keep in half, where they stall. Here they are float32, and rounded once.

Each entry point takes an ATen operator's arguments, and returns None to leave the call to PyTorch.
"""
