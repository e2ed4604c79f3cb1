"""Telling a plain eager call from one that something traces, transforms or watches."""

import torch

from . import dispatch

_Key = torch._C.DispatchKey
_ORDINARY_KEYS = (_Key.CPU, _Key.ADInplaceOrView, _Key.AutogradCPU, _Key.AutocastCPU)
_ORDINARY = dispatch.KeySet(_Key.CPU)
for _key in _ORDINARY_KEYS:
    _ORDINARY = _ORDINARY.add(_key)
_ORDINARY_BITS: int = _ORDINARY.raw_repr()


def is_plain_cpu(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values: it is dense, and not batched, lazily negated, fake or the like."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.is_cpu and not torch._C._dispatch_keys(tensor).raw_repr() & ~_ORDINARY_BITS


def keeps_graph() -> bool:
    """Inside a backward pass, its `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_watched() -> bool:
    """Whether anything needs to see this thread's work as operators."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)
        or torch._C._get_tracing_state() is not None
        or dispatch.inside_func_transform()
        or dispatch.inside_forward_ad()
    )
