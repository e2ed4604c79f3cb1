"""Serving an operator's `out` form by its functional one."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._backends.storage import check_storages
from .._internals import operators
from .._internals.operators import OpOverload
from .overrides import Server, take_over


def into(serve: Server, names: Sequence[str], *arguments: Any, **keywords: Any) -> Any:
    """An `out` of the wrong dtype or shape is left to PyTorch, for its error or warning."""
    outs = [keywords.pop(name) for name in names]
    if (served := serve(*arguments, **keywords)) is None:
        return None
    pairs = list(zip(outs, served if isinstance(served, tuple) else (served,), strict=True))
    for out, result in pairs:
        if out.dtype is not result.dtype or (out.numel() and out.shape != result.shape):
            return None
    check_storages(*outs)
    for out, result in pairs:
        (out if out.numel() else out.resize_as_(result, memory_format=torch.preserve_format)).copy_(result)
    return outs[0] if len(outs) == 1 else tuple(outs)


def take_over_with_out(op: OpOverload, out_form: OpOverload | None, serve: Server) -> None:
    """Only an `out` form with a kernel of its own is named. The others call `op`."""
    take_over(op, serve)
    if out_form is not None:
        take_over(out_form, functools.partial(into, serve, operators.out_names(out_form)))
