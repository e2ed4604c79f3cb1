"""The facts of each floating-point format, its spacing, and rounding to it once from float64."""

from dataclasses import dataclass

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
# float32 holds every value of these, so a kernel converts and sums among them with one rounding.
FLOAT32_AND_HALF = frozenset((torch.float32, *HALF_DTYPES))
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# The 8-bit types that a product's weights may have. Both half dtypes hold every value of these.
BYTE_DTYPES = (torch.int8, *FLOAT8_DTYPES)


@dataclass(frozen=True)
class Format:
    """A binary format with subnormals and infinities."""

    precision: int  # significant bits, the hidden one included
    max_exponent: int  # the largest values lie in [2**max_exponent, 2**(max_exponent + 1))

    @property
    def min_exponent(self) -> int:
        return 1 - self.max_exponent


FORMATS = {
    torch.float16: Format(precision=11, max_exponent=15),
    torch.bfloat16: Format(precision=8, max_exponent=127),
    torch.float32: Format(precision=24, max_exponent=127),
    torch.float64: Format(precision=53, max_exponent=1023),
}


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` at each of the float64 `values`, as float64."""
    facts = FORMATS[dtype]
    exponents = ((values.view(torch.int64) >> 52) & 0x7FF) - 1023
    powers = exponents.clamp(facts.min_exponent, facts.max_exponent)
    return ((powers + 1023) << 52).view(torch.float64) * 2.0 ** (1 - facts.precision)


def round_once(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The float64 `values` rounded to nearest even. PyTorch's own cast to half rounds twice."""
    if dtype not in HALF_DTYPES:
        return values.to(dtype)
    spacing = ulp(values, dtype)
    return ((values / spacing).round() * spacing).to(dtype)


def round_to_bf32(values: torch.Tensor) -> torch.Tensor:
    """The float32 `values` rounded to nearest even at bfloat16's 8 bits, as float32."""
    return values.bfloat16().float()


def round_to_tf32(values: torch.Tensor) -> torch.Tensor:
    """The float32 `values` rounded to nearest even at TensorFloat-32's 11 bits, as float32."""
    bits = values.resolve_neg().view(torch.int32)
    # 13 bits go. Just under half of their range, and one more where the rest is odd, breaks ties to even.
    rounded = (bits >> 13).bitwise_and_(1).add_(bits).add_(0x0FFF).bitwise_and_(-0x2000).view(torch.float32)
    # A NaN's payload may carry into its sign, or vanish. A sum is the cheapest way to rule NaNs out.
    return torch.where(values.isnan(), values, rounded) if values.sum().isnan() else rounded


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
