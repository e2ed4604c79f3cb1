"""Functions that PyTorch writes in Python, as several half operators. No ATen operator stands for the whole.

Each gets new code in the same function object. So a name that was imported earlier is served too, and what
knows the function by its identity, such as a subclass's `__torch_function__`, still does.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import has_torch_function

from .._formats import HALF_DTYPES
from .._internals.tensors import ORDINARY_TYPES
from . import hooks
from .whole import Widening


def replace_code(function: Any, serve: Callable[..., Any]) -> None:
    """Make a function call `serve(original, ...)`."""
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    # `inspect` and TorchScript follow `__wrapped__` to the signature and the source.
    functools.update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    function.__signature__, function.__wrapped__ = inspect.signature(original), original
    # How many arguments come before any `out`.
    vars(original)["before_out"] = [*function.__signature__.parameters, "out"].index("out")
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_serve": serve, "_original": original}
    function.__code__ = _replacement.__code__.replace(co_name=function.__name__)


def _replacement(*arguments: Any, _serve: Any, _original: Any, **keywords: Any) -> Any:
    """It runs with the globals of the function's module."""
    return _serve(_original, *arguments, **keywords)


def outside_autocast(*arguments: Any, **keywords: Any) -> bool:
    """Under autocast, some steps of a function give float32, and so does it."""
    return not torch.is_autocast_enabled("cpu")


def in_float32(widening: Widening) -> Callable[..., Any]:
    return functools.partial(_as_a_whole, widening)


def is_half(x: Any) -> bool:
    # A handler of `__torch_function__` sees the call as it was made, and then makes it again.
    return type(x) in ORDINARY_TYPES and not has_torch_function((x,)) and x.dtype in HALF_DTYPES and x.is_cpu


def _as_a_whole(widening: Widening, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    x = arguments[0] if arguments else keywords.get("input", keywords.get("A"))
    if is_half(x) and hooks.is_on(original):
        has_out = any(each is not None for each in (*arguments[original.before_out :], keywords.get("out")))
        result = None if has_out else widening.call(original, *arguments, **keywords)
        if result is not None:
            return result
    return original(*arguments, **keywords)


def made_in_float32(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    dtype = keywords.get("dtype") or torch.get_default_dtype()
    if dtype in HALF_DTYPES and hooks.is_on(original):
        wide = original(*arguments, **keywords | {"dtype": torch.float32, "requires_grad": False})
        if wide.is_cpu:
            return wide.to(dtype).requires_grad_() if keywords.get("requires_grad") else wide.to(dtype)
    return original(*arguments, **keywords)


class Group(NamedTuple):
    """Functions that are served alike."""

    owner: Any  # a module or a class
    names: str
    serve: Callable[..., Any] = in_float32(Widening(outside_autocast))

    def install(self) -> None:
        for name in self.names.split():
            replace_code(inspect.unwrap(getattr(self.owner, name)), self.serve)
