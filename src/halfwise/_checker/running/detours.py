"""Going past a call that is known to refuse half, so that one check finds the faults beyond it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._containers import tensors_in
from ..._formats import HALF_DTYPES
from ..findings import Location
from . import sites

Detour = tuple[str, Location]  # an operator's or a function's name, and its line


def name_of_function(function: Any) -> str:
    return torch.overrides.resolve_name(function) or getattr(function, "__name__", "")


def in_float32(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The call on widened arguments, with its results rounded."""
    halves = [each for each in tensors_in((args, kwargs)) if each.dtype in HALF_DTYPES]
    widen = functools.partial(_cast, HALF_DTYPES, torch.float32)
    wide, named = widen(args), {name: widen(value) for name, value in kwargs.items()}
    result = function(*wide, **named)
    for given, copy in zip(tensors_in((args, kwargs)), tensors_in((wide, named)), strict=True):
        if copy is not given and any(copy is each for each in tensors_in([result])):  # it was written
            (given if given.shape == copy.shape else given.resize_(copy.shape)).copy_(copy)
            result = given if result is copy else result
    return _cast((torch.float32,), halves[0].dtype, result) if halves else result


def _cast(old: tuple[torch.dtype, ...], new: torch.dtype, value: Any) -> Any:
    if isinstance(value, list | tuple) and tensors_in(value):
        return type(value)([_cast(old, new, each) for each in value])
    if isinstance(value, Tensor):
        return value.to(new) if value.dtype in old else value
    return new if isinstance(value, torch.dtype) and value in old else value


class FunctionDetours(torch.overrides.TorchFunctionMode):
    """For the functions that refuse their arguments before they reach any operator."""

    def __init__(self, detours: frozenset[Detour], caller: Location) -> None:
        super().__init__()
        self._detours, self._caller = detours, caller
        self._owed: torch.dtype | None = None  # to the real values that come of a detour's complex result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
            is_back = self._owed and any(each.is_complex() for each in tensors_in(args))
            return _cast((torch.float32,), self._owed, result) if self._owed and is_back else result
        except Exception:
            if (name_of_function(func), sites.users_line(sites.stack()) or self._caller) not in self._detours:
                raise
        result = in_float32(func, args, kwargs or {})
        if any(each.is_complex() for each in tensors_in([result])):
            self._owed = next((each.dtype for each in tensors_in(args) if each.dtype in HALF_DTYPES), None)
        return result
