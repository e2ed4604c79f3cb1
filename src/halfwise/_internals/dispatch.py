"""Dispatch keys, and the autograd function that serves one level of `torch.func`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

OpOverload = torch._ops.OpOverload
KeySet = torch._C.DispatchKeySet
SingleLevelFunction: Any = _SingleLevelFunction

# What tracing passes in place of an ordinary tensor.
TRACING_TENSOR_TYPES = (FakeTensor, FunctionalTensor)

AFTER_AUTOGRAD: Any = torch._C._after_autograd_keyset
AFTER_BACKEND_SELECT: Any = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

# `raw_repr()` of the keys that a BackendSelect kernel gets when every tensor is dense and on the CPU.
DENSE_CPU_KEYS: int = (KeySet(torch._C.DispatchKey.CPU).add(torch._C.DispatchKey.BackendSelect)).raw_repr()
# What is left of them below BackendSelect.
_CPU_KEY_SET: Any = KeySet(torch._C.DispatchKey.CPU)
CPU_KEYS: int = _CPU_KEY_SET.raw_repr()

# Below view tracking too: a result that is a view of a temporary could not be changed in place.
below_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast: Any = torch._C._DisableAutocast
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
inside_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


def inside_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def redispatcher(op: OpOverload) -> Callable[..., Any]:
    """`op.redispatch`, less one Python frame. It releases the GIL while the kernel runs."""
    return op._handle.redispatch_boxed


def hide_from_dynamo(function: Any) -> None:
    """For what PyTorch calls back.

    Where part of a compiled function runs eagerly, Dynamo compiles every Python frame that starts, and
    would go on into the planner and LLVM's bindings.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    code = (function.func if isinstance(function, functools.partial) else function).__code__
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def register_kernel(
    library: torch.library.Library, op: Any, kernel: Callable[..., Any], key: str, with_keyset: bool = False
) -> None:
    hide_from_dynamo(kernel)
    library.impl(op, kernel, key, with_keyset=with_keyset)


def cpu_kernel(op: OpOverload) -> Callable[..., Any]:
    """PyTorch's own kernel for dense CPU tensors, past every override."""
    return functools.partial(redispatcher(op), _CPU_KEY_SET)


def argument_defaults(op: OpOverload) -> tuple[Any, ...]:
    return tuple(argument.default_value for argument in op._schema.arguments)


def allow_single_level_function() -> Any:
    return enable_single_level_autograd_function()


def forward_ad_recording() -> Any:
    return forward_ad._set_fwd_grad_enabled(True)
