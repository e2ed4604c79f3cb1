"""Half-precision convolutions and their gradients: float32 sums, rounded once, with no float32 copies."""

from .launch import backward, forward

__all__ = ["backward", "forward"]
