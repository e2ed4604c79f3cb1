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
    """Move each tensor part of the way towards its end, in place: `x += weight * (end - x)`.

    Use it for a moving average of weights. Half tensors are rounded stochastically, as in the optimizers, so
    small moves are not lost. An integer tensor is set to its end.

    Args:
        tensors: The tensors to change.
        ends: For each of them, a tensor of the same shape on the same device.
        weight: The share of the distance to move.
        step: Decides the random bits. Give a different one at each call.

    Raises:
        TypeError: `tensors` or `ends` is one tensor and not a list.
        ValueError: The lists differ in length, shapes or devices, or a half tensor's elements share memory.
            Nothing is changed.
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
