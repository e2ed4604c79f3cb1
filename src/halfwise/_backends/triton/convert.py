"""To and from float32. Triton's interpreter gets bfloat16 wrong, so that goes by integer operations."""

import triton
import triton.language as tl

# Of float64's 53 bits 13 stay: float16's 11, and two more, after which a second rounding is harmless.
_DROPPED_BITS = tl.constexpr((1 << 40) - 1)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Half becomes float32. Other types stay as they are."""
    if x.dtype == tl.bfloat16:
        result = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        result = x.to(tl.float32)
    else:
        result = x
    return result


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of `widen`, to nearest even."""
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        # A GPU's own NaN is all ones, which would round to −0.
        result = tl.where(x != x, (bits >> 16) | 0x40, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def rounded_to_odd(x: tl.tensor) -> tl.tensor:
    """float64 as float32, with a last bit that records whether any were lost, so `narrow` rounds once."""
    bits = x.to(tl.int64, bitcast=True)
    dropped = bits & _DROPPED_BITS
    sticky = (bits - dropped) | ((dropped + _DROPPED_BITS) & (_DROPPED_BITS + 1))
    return sticky.to(tl.float64, bitcast=True).to(tl.float32)
