"""Half-precision `scaled_dot_product_attention`."""

from .arguments import Attention
from .route import backward, checked, forward, is_valid_half

__all__ = ["Attention", "backward", "checked", "forward", "is_valid_half"]
