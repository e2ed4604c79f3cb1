"""Triton kernels for CUDA and ROCm. The modules that hold them import Triton, so ask `serves` first."""

from .availability import serves

__all__ = ["serves"]
