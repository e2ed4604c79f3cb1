"""Autocast for custom autograd functions and custom operators."""

from halfwise.amp._operators import register_autocast

__all__ = ["register_autocast"]
