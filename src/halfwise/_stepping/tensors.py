"""Updating one tensor, of any layout, on any device."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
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

Update = Callable[[], None]
_ORDINARY = (Tensor, torch.nn.Parameter)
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
    if type(x) in _ORDINARY:
        return x
    if not _is_sharded(x):
        return plain(x)
    return (
        x if like is None or x.placements == like.placements else x.redistribute(placements=like.placements)
    ).to_local()


def is_half(x: Tensor) -> bool:
    """Whether it is a half tensor that can be updated here. Other subclasses have rules of their own."""
    return (
        x.dtype in HALF_DTYPES
        and (type(own := local(x)) in _ORDINARY or is_in_memory(own))
        and own.layout is torch.strided
        and not own.is_meta
    )


def prepare(
    rule: Rule, numbers: Numbers, key: int, weight: Tensor, source: Tensor, state: Sequence[Tensor] = ()
) -> Update:
    """Check the tensors, and return the call that changes `weight` and `state` in place.

    Prepare all of a step's before making any. An error then changes nothing, and this Python runs from
    caches that no update has flushed, which makes it four times as fast.
    """
    given = [local(weight), *(local(x, weight) for x in (source, *state))]
    first = given[0]
    for x in given:
        if (x.shape, x.device) != (first.shape, first.device):
            raise ValueError(
                f"halfwise: a weight of shape {list(first.shape)} on {first.device} cannot be updated with a "
                f"tensor of shape {list(x.shape)} on {x.device}"
            )
    shape, strides = first.shape, first.stride()
    if not first.numel():
        return lambda: None
    if is_dense(shape, strides) and all(
        x.stride() == strides or lie_alike(shape, x.stride(), strides) for x in given
    ):
        return _prepare_alike(rule, numbers, key, given)
    check_memory(*given)
    if may_overlap_itself(shape, strides):
        raise ValueError("halfwise: a weight whose elements share memory cannot be updated. Clone it first.")
    return partial(_update_copies, rule, numbers, key, given)


def _prepare_alike(rule: Rule, numbers: Numbers, key: int, tensors: list[Tensor]) -> Update:
    if all(is_plain_cpu(x) and x.dtype in _KERNEL_DTYPES for x in tensors) and not is_watched():
        return kernel.prepare(rule, numbers, key, tensors)
    check_memory(*tensors)
    return partial(reference.update, rule, numbers, key, tensors)


def _update_copies(rule: Rule, numbers: Numbers, key: int, given: list[Tensor]) -> None:
    first = given[0] if is_dense(given[0].shape, given[0].stride()) else given[0].contiguous()
    alike = [
        x
        if lie_alike(x.shape, x.stride(), first.stride())
        else torch.empty_like(first, dtype=x.dtype).copy_(x)
        for x in (first, *given[1:])
    ]
    _prepare_alike(rule, numbers, key, alike)()
    for place, (x, copy) in enumerate(zip(given, alike, strict=True)):
        if x is not copy and place != 1:
            x.copy_(copy)
