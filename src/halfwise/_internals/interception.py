"""Watching every operator call: dispatch modes, schemas, autograd's nodes and a module's own tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

CAST = torch.ops.aten._to_copy.default
ITEM = torch.ops.aten._local_scalar_dense.default
# Views in all but their schemas.
UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")

MODULE_CALL = torch.nn.Module._call_impl.__code__

# Autograd numbers a thread's nodes as it makes them.
next_node_number = torch._C._autograd._get_sequence_nr
running_node = torch._C._current_autograd_node

_CPU_AUTOCAST = torch._C.DispatchKey.AutocastCPU


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The wrapper that does it would import Dynamo, which takes seconds."""
        return False


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_view(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_arguments(op: OpOverload) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are simply those in its storage."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
    )


@contextmanager
def callers_autocast() -> Iterator[None]:
    """A dispatch mode runs with autocast off. Without one, it would be on inside a custom operator."""
    with torch.overrides.enable_reentrant_dispatch():
        excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(_CPU_AUTOCAST)
    before = torch._C._dispatch_tls_is_dispatch_key_excluded(_CPU_AUTOCAST)
    torch._C._dispatch_tls_set_dispatch_key_excluded(_CPU_AUTOCAST, excluded)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_excluded(_CPU_AUTOCAST, before)


def tensor_tables(module: torch.nn.Module) -> list[Any]:
    """Where a module keeps its tensors. Writing there runs none of the hooks that `setattr` would."""
    return [module._parameters, module._buffers, vars(module)]
