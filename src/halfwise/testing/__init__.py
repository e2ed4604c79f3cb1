"""Decorators and assertions for tests of reduced precision."""

from ._decorators import (
    bf32_is_not_fp32,
    bf32_off,
    bf32_on,
    bf32_on_and_off,
    reduced_f32_on_and_off,
    tf32_on_and_off,
)
from ._ulps import assert_within_ulps

__all__ = [
    "assert_within_ulps",
    "bf32_is_not_fp32",
    "bf32_off",
    "bf32_on",
    "bf32_on_and_off",
    "reduced_f32_on_and_off",
    "tf32_on_and_off",
]
