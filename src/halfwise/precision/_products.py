"""bf32 and tf32 on a CPU that has neither: round each product's operands, and multiply in float32.

The rounding happens below autograd, at the ATen operators in which every product ends. So it reaches
backward passes and the insides of custom operators, and is itself invisible to autograd, as in hardware.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .._accelerate import hooks
from .._formats import round_to_bf32, round_to_tf32
from .._internals import dispatch, flags
from .._internals.operators import OpOverload, aten_operator, in_place_form, out_form
from . import _fused

Kernel = Callable[..., Any]

# The positions of the two factors. An addend is not a factor, and keeps its bits.
_MATMUL_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), (1, 2)),
}


@hooks.setting_handlers()
def emulate(on: bool) -> None:
    """Round the operands of float32 products on the CPU, or stop. `enable()` handles no such call."""
    for op, function in _emulated().items():
        if on:
            hooks.set_handler(
                op, hooks.BELOW_AUTOGRAD, [torch.float32], hooks.Handler(function, switched=False)
            )
        else:
            hooks.remove_handler(op, hooks.BELOW_AUTOGRAD, torch.float32)


def flags_take_effect(precision: str) -> bool:
    """Whether the flags alone change both a matmul and a convolution on this CPU. Emulation must be off.

    Only a trial can tell: oneDNN may accept bfloat16 on a CPU and still not use it for float32 operands.
    """
    # A new thread is outside the caller's autocast, tracing and fake tensors.
    with flags.requested(precision), ThreadPoolExecutor(1) as pool:
        return pool.submit(_products_drop_bits).result()


def _products_drop_bits() -> bool:
    size, value = 64, 1 + 2**-12  # large enough to go to oneDNN; too long for either format
    identity = torch.eye(size, dtype=torch.float32, device="cpu")
    product = identity.new_full((size, size), value) @ identity
    image = torch.conv2d(identity.new_full((2, size, 16, 16), value), identity[:, :, None, None])
    return bool((product == 1).all() and (image == 1).all())


def _rounding(operation: str, operand: Tensor) -> Callable[[Tensor], Tensor] | None:
    """How to round this operand, or None.

    It follows the flags as hardware would, so code may guard with them.
    """
    if operand.dtype is not torch.float32:
        return None
    precision = flags.effective("mkldnn", operation)
    if precision == "bf16":
        return round_to_bf32
    # tf32 mostly stands in for a GPU, so `allow_tf32 = False` must end it too.
    if precision == "tf32" and flags.effective("cuda", operation) == "tf32":
        return round_to_tf32
    return None


def _product(operation: str, factors: tuple[int, ...], stock: Kernel, *given: Any, **keywords: Any) -> Any:
    arguments = list(given)
    for position in factors:
        if rounded := _rounding(operation, arguments[position]):
            arguments[position] = rounded(arguments[position])
    return stock(*arguments, **keywords)


def _convolution_backward(stock: Kernel, grad: Tensor, *others: Any) -> Any:
    grad_input, grad_weight, grad_bias = _product("conv", (0, 1, 2), stock, grad, *others)
    wants_bias = others[-1][2]
    if wants_bias and _rounding("conv", grad):
        grad_bias = grad.sum([0, *range(2, grad.dim())])  # a sum, not a product
    return grad_input, grad_weight, grad_bias


def _unfused(operation: str, steps: Kernel, stock: Kernel, *arguments: Any, **keywords: Any) -> Any:
    """A fused kernel's results, from `steps` with rounded products.

    The kernel still runs, for its checks, its strides and its workspace.
    """
    results = stock(*arguments, **keywords)
    rounded = _rounding(operation, arguments[0])
    if rounded is None or arguments[0].numel() == 0:
        return results

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return _stock_matmul(rounded(a), rounded(b))

    with dispatch.without_autocast():
        for result, values in zip(results, steps(multiply, *arguments, **keywords), strict=False):
            result.copy_(values.view_as(result))
    return results


def _stock_matmul(a: Tensor, b: Tensor) -> Tensor:
    op = torch.ops.aten.mm.default if a.dim() == 2 else torch.ops.aten.bmm.default
    return dispatch.cpu_kernel(op)(a, b)


@functools.cache
def _emulated() -> dict[OpOverload, Kernel]:
    partial = functools.partial
    functions: dict[str, Kernel] = {
        "_convolution": partial(_product, "conv", (0, 1)),
        "convolution_backward": _convolution_backward,
        "_scaled_dot_product_flash_attention_for_cpu": partial(_unfused, "matmul", _fused.attention),
        "_scaled_dot_product_flash_attention_for_cpu_backward": partial(
            _unfused, "matmul", _fused.attention_backward
        ),
        "mkldnn_rnn_layer": partial(_unfused, "rnn", _fused.lstm),
        "mkldnn_rnn_layer_backward": partial(_unfused, "rnn", _fused.lstm_backward),
    }
    by_op = {aten_operator(name): function for name, function in functions.items()}
    for name, factors in _MATMUL_FACTORS.items():
        op = aten_operator(name)
        for form in filter(None, (op, out_form(op), in_place_form(op))):
            by_op[form] = partial(_product, "matmul", factors)
    return {op: partial(function, dispatch.cpu_kernel(op)) for op, function in by_op.items()}
