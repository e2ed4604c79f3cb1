"""Half-precision matrix products: float32 sums over the whole of K, rounded once."""

from .launch import product
from .shapes import Form

__all__ = ["Form", "product"]
