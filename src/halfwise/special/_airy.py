"""The Airy function Ai, with two derivatives."""

import functools
import math

import torch
from torch import Tensor

from ._series import even_and_odd_sums, from_scipy, piecewise

# Left of here, float64 leaves more than 2⁻⁴⁰ of error in the phase ζ = ⅔|x|^(3/2), and SciPy's with it.
_EXPANSION_BELOW = -256.0
_EXPANSION_TERMS = 6

# Ai and its derivatives have underflowed float64 by here. Much further on SciPy gives NaN.
_UNDERFLOWED = 200.0

_PHASE_BITS = 64
# The cube of a float64 has up to 3,072 bits before the point.
_CONSTANT_BITS = 3072 + 4 * _PHASE_BITS


def airy_ai(order: int, x: Tensor) -> Tensor:
    x = x.clamp(max=_UNDERFLOWED)
    if order == 2:
        return x * airy_ai(0, x)
    far = (x < _EXPANSION_BELOW) & x.isfinite()
    result = piecewise(x, far, lambda x: _oscillating(order, -x), lambda x: from_scipy("airy", x, order))
    # The slope swings ever wider, and so has no limit.
    return result.masked_fill(x.isinf(), math.nan if order else 0)


def _oscillating(order: int, size: Tensor) -> Tensor:
    """Ai or Ai' at −size."""
    coefficients = [1.0]
    for k in range(1, _EXPANSION_TERMS):
        coefficients.append(coefficients[-1] * (6 * k - 5) * (6 * k - 1) / (72 * k))
    if order:
        coefficients = [c * (1 + 6 * k) / (1 - 6 * k) for k, c in enumerate(coefficients)]
    even, odd = even_and_odd_sums(coefficients, 1.5 * size**-1.5)
    turns = torch.tensor([_turns(value) for value in size.tolist()], dtype=size.dtype, device=size.device)
    angle = 2 * math.pi * (turns - 1 / 8)
    if order:
        return (even * angle.sin() - odd * angle.cos()) * size**0.25 / math.sqrt(math.pi)
    return (even * angle.cos() + odd * angle.sin()) * size**-0.25 / math.sqrt(math.pi)


def _turns(size: float) -> float:
    """The fraction of ζ / 2π, which is √(size³ / 9π²), in integers that are as long as it takes."""
    numerator, denominator = size.as_integer_ratio()
    shift = _CONSTANT_BITS + 3 * (denominator.bit_length() - 1) - 2 * _PHASE_BITS
    turns = math.isqrt(numerator**3 * _inverse_of_nine_pi_squared() >> shift)
    return math.ldexp(turns % (1 << _PHASE_BITS), -_PHASE_BITS)


@functools.cache
def _inverse_of_nine_pi_squared() -> int:
    """Times 2^_CONSTANT_BITS. π comes from Machin's formula."""
    one = 1 << _CONSTANT_BITS

    def arccot(n: int) -> int:
        total, power, k = 0, one // n, 0
        while power:
            total += (-1) ** k * (power // (2 * k + 1))
            power, k = power // (n * n), k + 1
        return total

    pi = 16 * arccot(5) - 4 * arccot(239)
    return one**3 // (9 * pi * pi)
