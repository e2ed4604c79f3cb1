"""The elementwise functions of a fused kernel, in generated code. None calls a library.

Each is within a few ulps in float32 over its whole range, and gives a scalar the bits that it gives a lane.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..activations import activate, log_of_normal, polynomial, power_of_two, reduce_for_exp, times_slope
from ..jit import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    STORAGE_TYPES,
    Value,
    fma,
    intrinsic,
    maximum,
    minimum,
    select,
)

ELEMENTS = {1: I8, 2: I16, 4: I32, 8: I64}

# The first 208 bits of 1/π. A float32 times 26 of them is exact in float64.
_ONE_OVER_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28
_PIECES = [math.ldexp((_ONE_OVER_PI >> 208 - end) % (1 << 26), -end) for end in range(26, 209, 26)]


def widen(stored: Value, dtype: torch.dtype) -> Value:
    if dtype.is_floating_point:
        return STORAGE_TYPES[dtype].widen(stored)
    if dtype is torch.bool:
        return stored != 0
    return stored.sign_extended() if dtype.is_signed else stored.to(I64)


def narrow(value: Value, dtype: torch.dtype) -> Value:
    return (
        STORAGE_TYPES[dtype].narrow(value) if dtype.is_floating_point else value.to(ELEMENTS[dtype.itemsize])
    )


def cast(x: Value, dtype: torch.dtype) -> Value:
    """What a tensor of this dtype would hold."""
    if dtype is torch.bool:
        return x if x.element is I1 else x != 0
    if x.element is I1:
        x = x.to(I32 if dtype.is_floating_point else I64)
    if dtype.is_floating_point:
        x = x.to(F32)
    elif x.is_float:  # LLVM's conversion is undefined out of range
        x = select(_size(x) < 2.0**63, x, -(2.0**63)).to(I64)
    return widen(narrow(x, dtype), dtype)


def _size(x: Value) -> Value:
    return intrinsic("fabs", x) if x.is_float else select(x < 0, -x, x)


def _round(x: Value) -> Value:
    """To the nearest integer, ties to even. Without SSE4.1, LLVM's intrinsic would call libm."""
    whole_from = 2.0**52 if x.element is F64 else 2.0**23
    rounded = intrinsic("copysign", _size(x) + whole_from - whole_from, x)
    return select(_size(x) < whole_from, rounded, x)


def _floor(x: Value) -> Value:
    nearest = _round(x)
    return select(nearest > x, nearest - 1.0, nearest)


def _exp(x: Value) -> Value:
    n, p = reduce_for_exp(minimum(maximum(x, -104.0), 89.0))
    first = ((n + 256) >> 1) - 128  # 2ⁿ itself may be out of range
    scale = power_of_two(first)
    return fma(p, scale, scale) * power_of_two(n - first)


def _expm1(x: Value) -> Value:
    n, p = reduce_for_exp(x)
    scale = power_of_two(n)
    return select(x == 0.0, x, select(_size(x) < 4.0, fma(scale, p, scale - 1.0), _exp(x) - 1.0))


def _log(x: Value) -> Value:
    shift = select(x < 2.0**-100, x.like(32.0), select(x > 2.0**100, x.like(-32.0), 0.0))
    finite = fma(shift, -math.log(2), log_of_normal(x * power_of_two(shift.to(I32))))
    special = select(x == 0.0, -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), finite, special)


def _log1p(x: Value) -> Value:
    """The quotient makes up for what the sum has rounded away."""
    total = x + 1.0
    return select((total == 1.0) | (x == math.inf), x, _log(total) * (x / (total - 1.0)))


def _sine(x: Value, half_turns_ahead: float) -> Value:
    """sin π(x/π + half_turns_ahead). Whole turns drop out of each exact piece of x/π, however large x is."""
    wide = x.to(F64)
    parts = [part - _round(part) for part in (wide * (piece / 2) for piece in _PIECES)]  # in whole turns
    half_turns = _round(sum(parts, wide.like(half_turns_ahead / 2)) * 2.0)
    # Summed again from the nearest zero of the sine, so that a small remainder is exact.
    remainder = sum(parts, (half_turns_ahead - half_turns) * 0.5)
    is_odd = _round(half_turns * 0.5) * 2.0 != half_turns
    angle = select(is_odd, -remainder, remainder) * math.tau
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]
    return (angle * polynomial(angle * angle, series)).to(F32)


def _erf(x: Value) -> Value:
    series = [(-1) ** k * 2 / math.sqrt(math.pi) / (math.factorial(k) * (2 * k + 1)) for k in range(11)]
    far = -minimum(_size(x), 5.0) * math.sqrt(2)
    tail = activate("gelu", far) / far
    return select(
        _size(x) < 1.0, x * polynomial(x * x, series), intrinsic("copysign", fma(tail, -2.0, 1.0), x)
    )


def _extreme(beats: Callable[[Value, Value], Value], first: Value, second: Value) -> Value:
    """NaN wins, as in PyTorch."""
    if first.element is I1:  # as a signed number, True is −1
        return first | second if beats is operator.gt else first & second
    wins = beats(second, first)
    return select(wins | (second != second) if first.is_float else wins, second, first)


def _activation(name: str) -> dict[str, Callable[..., Value]]:
    return {name: functools.partial(activate, name), f"{name}_backward": functools.partial(times_slope, name)}


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": _size,
    "maximum": functools.partial(_extreme, operator.gt),
    "minimum": functools.partial(_extreme, operator.lt),
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda x: x ^ -1,
    "where": select,
    "round": _round,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: intrinsic("copysign", _floor(_size(x)), x),
    "sqrt": functools.partial(intrinsic, "sqrt"),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": lambda x: select(x == 0.0, x, _sine(x, 0.0)),
    "cos": lambda x: _sine(x, 0.5),
    "erf": _erf,
    **_activation("relu"),
    **_activation("sigmoid"),
    **_activation("tanh"),
    **_activation("silu"),
    **_activation("gelu"),
}
# Those that take many times as long as an addition.
COSTLY = frozenset(
    "sqrt exp expm1 log log1p sin cos erf sigmoid tanh silu gelu silu_backward gelu_backward".split()
)
