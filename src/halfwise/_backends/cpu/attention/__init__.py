"""Half-precision `scaled_dot_product_attention`."""

from .arguments import Attention
from .route import backward, checked, forward

__all__ = ["Attention", "backward", "checked", "forward"]
