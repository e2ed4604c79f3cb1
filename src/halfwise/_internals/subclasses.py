"""Seeing past a subclass's Python methods, as PyTorch's own kernels do.

A subclass may override `shape`, `stride` or `data_ptr`, from which our kernels work out addresses. They get
a plain alias instead. One with `__torch_dispatch__` is left alone: its memory is never ours to read.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .tensors import is_in_memory

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype)

# Takes the arguments' types. It runs no Python, so every call can afford it.
are_plain = frozenset(_PLAIN_TYPES).issuperset
# The same for an operator whose lists hold no tensors.
are_plain_or_lists = frozenset((*_PLAIN_TYPES, list)).issuperset


def plain(argument: Any) -> Any:
    """A subclass tensor as a plain alias, through which gradients flow. Anything else is unchanged."""
    if isinstance(argument, list):
        return all_plain(argument)
    if type(argument) in _PLAIN_TYPES or not is_in_memory(argument):
        return argument
    with torch._C.DisableTorchFunction():
        return torch.Tensor.as_subclass(argument, torch.Tensor)


def all_plain(arguments: Sequence[Any]) -> Sequence[Any]:
    return arguments if are_plain(map(type, arguments)) else list(map(plain, arguments))


def call_plainly(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a function on plain aliases. It may write its arguments, resize keywords, and return either."""
    aliases, named = all_plain(arguments), {name: plain(value) for name, value in keywords.items()}
    result = function(*aliases, **named)
    with torch._C.DisableTorchFunction():
        for alias, original in zip(named.values(), keywords.values(), strict=True):
            if alias is not original and is_in_memory(alias) and alias.size() != torch.Tensor.size(original):
                torch.Tensor.set_(original, alias)
    originals = dict(zip(map(id, (*aliases, *named.values())), (*arguments, *keywords.values()), strict=True))
    if isinstance(result, tuple):
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result)
