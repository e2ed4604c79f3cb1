"""Between half bit patterns and float32. Widening is exact; narrowing rounds to nearest, ties to even."""

import torch

from ..isa import Isa
from .memory import Pointer
from .values import F16, F32, I16, I32, Value, select

_EXPONENT_BIAS_GAP = (127 - 15) << 23
_FLOAT32_INFINITY = 0x7F800000


def widen(bits: Value, dtype: torch.dtype, isa: Isa) -> Value:
    """16-bit patterns of `dtype` as float32."""
    if dtype is torch.bfloat16:
        return (bits.to(I32) << 16).reinterpret(F32)
    if isa.converts_float16:
        return bits.reinterpret(F16).to(F32)
    words = bits.to(I32)
    magnitude = words & 0x7FFF
    aligned = magnitude << 13
    subnormal = (magnitude.to(F32) * 2.0**-24).reinterpret(I32)
    finite = select(magnitude < 0x0400, subnormal, aligned + _EXPONENT_BIAS_GAP)
    unsigned = select(magnitude >= 0x7C00, aligned | _FLOAT32_INFINITY, finite)
    return (unsigned | ((words & 0x8000) << 16)).reinterpret(F32)


def narrow(floats: Value, dtype: torch.dtype, isa: Isa) -> Value:
    """float32 as 16-bit patterns of `dtype`."""
    words = floats.reinterpret(I32)
    if dtype is torch.bfloat16:
        return select(floats != floats, 0x7FC0, _drop_bits(words, 16)).to(I16)
    if isa.converts_float16:
        return floats.to(F16).reinterpret(I16)
    magnitude = words & 0x7FFFFFFF
    # Next to 0.5, float32 has float16's subnormal spacing, so the addition itself rounds.
    subnormal = (magnitude.reinterpret(F32) + 0.5).reinterpret(I32) - 0x3F000000
    normal = _drop_bits(magnitude - _EXPONENT_BIAS_GAP, 13)
    finite = select(magnitude < (127 - 14) << 23, subnormal, normal)
    special = select(magnitude > _FLOAT32_INFINITY, words.like(0x7E00), 0x7C00)
    unsigned = select(magnitude >= (127 + 16) << 23, special, finite)
    return (unsigned | ((words >> 16) & 0x8000)).to(I16)


def _drop_bits(words: Value, count: int) -> Value:
    """Shift right, rounding to nearest even. A carry out of the fraction rightly raises the exponent."""
    return (words + ((1 << count - 1) - 1) + ((words >> count) & 1)) >> count


def load_floats(source: Pointer, dtype: torch.dtype, isa: Isa, count: Value | None = None) -> Value:
    """One vector of float32 from half values in memory; with `count`, zeros after that many."""
    return widen(source.load(isa.lanes, count), dtype, isa)


def store_floats(
    target: Pointer, floats: Value, dtype: torch.dtype, isa: Isa, count: Value | None = None
) -> None:
    target.store(narrow(floats, dtype, isa), count)
