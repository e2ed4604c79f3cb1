"""`enable()`: which of PyTorch's own calls go to which kernel. `table` lists them."""

from .switch import disable, enable, is_enabled

__all__ = ["disable", "enable", "is_enabled"]
