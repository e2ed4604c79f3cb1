"""Half-precision `scaled_dot_product_attention`."""

from .route import backward, forward

__all__ = ["backward", "forward"]
