"""Layer, RMS, batch and group norm, forward and backward, with float32 statistics.

Each entry point takes an ATen operator's arguments, and returns None to leave the call to PyTorch.
"""
