"""Autograd's nodes, and the state of the transforms around a call."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

# It serves one level of `torch.func`.
SingleLevelFunction: Any = _SingleLevelFunction
allow_single_level_function: Callable[[], Any] = enable_single_level_autograd_function
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
forward_ad_is_recording: Callable[[], bool] = torch._C._is_fwd_grad_enabled
forward_ad_recording: Callable[[bool], Any] = forward_ad._set_fwd_grad_enabled
inside_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
# Autograd numbers a thread's nodes as it makes them.
next_node_number = torch._C._autograd._get_sequence_nr
running_node = torch._C._current_autograd_node
running_pass: Callable[[], int] = torch._C._current_graph_task_id
# What `backward` and `grad` both call. It takes the roots, and then three other arguments and the inputs.
run_engine: Any = torch.autograd.graph._engine_run_backward
# Inside a backward pass, its `retain_graph`.
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def inside_forward_ad() -> bool:
    """Whether Python has opened a dual level. A compiled or exported graph opens its own in C++ alone."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or inside_func_transform()


def is_recording() -> bool:
    """Whether any call may now be differentiated."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor has a tangent. It takes a microsecond, and a dispatch mode sees an alias."""
    return torch._unpack_dual(tensor, 0)[1] is not None


def primal_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without its tangent. It names PyTorch's one dual level, which Python may think closed."""
    return forward_ad.unpack_dual(tensor, level=0).primal


def node_number(node: Any) -> int:
    return node._sequence_nr()


def node_of(start: Any) -> Any:
    """The node of a tensor or of a `GradientEdge`. A leaf has none."""
    with torch._C.DisableTorchFunction():
        return start.grad_fn if isinstance(start, torch.Tensor) else getattr(start, "node", None)


def first_node_number(start: Any) -> int:
    """The least number of a node that can lead to a tensor. A leaf's own node has the greatest of all."""
    node = node_of(start)
    return 0 if node is None or node_number(node) == 2**64 - 1 else node_number(node)


def leaf_dtype(node: Any) -> torch.dtype | None:
    """Of a leaf's node. Any node's `_input_metadata` would tell, but corrupts memory in PyTorch 2.10."""
    with torch._C.DisableTorchFunction():
        return node.variable.dtype if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def saved_number(node: Any, name: str) -> complex:
    return getattr(node, f"_saved_{name}")


def put_first(handle: Any) -> None:
    """Make a hook run before those that were registered earlier. PyTorch ignores `move_to_end`."""
    hooks = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)


def is_compiled() -> bool:
    """Whether compiled autograd takes backward passes."""
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def uncompiled() -> Any:
    """The block in which it does not."""
    return sys.modules["torch._dynamo.compiled_autograd"]._disable()


def may_get_half(node: Any) -> bool:
    """Whether a node's upstream gradients may be 16-bit. Older versions cannot be asked: see `leaf_dtype`."""
    return torch.__version__ < "2.13" or any(each.dtype.itemsize == 2 for each in node._input_metadata)


def tensors_marked_dirty(ctx: torch.autograd.function.FunctionCtx) -> tuple[torch.Tensor, ...]:
    """What a running `forward` has passed to `ctx.mark_dirty`."""
    return getattr(ctx, "dirty_tensors", None) or ()
