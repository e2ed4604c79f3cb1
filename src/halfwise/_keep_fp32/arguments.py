"""Casting a module's arguments, so that what it writes into them still reaches its caller."""

from typing import Any

import torch

from .._containers import enter, items_of, rebuild, tensors_in
from .._formats import HALF_DTYPES
from .._internals.tensors import times_changed

_MUTABLE = (list, dict)


class ArgumentCasts:
    """Casts one call's arguments, and writes back what the call changes, as in a cache."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._sources = HALF_DTYPES if dtype is torch.float32 else (torch.float32,)
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, int | None]] = []
        self._containers: list[tuple[Any, Any, list[Any], list[Any]]] = []

    def cast(self, value: Any, enclosing: tuple[Any, ...] = ()) -> Any:
        if not any(tensor.dtype in self._sources for tensor in tensors_in(value, enclosing)):
            return value
        if isinstance(value, torch.Tensor):
            return self._cast_tensor(value)
        enclosing, items = enter(value, enclosing), items_of(value)
        converted = [self.cast(item, enclosing) for item in items]
        copy = rebuild(value, converted)
        if isinstance(value, _MUTABLE):
            self._containers.append((value, copy, items, converted))
        return copy

    def _cast_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        for original, copy, _ in self._tensors:
            if original is tensor:
                return copy
        version: int | None
        if torch.compiler.is_compiling():
            copy, version = tensor.to(self._dtype), 0
        elif torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # an inference tensor counts no changes
                copy = tensor.to(self._dtype)
            version = times_changed(copy)
        else:
            copy = tensor.to(self._dtype)
            version = times_changed(copy)
        self._tensors.append((tensor, copy, version))
        return copy

    def write_back(self) -> None:
        if not torch.compiler.is_compiling():
            for tensor, copy, version in self._tensors:
                if times_changed(copy) != version:
                    tensor.copy_(copy)
        for container, copy, items, converted in self._containers:
            now = items_of(copy)
            same_keys = isinstance(container, list) or list(container) == list(copy)
            if (
                same_keys
                and len(now) == len(converted)
                and all(a is b for a, b in zip(now, converted, strict=True))
            ):
                continue
            returned = [_original(item, items, converted) for item in now]
            container.clear()
            if isinstance(container, list):
                container.extend(returned)
            else:
                for key, item in zip(copy, returned, strict=True):
                    container[key] = item


def _original(item: Any, originals: list[Any], converted: list[Any]) -> Any:
    for original, copy in zip(originals, converted, strict=True):
        if item is copy:
            return original
    return item
