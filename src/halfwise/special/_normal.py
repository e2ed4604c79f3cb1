"""erfcx, and the logarithm and the inverse of the normal distribution, with two derivatives each."""

import math

import torch
from torch import Tensor

from ._series import piecewise, power_series

# From here on, the first omitted term of erfcx's expansion is below 2⁻⁶⁰ of the sum, in each derivative.
_EXPANSION_FROM = 10.0
_EXPANSION = tuple(math.prod(0.5 - j for j in range(1, k + 1)) / math.sqrt(math.pi) for k in range(20))

# Left of here log Φ is a parabola to the last bit, and the terms of its curvature would underflow.
_PARABOLA_BELOW = -1e100


def erfcx(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return torch.special.erfcx(x)

    def by_recurrence(x: Tensor) -> Tensor:
        value = torch.special.erfcx(x)
        slope = 2 * x * value - 2 / math.sqrt(math.pi)
        return slope if order == 1 else 2 * (value + x * slope)

    # The recurrence's terms cancel to one part in x² for each order.
    return piecewise(
        x, x >= _EXPANSION_FROM, lambda x: power_series(x, _EXPANSION, -1, -2, order), by_recurrence
    )


def log_ndtr(order: int, x: Tensor) -> Tensor:
    return piecewise(x, x < 0, lambda x: _left_tail(order, x), lambda x: _right_tail(order, x))


def _left_tail(order: int, x: Tensor) -> Tensor:
    if order == 2:
        x = x.clamp(min=_PARABOLA_BELOW)
    argument = -x / math.sqrt(2)
    scaled = erfcx(0, argument)
    if order == 0:
        # x²/2 can be a tie between two half values, so it comes from x, exactly, and not from the argument.
        return (scaled / 2).log() - x * (x / 2)
    if order == 1:
        return math.sqrt(2 / math.pi) / scaled
    return erfcx(1, argument) / scaled.square() / math.sqrt(math.pi)


def _right_tail(order: int, x: Tensor) -> Tensor:
    tail = torch.erfc(x / math.sqrt(2)) / 2
    if order == 0:
        return torch.log1p(-tail)
    slope = (-x * x / 2).exp() / math.sqrt(2 * math.pi) / (1 - tail)
    return slope if order == 1 else (-slope * (x + slope)).masked_fill(x.isinf(), 0)


def ndtri(order: int, x: Tensor) -> Tensor:
    value = torch.special.ndtri(x)
    if order == 0:
        return value
    slope = math.sqrt(2 * math.pi) * (value * value / 2).exp()
    return slope if order == 1 else value * slope * slope
