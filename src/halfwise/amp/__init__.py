"""Autocast for custom autograd functions and custom operators."""

from halfwise.amp._function import autocast_function
from halfwise.amp._methods import custom_bwd, custom_fwd
from halfwise.amp._operators import register_autocast

__all__ = ["autocast_function", "custom_bwd", "custom_fwd", "register_autocast"]
