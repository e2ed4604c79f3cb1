"""Finding and replacing the tensors in any nest of containers, dataclasses and plain objects."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

_Nest = TypeVar("_Nest")


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor) or callable(value) or inspect.ismodule(value):
        return
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif hasattr(value, "__dict__"):
        yield from ((f".{name}", item) for name, item in vars(value).items())
    elif dataclasses.is_dataclass(value):
        yield from ((f".{each.name}", getattr(value, each.name, None)) for each in dataclasses.fields(value))


def walk(value: Any, path: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything in `value`, with its path."""
    if id(value) not in ancestors:
        yield path, value
        for step, child in _children(value):
            yield from walk(child, path + step, (*ancestors, id(value)))


def tensors_in(value: Any, path: str = "") -> dict[str, Tensor]:
    return {name: item for name, item in walk(value, path) if isinstance(item, Tensor)}


def copied(value: _Nest, convert: Callable[[str, Tensor], Tensor]) -> _Nest:
    """A copy that the target may change. Objects without tensors are shared, unless they are containers."""
    replacements: dict[int, Any] = {}
    for path, item in walk(value):
        if id(item) in replacements:
            continue
        if isinstance(item, Tensor):
            replacements[id(item)] = convert(path, item)
        elif not isinstance(item, dict | list | tuple | set | torch.Generator) and not tensors_in(item):
            replacements[id(item)] = item
    return copy.deepcopy(value, replacements)
