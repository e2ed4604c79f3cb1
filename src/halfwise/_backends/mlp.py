"""Which back end computes the layers of `mlp`."""

from collections.abc import Sequence

import torch

from .._formats import HALF_DTYPES
from .._internals.aten import relu_linear
from .._internals.onednn import activated_linear
from . import products, triton
from .cpu import activation_backward as cpu
from .cpu import mlp_inference
from .cpu.gemm import Form, product
from .operands import check_storages
from .reference import activations as reference
from .reference import products as reference_products
from .reference.activations import ACTIVATIONS


def mlp(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor | None],
    activations: Sequence[str],
    keep: bool,
) -> list[torch.Tensor]:
    """The output. With `keep`, then the other layers' outputs, then the inputs that activations keep."""
    layer = _plain_layer
    if x.dtype in HALF_DTYPES:
        layer = _half_gpu_layer if triton.serves(x) else _half_cpu_layer if x.is_cpu else layer
    outputs, inputs = [], []
    if x.is_cpu or x.is_cuda:
        check_storages(x, *weights, *biases)
        x = products.as_one_matrix(x)
    for weight, bias, activation in zip(weights, biases, activations, strict=True):
        x, before = layer(x, weight, bias, activation, keep and ACTIVATIONS[activation].keeps_input)
        if keep:
            outputs.append(x)
        if before is not None:
            inputs.append(before)
    return [x, *outputs[:-1], *inputs]


def infer(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor | None],
    activations: tuple[str, ...],
) -> torch.Tensor | None:
    """A shortcut to the output for dense CPU tensors, which need not have been checked. It may decline."""
    if x.dtype in HALF_DTYPES:
        return mlp_inference.infer(products.as_one_matrix(x), weights, biases, activations)
    return None


def _plain_layer(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str, keep_input: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    before = reference_products.linear(x, weight, bias)
    if keep_input:
        return ACTIVATIONS[activation].function(before), before
    return ACTIVATIONS[activation].in_place(before), None


def _half_gpu_layer(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str, keep_input: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    from .triton import mlp as gpu

    if activation == "relu" and bias is not None and x.numel() and weight.numel():
        return relu_linear(x, weight, bias), None
    before = reference_products.linear(x, weight, bias)
    after = before if activation == "none" else gpu.activate(before, activation)
    return after, before if keep_input else None


def _half_cpu_layer(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str, keep_input: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    before = x.new_empty(*x.shape[:-1], len(weight)) if keep_input else None
    after = product(Form.LINEAR, x, weight, bias, activation=activation, unactivated=before)
    if after is not None:
        return after, before
    # Rounding before these two changes nothing.
    if activation in ("none", "relu") or not (x.numel() and weight.numel()):
        return _plain_layer(x, weight, bias, activation, keep_input)
    # oneDNN has a tuned kernel. It also activates before it rounds, but has one output.
    before = reference_products.linear(x, weight, bias) if keep_input else None
    return activated_linear(x, weight, bias, activation), before


def activation_backward(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    """The gradient of the activation's input, and that gradient's sum over all but the last dimension."""
    if grad.is_cpu or grad.is_cuda:
        check_storages(grad, kept)
    if grad.dtype in HALF_DTYPES and grad.numel():
        if triton.serves(grad):
            from .triton import mlp as gpu

            return gpu.activation_backward(grad, kept, activation)
        if grad.is_cpu:
            return cpu.activation_backward(grad, kept, activation)
    return reference.activation_backward(grad, kept, activation)
