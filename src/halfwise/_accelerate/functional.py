"""Functions that PyTorch writes in Python, as several half operators. No ATen operator stands for the whole.

Each gets new code in the same function object. So a name that was imported earlier is served too, and what
knows the function by its identity, such as a subclass's `__torch_function__`, still does.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._formats import HALF_DTYPES
from .._internals.tensors import ORDINARY_TYPES
from . import hooks, whole


def install(functions: Iterable[Any]) -> None:
    for function in functions:
        original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        # `inspect` and TorchScript follow `__wrapped__` to the signature and the source.
        functools.update_wrapper(original, function)
        del original.__wrapped__  # type: ignore[attr-defined]
        function.__wrapped__ = original
        function.__kwdefaults__ = {
            **(function.__kwdefaults__ or {}),
            "_serve": functools.partial(_serve, original),
        }
        function.__code__ = _replacement.__code__.replace(co_name=function.__name__)


def _replacement(*arguments: Any, _serve: Any, **keywords: Any) -> Any:
    """It runs with the globals of the function's module."""
    return _serve(*arguments, **keywords)


def _serve(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    x: Any = arguments[0] if arguments else keywords.get("input")
    # Under autocast, some of their steps give float32, and so do they.
    if (
        type(x) in ORDINARY_TYPES
        and x.dtype in HALF_DTYPES
        and x.is_cpu
        and not torch.is_autocast_enabled("cpu")
    ):
        is_served = "out" not in keywords and hooks.is_on(original)
        if (
            is_served
            and (result := whole.call(original, torch.float32, None, *arguments, **keywords)) is not None
        ):
            return result
    return original(*arguments, **keywords)
