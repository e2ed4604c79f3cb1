"""The operators that PyTorch breaks into simpler ones as it traces, so that their parts can fuse."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._containers import tensors_in
from .._internals.compiler import decomposition_table
from .._internals.operators import OpOverload, name_of
from .usage import objection

_DECOMPOSED = """
    native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _native_batch_norm_legit
    native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data logsumexp
    threshold threshold_backward hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid
    hardsigmoid_backward leaky_relu leaky_relu_backward elu elu_backward softplus softplus_backward
    glu glu_backward native_dropout_backward mse_loss mse_loss_backward
    masked_fill tril triu nan_to_num addcmul addcdiv stack repeat slice_backward select_backward
""".split()


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """In two passes. PyTorch has no decomposition below this one."""
    dims = dim or list(range(x.dim()))
    if not x.dim() or correction not in (None, 0, 1):
        return NotImplemented
    count = functools.reduce(lambda total, each: total * x.shape[each], dims, 1)
    mean = x.float().mean(dims, keepdim=True)
    deviations = x.float() - mean
    variance = (deviations * deviations).sum(dims, keepdim) / (count - (correction != 0))
    return variance.to(x.dtype), (mean if keepdim else mean.squeeze(dims)).to(x.dtype)


def _var(*arguments: Any, **options: Any) -> Any:
    results = _var_mean(*arguments, **options)
    return results if results is NotImplemented else results[0]


def _dropout(x: Tensor, p: Any, train: bool | None) -> Any:
    """PyTorch still draws the mask, so that a seed drops what it drops in eager mode."""
    if train is False or not (isinstance(p, float) and 0 < p < 1 and x.is_floating_point()):
        return NotImplemented
    kept = torch.bernoulli(x.new_empty(x.shape, dtype=torch.bool), 1 - p)
    return x * kept * (1 / (1 - p)), kept


def _where_it_fuses(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """Elsewhere, as on a GPU, the whole operator is faster than its parts."""

    def decomposed(*arguments: Any, **options: Any) -> Any:
        tensors = list(tensors_in((arguments, options)))
        is_empty = any(type(size) is int and not size for size in tensors[0].shape)
        if is_empty or any(map(objection, tensors)):
            return NotImplemented
        return decompose(*arguments, **options)

    return decomposed


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {
        torch.ops.aten.native_dropout.default: _dropout,
        torch.ops.aten.var_mean.correction: _var_mean,
        torch.ops.aten.var.correction: _var,
    }
    for op, decompose in decomposition_table.items():
        if isinstance(op, OpOverload) and name_of(op) in _DECOMPOSED:
            table[op] = decompose
    return {op: _where_it_fuses(decompose) for op, decompose in table.items()}
