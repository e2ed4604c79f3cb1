"""Activations and their slopes on vectors of float32, in generated code.

Each keeps its relative accuracy in the tails, so that a result still rounds to the right half value there.
"""

import math
from collections.abc import Sequence

from ..activation_facts import DENSITY_AT_ZERO, FLAT_FROM, NORMAL_LIMIT, normal_tail_coefficients
from .jit import F32, I32, Value, fma, intrinsic, maximum, minimum, select

# Adding this rounds a float32 to an integer, which is then in its low bits.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def reduce_for_exp(x: Value) -> tuple[Value, Value]:
    """Integer n and small p with eˣ = 2ⁿ (1 + p). The series to r⁷ is within 2⁻²⁶ for |r| ≤ ln 2 / 2."""
    shifted = fma(x, math.log2(math.e), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    p = fma(r * r, polynomial(r, [1 / math.factorial(power) for power in range(2, 8)]), r)
    return shifted.reinterpret(I32) - x.like(_ROUNDER).reinterpret(I32), p


def power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).reinterpret(F32)


def _exp_of_negative(x: Value) -> Value:
    n, p = reduce_for_exp(maximum(x, -120.0))
    # In two steps, since 2ⁿ may be subnormal.
    return (p + 1.0) * power_of_two(n + 64) * 2.0**-64


def exp_without_subnormals(x: Value) -> Value:
    """eˣ for x ≤ 0, but 0 below 2⁻¹²⁶. On Intel's CPUs, a subnormal slows a product a hundredfold."""
    n, p = reduce_for_exp(maximum(x, -88.0))
    scale = power_of_two(n)
    return fma(p, scale, scale)


def log_of_normal(x: Value) -> Value:
    """log x for 2⁻¹²⁶ ≤ x < 2¹²⁶, or NaN.

    With x = 2ⁿ m and m within √2 of 1, log m = 2 atanh((m − 1) / (m + 1)).
    """
    biased = x.reinterpret(I32) - x.like(math.sqrt(0.5)).reinterpret(I32) + (127 << 23)
    n = (biased >> 23) - 127
    m = x * power_of_two(-n)
    s = (m - 1.0) / (m + 1.0)
    series = polynomial(s * s, [2 / power for power in range(1, 11, 2)])
    return fma(n.to(F32), _LN2_HIGH, fma(s, series, n.to(F32) * _LN2_LOW))


def _sigmoids(x: Value) -> tuple[Value, Value]:
    """sigmoid(x) and sigmoid(−x)."""
    small = _exp_of_negative(-intrinsic("fabs", x))
    above_half = 1.0 / (small + 1.0)
    below_half = small * above_half
    return select(x < 0.0, below_half, above_half), select(x < 0.0, above_half, below_half)


def _tanh(x: Value) -> Value:
    n, p = reduce_for_exp(maximum(intrinsic("fabs", x) * -2.0, -40.0))
    scale = power_of_two(n)
    exp_minus_one = fma(scale, p, scale - 1.0)
    return intrinsic("copysign", exp_minus_one / (exp_minus_one + 2.0), x)


def _normal(x: Value) -> tuple[Value, Value]:
    """The normal distribution function Φ(x), and its density."""
    size = minimum(intrinsic("fabs", x), NORMAL_LIMIT)
    gaussian = _exp_of_negative(size * size * -0.5)
    t = 1.0 / fma(size, 0.25, 1.0)
    tail = gaussian * (t * polynomial(t, normal_tail_coefficients()))
    return select(x < 0.0, tail, 1.0 - tail), gaussian * DENSITY_AT_ZERO


def activate(name: str, x: Value) -> Value:
    match name:
        case "relu":
            return maximum(x, 0.0)
        case "sigmoid":
            return _sigmoids(x)[0]
        case "tanh":
            return _tanh(x)
        case "silu":
            return x * _sigmoids(x)[0]
        case "gelu":
            return x * _normal(x)[0]
    return x


def _finite(kept: Value) -> Value:
    """A sum may overflow when it is kept in half, though its activation, taken in float32, is zero."""
    return minimum(maximum(kept, -FLAT_FROM), FLAT_FROM)


def times_slope(name: str, grad: Value, kept: Value) -> Value:
    """`grad` times the activation's derivative.

    `kept` is the input of gelu and silu, and the others' output.
    """
    match name:
        case "relu":
            return select(kept <= 0.0, 0.0, grad)
        case "sigmoid":
            return grad * (kept * (1.0 - kept))
        case "tanh":
            return grad * ((1.0 - kept) * (1.0 + kept))
        case "silu":
            rising, falling = _sigmoids(kept)
            return grad * (rising * fma(_finite(kept), falling, 1.0))
        case "gelu":
            distribution, density = _normal(kept)
            return grad * fma(_finite(kept), density, distribution)
    return grad
