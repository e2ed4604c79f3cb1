"""`enable()`: which of PyTorch's own calls go to which kernel."""

from . import attention, elementwise, lstm, products, special, widened  # noqa: F401  (each lists what it serves)
from .switch import disable, enable, is_enabled

__all__ = ["disable", "enable", "is_enabled"]
