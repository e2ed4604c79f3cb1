"""MLP inference from one cached plan. On a few rows, planning each layer takes longer than running it."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._internals import onednn
from ..._internals.tensors import empty_on_cpu
from ..operands import address
from ..strides import extent
from . import isa
from .gemm import Form, Plan, plan_product

# Larger layers gain nothing here, and are better freed one by one.
_MAX_HIDDEN_BYTES = 1 << 17


def infer(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor | None],
    activations: tuple[str, ...],
) -> torch.Tensor | None:
    """The output, from dense CPU tensors with `x` in half. None unless it is valid, small, and all ours."""
    layouts = [None if t is None else (t.dtype, t.shape, t.stride()) for t in (x, *weights, *biases)]
    stack = _plan(activations, isa.current(), torch.get_num_threads(), onednn.is_enabled(), *layouts)
    if stack is None:
        return None
    plans, offsets, hidden_type = stack
    # The output has a storage of its own, so that it does not keep the hidden layers alive.
    out = empty_on_cpu(plans[-1].shape, plans[-1].strides, x.dtype)
    hidden = hidden_type()
    source, hidden_at = address(x, plans[0].extents[0]), ctypes.addressof(hidden)
    for plan, offset, weight, bias in zip(plans, offsets, weights, biases, strict=True):
        _, weight_bytes, bias_bytes, _ = plan.extents
        target = out.data_ptr() if offset is None else hidden_at + offset
        plan.run(
            source, address(weight, weight_bytes), target, 0 if bias is None else address(bias, bias_bytes)
        )
        source = target
    return out


@functools.lru_cache(maxsize=256)
def _plan(
    activations: tuple[str, ...], target: isa.Isa, threads: int, use_onednn: bool, x: Any, *parameters: Any
) -> tuple[list[Plan], list[int | None], Any] | None:
    """Each layer's plan and its output's place among the hidden layers, and a buffer type for those."""
    layers = len(activations)
    if len(parameters) != 2 * layers:
        return None
    plans, ends = [], [0]
    for weight, bias, activation in zip(parameters[:layers], parameters[layers:], activations, strict=True):
        if bias is not None and bias[1] != weight[1][:1]:
            return None
        plan = plan_product(Form.LINEAR, x, weight, bias, None, activation, target, threads, use_onednn)
        if plan is None:
            return None
        x = (x[0], plan.shape, plan.strides)
        plans.append(plan)
        ends.append(ends[-1] + x[0].itemsize * extent(*x[1:]))
    return (plans, [*ends[:-2], None], ctypes.c_char * ends[-2]) if ends[-2] <= _MAX_HIDDEN_BYTES else None
