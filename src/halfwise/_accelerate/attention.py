"""`scaled_dot_product_attention` under `enable()`. With dropout, PyTorch computes it by `bmm` instead."""

from .._backends.cpu import attention
from .._internals.attention import BACKWARD, FORWARD
from .overrides import take_over

take_over(FORWARD, attention.forward)
take_over(BACKWARD, attention.backward)
