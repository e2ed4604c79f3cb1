"""Autocast's dispatch keys."""

import functools
from typing import Any

import torch

from .dispatch import key_set

_OUT_OF_TREE_NAMES = ("privateuseone", torch._C._get_privateuse1_backend_name())

BUILT_IN_DEVICE_TYPES: tuple[str, ...] = tuple(
    name for name in torch._C._autocast_supported_devices() if name not in _OUT_OF_TREE_NAMES
)

DISPATCH_KEYS: tuple[str, ...] = (
    *(f"Autocast{name.upper()}" for name in BUILT_IN_DEVICE_TYPES),
    "AutocastPrivateUse1",
)

# An autocast key that outranks AutocastCPU, and on which PyTorch has no kernels. No CPU tensor carries it,
# so kernels there run only in a thread that includes it, and real CPU autocast never pays for them.
SPARE_AUTOCAST_KEY = "AutocastIPU"
_SPARE = torch._C._dispatch_key_parse(SPARE_AUTOCAST_KEY)
_BELOW_SPARE = torch._C._dispatch_keyset_full_after(_SPARE)
_BOTH_AUTOCASTS = key_set(SPARE_AUTOCAST_KEY, "AutocastCPU")

# A context with autocast off on every device, at a small part of `torch.autocast`'s cost. For kernels only.
skip_autocast_keys = functools.partial(torch._C._ExcludeDispatchKeyGuard, key_set(*DISPATCH_KEYS))
# A context in which neither the spare key nor AutocastCPU is dispatched to.
skip_cpu_autocast = functools.partial(torch._C._ExcludeDispatchKeyGuard, _BOTH_AUTOCASTS)


def all_device_types() -> tuple[str, ...]:
    """Every device type that has autocast. An extension may add one, whose name can change after import."""
    return (*BUILT_IN_DEVICE_TYPES, torch._C._get_privateuse1_backend_name())


def uses_spare_autocast_key() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_SPARE)


def use_spare_autocast_key(used: bool) -> bool:
    """Switch the key for this thread and its backward passes. Returns the earlier setting."""
    before = uses_spare_autocast_key()
    if used != before:
        torch._C._dispatch_tls_set_dispatch_key_included(_SPARE, used)
        torch._C._dispatch_tls_set_dispatch_key_excluded(_SPARE, not used)
    return before


def below_spare_key(keys: Any) -> Any:
    """The higher keys go too. PyTorch's Python dispatcher may leave them in, and would start over."""
    return keys & _BELOW_SPARE


def below_cpu_autocast(keys: Any) -> Any:
    return (keys & _BELOW_SPARE) - _BOTH_AUTOCASTS
