"""Optimizers that train bfloat16 and float16 weights as well as float32 ones, by stochastic rounding."""

from ._average import lerp_
from ._optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "lerp_"]
