"""The two ways through `nn.MultiheadAttention` on which PyTorch keeps the scores in half."""

import functools
import math
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from . import functional, hooks, whole

# Of a mask in the fast path.
_KEY_PADDING, _FOR_EACH_HEAD = 1, 2
_AFTER_PROJECTION = ("bias_k", "bias_v", "static_k", "static_v", "attn_mask", "key_padding_mask")


def _half_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.to(weight.dtype), weight, bias).float()


@functools.cache
def _with_half_projections(function: Any) -> Any:
    """A copy of a function in which `linear`, also in its helpers, multiplies in half and gives float32."""
    scope = {**function.__globals__, "linear": _half_linear}

    def rebound(each: Any) -> Any:
        return types.FunctionType(each.__code__, scope, argdefs=each.__defaults__)

    for name in function.__code__.co_names:
        if isinstance(helper := scope.get(name), types.FunctionType) and helper is not _half_linear:
            scope[name] = rebound(helper) if "linear" in helper.__code__.co_names else helper
    return rebound(function)


def with_weights(original: Any, /, query: Any, *others: Any, **keywords: Any) -> Any:
    """`multi_head_attention_forward`. Asked for the weights, it writes attention out as two products."""
    given = dict(zip(original.__code__.co_varnames, (query, *others), strict=False)) | keywords
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    if not (
        given.get("need_weights", True)
        and functional.is_half(query)
        and functional.outside_autocast()
        and hooks.is_on(original)
        and all(x.dtype in (query.dtype, torch.bool) for x in tensors.values())
        and not has_torch_function([*tensors.values()])
        and whole.are_dense(*tensors.values())
    ):
        return original(query, *others, **keywords)
    wide = {name: _in_float32(x) for name, x in tensors.items() if name in _AFTER_PROJECTION}
    return whole.rounded(_with_half_projections(original)(**given | wide), query.dtype)


def _in_float32(x: Tensor) -> Tensor:
    """PyTorch would give a boolean mask the query's dtype."""
    return x.float() if x.is_floating_point() else x.float().masked_fill_(x, -math.inf)


def fast_path(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> Any:
    """`_native_multi_head_attention`, which inference takes, by way of the function that training takes."""
    if not (query is key is value and query.dim() == 3 and query.numel()):  # the modules make no other call
        return None
    x, padding, lengths = query, None, [len(item) for item in query.unbind()] if query.is_nested else None
    if lengths:
        x = query.to_padded_tensor(0)
        padding = torch.arange(x.shape[1], device="cpu") >= torch.tensor(lengths, device="cpu")[:, None]
    elif mask is not None and mask_type == _KEY_PADDING:
        padding, mask = mask.bool(), None
    if mask is not None:
        mask = (mask.flatten(0, 1) if mask_type == _FOR_EACH_HEAD else mask).bool()
    x = x.transpose(0, 1)
    output, weights = F.multi_head_attention_forward(
        x,
        x,
        x,
        width,
        heads,
        in_weight,
        in_bias,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        training=False,
        key_padding_mask=padding,
        need_weights=need_weights,
        attn_mask=mask,
        average_attn_weights=average,
    )
    output = output.transpose(0, 1)
    if not lengths or padding is None:
        return output.contiguous(), weights
    if weights is not None:
        weights = weights.masked_fill(padding[:, :, None] if average else padding[:, None, :, None], 0)
    return torch.nested.as_nested_tensor([y[:n] for y, n in zip(output, lengths, strict=True)]), weights
