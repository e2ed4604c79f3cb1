"""Convolutions under `enable()`: in one to three dimensions, transposed or not, and their gradients."""

from typing import Any

import torch

from .._backends.cpu import convolution
from .._internals.convolution import BACKWARD, FORWARD
from .overrides import take_over


def _forward(*arguments: Any) -> torch.Tensor | None:
    return convolution.forward(*arguments[:9])


take_over(FORWARD, _forward)
take_over(BACKWARD, convolution.backward)
