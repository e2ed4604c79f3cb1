"""Autocast's dispatch keys, and what PyTorch knows of operators and contexts but does not publish."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

__all__ = [
    "BUILT_IN_DEVICE_TYPES",
    "DISPATCH_KEYS",
    "CustomOpDef",
    "OpOverload",
    "OpOverloadPacket",
    "TensorArgument",
    "has_kernel",
    "out_of_tree_device_type",
    "overload_of",
    "skip_autocast_keys",
    "tensor_arguments",
    "tensors_marked_dirty",
]

_OUT_OF_TREE_NAMES = ("privateuseone", torch._C._get_privateuse1_backend_name())

BUILT_IN_DEVICE_TYPES: tuple[str, ...] = tuple(
    name for name in torch._C._autocast_supported_devices() if name not in _OUT_OF_TREE_NAMES
)

# By name, because the `DispatchKey` enum lacks some of them.
DISPATCH_KEYS: tuple[str, ...] = (
    *(f"Autocast{name.upper()}" for name in BUILT_IN_DEVICE_TYPES),
    "AutocastPrivateUse1",
)


def _autocast_key_set() -> torch._C.DispatchKeySet:
    first, *others = (torch._C._dispatch_key_parse(name) for name in DISPATCH_KEYS)
    keys = torch._C.DispatchKeySet(first)
    for key in others:
        keys = keys | torch._C.DispatchKeySet(key)
    return keys


_KEY_SET = _autocast_key_set()


def out_of_tree_device_type() -> str:
    """The name of the one backend that an extension may add. It can change after import."""
    return torch._C._get_privateuse1_backend_name()


def skip_autocast_keys() -> AbstractContextManager[None]:
    """Autocast off on every device, at a small part of `torch.autocast`'s cost. For kernels only."""
    return torch._C._ExcludeDispatchKeyGuard(_KEY_SET)


def overload_of(definition: CustomOpDef) -> OpOverload:
    return definition._opoverload


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch._C._dispatch_key_parse(key))


def tensors_marked_dirty(ctx: torch.autograd.function.FunctionCtx) -> tuple[torch.Tensor, ...]:
    """What a running `forward` has passed to `ctx.mark_dirty`."""
    return getattr(ctx, "dirty_tensors", None) or ()


class TensorArgument(NamedTuple):
    """An argument of type `Tensor`, `Tensor?`, `Tensor[]`, `Tensor?[]` or the like."""

    position: int
    name: str
    keyword_only: bool
    mutated: bool


def tensor_arguments(op: OpOverload) -> list[TensorArgument]:
    return [
        TensorArgument(
            position,
            argument.name,
            argument.kwarg_only,
            mutated=argument.alias_info is not None and argument.alias_info.is_write,
        )
        for position, argument in enumerate(op._schema.arguments)
        if "Tensor" in str(argument.type)
    ]
