"""Updating one tensor, of any layout, on any device."""

import hashlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.cpu import update as kernel
from .._backends.operands import check_memory
from .._backends.reference import update as reference
from .._backends.strides import is_dense, lie_alike, may_overlap_itself
from .._backends.update_rules import Numbers, Rule
from .._formats import HALF_DTYPES
from .._internals.interception import is_watched
from .._internals.subclasses import plain
from .._internals.tensors import is_in_memory, is_plain_cpu

_KERNEL_DTYPES = (*HALF_DTYPES, torch.float32)


def key_of(seed: int, step: int, place: int) -> int:
    """What a tensor's random bits at one step follow from."""
    return int.from_bytes(
        hashlib.blake2b(repr((seed, step, place)).encode(), digest_size=4).digest(), "little"
    )


def _is_sharded(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def local(x: Any, like: Any = None) -> Tensor:
    """This process's part of a tensor, sharded as `like` is. Call it without gradients."""
    if not _is_sharded(x):
        return plain(x)
    return (
        x if like is None or x.placements == like.placements else x.redistribute(placements=like.placements)
    ).to_local()


def is_half(x: Tensor) -> bool:
    """Whether it is a half tensor that can be updated here. Other subclasses have rules of their own."""
    return (
        x.dtype in HALF_DTYPES
        and (is_in_memory(own := local(x)) or type(own) in (Tensor, torch.nn.Parameter))
        and own.layout is torch.strided
        and not own.is_meta
    )


def update(
    rule: Rule, numbers: Numbers, key: int, weight: Tensor, source: Tensor, state: Sequence[Tensor] = ()
) -> None:
    """Change `weight` and `state` in place."""
    given = [local(weight), *(local(x, weight) for x in (source, *state))]
    first = given[0]
    for x in given:
        if (x.shape, x.device) != (first.shape, first.device):
            raise ValueError(
                f"halfwise: a weight of shape {list(first.shape)} on {first.device} cannot be updated with a "
                f"tensor of shape {list(x.shape)} on {x.device}"
            )
    if not first.numel():
        return
    check_memory(*given)
    if not is_dense(first.shape, first.stride()):
        if may_overlap_itself(first.shape, first.stride()):
            raise ValueError(
                "halfwise: a weight whose elements share memory cannot be updated. Clone it first."
            )
        first = first.contiguous()
    alike = [
        x
        if lie_alike(x.shape, x.stride(), first.stride())
        else torch.empty_like(first, dtype=x.dtype).copy_(x)
        for x in (first, *given[1:])
    ]
    is_native = all(is_plain_cpu(x) and x.dtype in _KERNEL_DTYPES for x in alike) and not is_watched()
    (kernel if is_native else reference).update(rule, numbers, key, alike)
    for place, (x, copy) in enumerate(zip(given, alike, strict=True)):
        if x is not copy and place != 1:
            x.copy_(copy)
