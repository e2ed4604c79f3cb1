"""torchao's weight-only layers under `enable()`.

Their own code makes a wide copy of the weight at each call, and with int8 its sums can overflow float16.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .._formats import HALF_DTYPES
from .._internals import torchao
from .._internals.interception import is_watched
from .._internals.tensors import is_plain_cpu
from .._ops.scaled_linear import scaled_linear
from . import hooks

_is_installed = False


def install() -> None:
    """Serve them, if torchao has been imported. Each 8-bit cast asks again, and quantizing makes one."""
    global _is_installed
    if not _is_installed and (tables := torchao.handler_tables()):
        _is_installed = True
        for table in tables:
            table[F.linear] = _in_place_of(table[F.linear])


def _in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
    def linear(function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if torch.compiler.is_compiling() or keywords or is_watched() or not hooks.is_on(linear):
            return original(function, types, arguments, keywords)
        x, weight, bias = arguments[0], arguments[1], arguments[2] if arguments[2:] else None
        if not _is_served(x, weight, bias):
            return original(function, types, arguments, keywords)
        return scaled_linear(x, weight.qdata, weight.scale, bias, "none")

    return linear


def _is_served(x: Any, weight: Any, bias: Any) -> bool:
    if not (is_plain_cpu(x) and x.dtype in HALF_DTYPES and torchao.is_weight_only(weight)):
        return False
    qdata = weight.qdata
    if not is_plain_cpu(qdata) or x.shape[-1:] != qdata.shape[1:] or weight.dtype is not x.dtype:
        return False
    if torch.is_grad_enabled() and any(each is not None and each.is_inference() for each in (qdata, bias)):
        return False  # autograd could not save it
    has_plain_bias = bias is None or (
        is_plain_cpu(bias) and (bias.dtype, bias.shape) == (x.dtype, qdata.shape[:1])
    )
    return has_plain_bias and not (weight.requires_grad or torch.is_autocast_enabled("cpu"))
