"""From a call's shapes and settings to a convolution. Whatever is not plainly valid gets None."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...strides import Sizes, channels_last_strides, contiguous_strides
from ..isa import Isa

# Beyond this, PyTorch has limits of its own, and an offset could overflow.
_LARGEST_SETTING = 1 << 24


class Strided(NamedTuple):
    shape: Sizes
    strides: Sizes


class Target(NamedTuple):
    """What a plan is made for."""

    dtype: torch.dtype
    isa: Isa
    threads: int


class Settings(NamedTuple):
    """As `torch.convolution` takes them."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int


def describe(input: Sizes, weight: Sizes, given: Settings) -> tuple[Sizes, Settings] | None:
    """The output's shape, and the settings with a value for each dimension."""
    rank, groups = len(input) - 2, given.groups
    if rank not in (1, 2, 3) or len(weight) != len(input) or 0 in input or 0 in weight:
        return None
    lists = (given.stride, given.padding, given.dilation, given.output_padding)
    stride, padding, dilation, extra = (values * rank if len(values) == 1 else values for values in lists)
    if not all(_fit(*pair, rank) for pair in ((stride, 1), (padding, 0), (dilation, 1), (extra, 0))):
        return None
    if groups < 1 or weight[0] % groups:
        return None
    if input[1] != (weight[0] if given.transposed else weight[1] * groups):
        return None
    if any(extra[i] >= (max(stride[i], dilation[i]) if given.transposed else 1) for i in range(rank)):
        return None
    settings = Settings(stride, padding, dilation, given.transposed, extra, groups)
    shape = output_shape(input, weight, settings)
    return (shape, settings) if min(shape) >= 1 else None


def output_shape(input: Sizes, weight: Sizes, settings: Settings) -> Sizes:
    """The input's sizes may be symbolic."""
    stride, padding, dilation, transposed, extra, groups = settings
    sizes = []
    for i, (size, taps) in enumerate(zip(input[2:], weight[2:], strict=True)):
        span = (taps - 1) * dilation[i] + 1
        if transposed:
            sizes.append((size - 1) * stride[i] + span - 2 * padding[i] + extra[i])
        else:
            sizes.append((size + 2 * padding[i] - span) // stride[i] + 1)
    return (input[0], weight[1] * groups if transposed else weight[0], *sizes)


def _fit(values: Sequence[int], least: int, rank: int) -> bool:
    return len(values) == rank and all(least <= value <= _LARGEST_SETTING for value in values)


def dense(shape: Sizes, channels_last: bool) -> Strided:
    return Strided(shape, (channels_last_strides if channels_last else contiguous_strides)(shape))
