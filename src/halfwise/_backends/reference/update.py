"""An optimizer's step with stochastic rounding, in plain PyTorch, a stretch of memory at a time."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from ..update_rules import MIXING, Functions, Numbers, Rule

_STRETCH = 1 << 20


def _sqrt(x: Tensor) -> Tensor:
    """PyTorch's float32 root on a CPU is not correctly rounded."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


_FUNCTIONS = Functions(_sqrt, torch.maximum, torch.where)


def random_bits(first: int, count: int, key: int, device: torch.device) -> Tensor:
    places = torch.arange(first, first + count, device=device)
    words = ((places >> 1) + key) & 0xFFFFFFFF
    for shift, factor in MIXING:
        words = ((words ^ (words >> shift)) * factor) & 0xFFFFFFFF
    return ((words >> (places & 1) * 16) & 0xFFFF).int()


def rounded(x: Tensor, dtype: torch.dtype, bits: Tensor) -> Tensor:
    """One of the two neighbours in `dtype`, each as likely as it is near."""
    if dtype is torch.bfloat16:
        chosen = ((x.view(torch.int32) + bits) & -0x10000).view(torch.float32)
    elif (
        dtype is torch.float16
    ):  # moved by the least normal number, a subnormal one has that number's spacing
        least = torch.finfo(dtype).tiny
        offset = ((x.abs() < least) * least).float().copysign(x)
        chosen = (((x + offset).view(torch.int32) + (bits >> 3)) & -0x2000).view(torch.float32) - offset
    else:
        return x
    return x.where(x.isnan(), chosen)


def update(rule: Rule, numbers: Numbers, key: int, tensors: Sequence[Tensor]) -> None:
    """The weight, the source and the state have one shape and strides, without gaps."""
    numbers = Numbers._make(array("f", numbers))
    flat = [x.detach().as_strided((x.numel(),), (1,)) for x in tensors]
    for first in range(0, len(flat[0]), _STRETCH):
        weight, source, *state = (x[first : first + _STRETCH] for x in flat)
        results = rule(numbers, _FUNCTIONS, *(x.float() for x in (weight, source, *state)))
        bits = random_bits(first, len(weight), key, weight.device)
        for target, result in zip((weight, *state), results, strict=True):
            target.copy_(rounded(result, target.dtype, bits))
