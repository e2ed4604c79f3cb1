"""The dispatch keys and operators on which the precision modes rest."""

from typing import Any

import torch
from torch._ops import OpOverload

# An autocast key that outranks AutocastCPU, and on which PyTorch has no kernels. No CPU tensor carries it,
# so kernels there run only in a thread that includes it, and real CPU autocast never pays for them.
SPARE_AUTOCAST_KEY = "AutocastIPU"

# Where `convolution` and every `conv*d` end, and the product of the fused transformer layers.
CONVOLUTION = "_convolution"
ACTIVATED_ADDMM = "_addmm_activation"

_SPARE = torch._C._dispatch_key_parse(SPARE_AUTOCAST_KEY)
_CPU_AUTOCAST = torch._C._dispatch_key_parse("AutocastCPU")
_BOTH_AUTOCASTS: Any = torch._C.DispatchKeySet(_SPARE) | torch._C.DispatchKeySet(_CPU_AUTOCAST)


def use_spare_autocast_key(used: bool) -> bool:
    """Switch the key for this thread and its backward passes. Returns the earlier setting."""
    before = torch._C._dispatch_tls_is_dispatch_key_included(_SPARE)
    if used != before:
        torch._C._dispatch_tls_set_dispatch_key_included(_SPARE, used)
        torch._C._dispatch_tls_set_dispatch_key_excluded(_SPARE, not used)
    return before


def below_cpu_autocast(keys: Any) -> Any:
    return keys - _BOTH_AUTOCASTS


def skip_cpu_autocast() -> Any:
    """A context in which neither the spare key nor AutocastCPU is dispatched to."""
    return torch._C._ExcludeDispatchKeyGuard(_BOTH_AUTOCASTS)


def aten_names_registered_for(key: str) -> set[str]:
    """Names such as `sum.dim_IntList`, of the ATen operators that have a kernel of their own on `key`."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def aten_operator(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]
