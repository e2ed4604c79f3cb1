"""Finding the tensors among a call's arguments, and rebuilding the containers that hold them.

Dynamo can trace all of this. `enclosing` holds the containers above a value, by which a cycle is noticed.
"""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_COLLECTIONS = (list, tuple, set, frozenset)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, (type, torch.nn.Module))


def _field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]


def items_of(value: Any) -> list[Any]:
    """What a container holds. Modules, iterators and other objects are opaque."""
    if isinstance(value, (*_COLLECTIONS, deque)):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if _is_record(value):
        return [getattr(value, name) for name in _field_names(value)]
    return []


def enter(value: Any, enclosing: tuple[Any, ...]) -> tuple[Any, ...]:
    """Remember the containers above an item: one may point back at its parent."""
    return (*enclosing, value) if _is_tracked(value) else enclosing


def _is_tracked(value: Any) -> bool:
    # Dynamo cannot compare every kind of container by identity.
    return _is_record(value) or not torch.compiler.is_compiling()


def tensors_in(
    value: Any, enclosing: tuple[Any, ...] = (), contents: Callable[[Any], list[Any]] = items_of
) -> list[Tensor]:
    """The tensors at any depth. `contents` says what a value holds."""
    if isinstance(value, Tensor):
        return [value]
    items = contents(value)
    if not items or (_is_tracked(value) and any(value is parent for parent in enclosing)):
        return []
    enclosing = enter(value, enclosing)
    return [tensor for item in items for tensor in tensors_in(item, enclosing, contents)]


def rebuild(container: Any, items: list[Any]) -> Any:
    """A container like the given one that holds `items`, which are in the order of `items_of`."""
    kind = type(container)
    if isinstance(container, tuple) and hasattr(kind, "_fields"):
        return kind(*items)
    if isinstance(container, deque):
        return kind(items, container.maxlen)
    # PyTorch's return types are structure sequences, which only their own constructor can make.
    if kind in _COLLECTIONS or hasattr(kind, "n_sequence_fields"):
        return kind(items)
    if isinstance(container, _COLLECTIONS):
        return _rebuild_subclass(container, items)
    if isinstance(container, Mapping):
        pairs = list(zip(container.keys(), items, strict=True))
        # A shallow copy of any other mapping may share its storage with the caller's.
        if kind is dict or not isinstance(container, (dict, UserDict)):
            return dict(pairs)
        mapping = copy.copy(container)
        for key, item in pairs:
            mapping[key] = item
        return mapping
    # Not `dataclasses.replace`, which runs `__post_init__` again and refuses some fields.
    record = object.__new__(kind)
    for name, item in [
        *getattr(container, "__dict__", {}).items(),
        *zip(_field_names(container), items, strict=True),
    ]:
        object.__setattr__(record, name, item)
    return record


def _rebuild_subclass(container: Any, items: list[Any]) -> Any:
    """Rebuild without the subclass's constructor, which may take anything and would reset its attributes."""
    base: Any = next(base for base in _COLLECTIONS if isinstance(container, base))
    rebuilt = base.__new__(type(container), items)
    if base in (list, set):
        base.__init__(rebuilt, items)
    for name, item in getattr(container, "__dict__", {}).items():
        object.__setattr__(rebuilt, name, item)
    return rebuilt
