"""The facts of each floating-point format, its spacing, and rounding to it once from float64."""

from dataclasses import dataclass

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)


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
