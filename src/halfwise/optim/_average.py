"""A moving average of weights."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from .._backends.update_rules import Numbers, Rule
from .._stepping.tensors import is_half, key_of, prepare

# So that an average's bits are not those of an optimizer at the same step.
_SEED = -1


@torch.no_grad()
def lerp_(
    tensors: Iterable[Tensor], ends: Iterable[Tensor], weight: float | Tensor, *, step: int | Tensor
) -> None:
    """Move each tensor by `weight` of the way to its end, in place, and round half ones without bias.

    `step` decides the random bits, so give another at each call. Tensors of integers become their ends.
    Raises `ValueError`, with nothing changed, unless the two lists have the same shapes and devices.
    """
    if isinstance(tensors, Tensor) or isinstance(ends, Tensor):
        raise TypeError("halfwise: lerp_ takes lists of tensors. Put a single one in a list.")
    tensors, ends = list(tensors), list(ends)
    if len(tensors) != len(ends):
        raise ValueError(f"halfwise: lerp_ got {len(tensors)} tensors, but {len(ends)} ends")
    for place, (x, end) in enumerate(zip(tensors, ends, strict=True)):
        if (x.shape, x.device) != (end.shape, end.device):
            raise ValueError(
                f"halfwise: lerp_'s tensors[{place}] has shape {list(x.shape)} on {x.device}, but its end "
                f"has shape {list(end.shape)} on {end.device}"
            )
    share, step = float(weight), int(step)
    updates = [
        prepare(Rule("lerp"), Numbers(share), key_of(_SEED, step, place), x, end)
        if is_half(x)
        else partial(_move, x, end, share)
        for place, (x, end) in enumerate(zip(tensors, ends, strict=True))
    ]
    for update in updates:
        update()


def _move(x: Tensor, end: Tensor, share: float) -> None:
    if x.is_floating_point() or x.is_complex():
        x.lerp_(end.to(x.dtype), share)
    else:
        x.copy_(end)
