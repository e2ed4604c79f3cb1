"""The storage types: how a tensor's elements lie in memory, and become float32 in registers and back.

Widening is exact. Narrowing rounds to nearest, ties to even.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from llvmlite import ir

from .values import F16, F32, I8, I16, I32, Value, intrinsic, select, shuffle, target

_EXPONENT_BIAS_GAP = (127 - 15) << 23
_FLOAT32_INFINITY = 0x7F800000
# e4m3 has no infinity. What overflows becomes its largest number, or in older releases of PyTorch its NaN.
_E4M3_OVERFLOW = int(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).view(torch.uint8))


class StorageType(NamedTuple):
    element: ir.Type  # what is loaded and stored, and so the size
    widen: Callable[[Value], Value]
    narrow: Callable[[Value], Value]


def _widen_bfloat16(bits: Value) -> Value:
    return (bits.to(I32) << 16).reinterpret(F32)


def _narrow_bfloat16(floats: Value) -> Value:
    return select(floats != floats, 0x7FC0, _drop_bits(floats.reinterpret(I32), 16)).to(I16)


def widen_bfloat16_pairs(bits: Value) -> Value:
    """The even elements, and then the odd ones. In that order, widening moves nothing between lanes."""
    pairs = bits.reinterpret(I32)
    return shuffle(pairs << 16, range(bits.lanes or 0), pairs & -0x10000).reinterpret(F32)


def narrow_bfloat16_pairs(floats: Value) -> Value:
    """The inverse, for results of arithmetic, whose NaNs are quiet. It rounds all at once, in 16 bits."""
    half = (floats.lanes or 0) // 2
    even, odd = (floats.part(first, half).reinterpret(I32) for first in (0, half))
    upper = ((odd & -0x10000) | (even >> 16)).reinterpret(I16)
    lower = ((odd << 16) | (even & 0xFFFF)).reinterpret(I16)
    rounds_up = ((lower | (upper & 1)) ^ -0x8000) > 0
    # A NaN whose upper fraction is all ones must not carry.
    return intrinsic("ssub.sat", intrinsic("umin", upper, -2), select(rounds_up, upper.like(-1), 0))


def _widen_float16(bits: Value) -> Value:
    if target().converts_float16:
        return bits.reinterpret(F16).to(F32)
    words = bits.to(I32)
    magnitude = words & 0x7FFF
    aligned = magnitude << 13
    subnormal = (magnitude.to(F32) * 2.0**-24).reinterpret(I32)
    finite = select(magnitude < 0x0400, subnormal, aligned + _EXPONENT_BIAS_GAP)
    unsigned = select(magnitude >= 0x7C00, aligned | _FLOAT32_INFINITY, finite)
    return (unsigned | ((words & 0x8000) << 16)).reinterpret(F32)


def _narrow_float16(floats: Value) -> Value:
    if target().converts_float16:
        return floats.to(F16).reinterpret(I16)
    words = floats.reinterpret(I32)
    magnitude = words & 0x7FFFFFFF
    # Next to 0.5, float32 has float16's subnormal spacing, so the addition itself rounds.
    subnormal = (magnitude.reinterpret(F32) + 0.5).reinterpret(I32) - 0x3F000000
    normal = _drop_bits(magnitude - _EXPONENT_BIAS_GAP, 13)
    finite = select(magnitude < (127 - 14) << 23, subnormal, normal)
    special = select(magnitude > _FLOAT32_INFINITY, words.like(0x7E00), 0x7C00)
    unsigned = select(magnitude >= (127 + 16) << 23, special, finite)
    return (unsigned | ((words >> 16) & 0x8000)).to(I16)


def _widen_e5m2(bits: Value) -> Value:
    return _widen_float16(bits.to(I16) << 8)


def _widen_e4m3_over_256(bits: Value) -> Value:
    """By way of a float16 that is 256 times too small, and so has the same subnormals."""
    # Bit 14 is a second sign. It must be 0, but for NaN, whose seven ones alone carry into it.
    shifted = bits.sign_extended(I16) << 7
    return _widen_float16(shifted ^ ((shifted + 0x80) & 0x4000))


def _narrow_float8(floats: Value, scale: float, dropped: int, overflow: int) -> Value:
    """By way of the float16 of `floats` × `scale`, whose last `dropped` bits are then rounded away."""
    # Six bits, of which the last records whether any were lost, reach float16 exactly. So it rounds once.
    words, lost = floats.reinterpret(I32), (1 << 18) - 1
    odd = ((words | ((words & lost) + lost)) & ~lost).reinterpret(F32)
    bits = _narrow_float16(odd if scale == 1 else odd * scale)
    magnitude = bits & 0x7FFF
    unsigned = select(magnitude > 0x7C00, 0x7F, intrinsic("umin", _drop_bits(magnitude, dropped), overflow))
    return (unsigned | ((bits >> 8) & 0x80)).to(I8)


def _never_narrowed(floats: Value) -> Value:
    raise TypeError("kernels only read this type")


def _drop_bits(words: Value, count: int) -> Value:
    """Shift right, rounding to nearest even. A carry out of the fraction rightly raises the exponent."""
    return (words + ((1 << count - 1) - 1) + ((words >> count) & 1)) >> count


STORAGE_TYPES = {
    torch.bfloat16: StorageType(I16, _widen_bfloat16, _narrow_bfloat16),
    torch.float16: StorageType(I16, _widen_float16, _narrow_float16),
    torch.float32: StorageType(F32, lambda floats: floats, lambda floats: floats),
    torch.float8_e4m3fn: StorageType(
        I8,
        lambda bits: _widen_e4m3_over_256(bits) * 256.0,
        lambda floats: _narrow_float8(floats, 1 / 256, 7, _E4M3_OVERFLOW),
    ),
    torch.float8_e5m2: StorageType(I8, _widen_e5m2, lambda floats: _narrow_float8(floats, 1, 8, 0x7C)),
    torch.int8: StorageType(I8, lambda bits: bits.sign_extended(I32).to(F32), _never_narrowed),
}


def as_factor(dtype: torch.dtype) -> tuple[StorageType, float]:
    """The quickest way to read a product's operand, and what its sums must then be multiplied by."""
    if dtype is torch.float8_e4m3fn:
        return StorageType(I8, _widen_e4m3_over_256, _never_narrowed), 256.0
    return STORAGE_TYPES[dtype], 1.0
