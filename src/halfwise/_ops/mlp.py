"""`halfwise::mlp`: a stack of linear layers and activations as one autograd node.

What backward needs is returned after the output, and not hidden on the context. That is what lets a second
derivative flow through it, and lets the compiler see it.

`halfwise::activation_backward` is backward's step between two products: grad × slope, and its sum over rows.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._backends import mlp as backend
from .._backends.operands import check_memory
from .._backends.reference.activations import ACTIVATIONS, widened
from .._internals.tensors import is_ordinary
from ..amp import register_autocast
from ..amp._operators import cast_argument
from .define import call, define_operator, mapped_first, total
from .matmul import linear_op, mapped_linear, matmul_op

Biases = Sequence[torch.Tensor | None]


def mlp(
    x: torch.Tensor,
    weights: Iterable[torch.Tensor],
    biases: Iterable[torch.Tensor | None] | None = None,
    activation: str | None = "relu",
    *,
    activate_last: bool = False,
) -> torch.Tensor:
    """Run a stack of linear layers, with an activation between them, as one autograd node.

    For half CPU tensors, each layer's bias and activation are applied to the float32 sums, which are then
    rounded once. On other devices the activation follows the rounding, and on a GPU a half stack's
    activations are fused. See `matmul` for autocast, derivatives and compiling.

    Args:
        x: The input, `[..., in]`, with any strides.
        weights: One `[out, in]` matrix for each layer.
        biases: One `[out]` vector or `None` for each layer. By default, no layer has a bias.
        activation: `"relu"`, `"sigmoid"`, `"tanh"`, `"gelu"`, `"silu"`, or `"none"` (also written `None`).
            `"gelu"` is the exact form, not the tanh one.
        activate_last: Whether the activation also follows the last layer.

    Returns:
        The last layer's output, `[..., out]`, in the dtype of `x` or of autocast.

    Raises:
        TypeError: `weights` is one matrix and not a list, or `biases` is a string.
        ValueError: The activation is unknown, there are no layers, the numbers of weights and biases differ,
            a shape does not fit, or `x` is not floating point.
        RuntimeError: The tensors are on different devices, or have different dtypes outside autocast.

    **Backward.** Only the gradients that are needed are computed. For half CPU tensors, one pass gives both
    the activation's derivative and the bias gradient.

    Forward saves each layer's output. With gelu and silu, it also saves the activation's input. In half, that
    is exactly half the bytes that a float32 `nn.Sequential` saves. Where oneDNN computes a layer, training
    with gelu or silu takes a second forward product, since oneDNN cannot return both values.

    **Limits.** `torch.jit.trace` does not work. Nor do `is_grads_batched=True` and
    `jacobian(vectorize=True)`, which use an older `vmap` than that of `torch.func`. The same goes for
    `linear` with an activation, which calls `mlp`.
    """
    if isinstance(weights, torch.Tensor) and weights.dim() != 3:
        raise TypeError("mlp: weights is one tensor, but must be a list with a matrix for each layer")
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    activation = "none" if activation is None else activation
    check_activation("mlp", activation)
    tensors = [x, *weights, *[bias for bias in biases if bias is not None]]
    if not all(map(is_ordinary, tensors)):
        return _unfused(x, weights, biases, activation, activate_last)
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return call(mlp_op, x, weights, biases, activation, bool(activate_last), keep)[0]


def _layer_activations(layers: int, activation: str, activate_last: bool) -> tuple[str, ...]:
    return (activation,) * (layers - 1) + (activation if activate_last else "none",)


def _unfused(
    x: Any, weights: Sequence[Any], biases: Biases, activation: str, activate_last: bool
) -> torch.Tensor:
    """The stack in plain PyTorch, for sparse and subclass tensors."""
    if any(isinstance(bias, str) for bias in biases):
        raise TypeError(
            "mlp: biases must be tensors or None, but got text; the activation comes after biases"
        )
    _check_counts(weights, biases)
    check_memory(x, *weights, *biases)
    activations = _layer_activations(len(weights), activation, activate_last)
    for weight, bias, name in zip(weights, biases, activations, strict=True):
        x = ACTIVATIONS[name].function(torch.nn.functional.linear(x, weight, bias))
    return x


def _check_counts(weights: Sequence[Any], biases: Sequence[Any]) -> None:
    if not weights:
        raise ValueError("mlp: the stack is empty: weights needs at least one layer")
    if len(biases) != len(weights):
        raise ValueError(
            f"mlp: there are {len(weights)} weights but {len(biases)} biases; give None for no bias"
        )


def _check(x: torch.Tensor, weights: Sequence[torch.Tensor], biases: Biases, activation: str) -> None:
    check_activation("mlp", activation)
    _check_counts(weights, biases)
    dtype, device = x.dtype, x.device
    if x.dim() == 0 or not dtype.is_floating_point or x.layout is not torch.strided:
        raise ValueError(f"mlp: x must be dense, real floating point and at least 1-D, but is {_describe(x)}")
    width = x.shape[-1]
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        shape = weight.shape
        if len(shape) != 2 or shape[1] != width:
            source = f"layer {layer - 1} gives" if layer else "x has"
            raise ValueError(
                f"mlp: layer {layer}'s weight is {list(shape)}, but must be [out, {width}], "
                f"since {source} {width} features"
            )
        width = shape[0]
        if bias is not None and bias.shape != (width,):
            raise ValueError(
                f"mlp: layer {layer}'s bias is {list(bias.shape)}, but its weight has {width} rows"
            )
        for tensor in (weight,) if bias is None else (weight, bias):
            if tensor.dtype is not dtype or tensor.device != device or tensor.layout is not torch.strided:
                name = "weight" if tensor is weight else "bias"
                raise RuntimeError(
                    f"mlp: layer {layer}'s {name} is {_describe(tensor)}, "
                    f"but x is {_describe(x)}. They need one device, and one dtype or torch.autocast."
                )


def _describe(tensor: torch.Tensor) -> str:
    layout = "" if tensor.layout is torch.strided else f"{tensor.layout} "
    return f"{layout}{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _kernel(
    is_dense_cpu: bool,
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Biases,
    activation: str,
    activate_last: bool,
    keep: bool,
) -> list[torch.Tensor]:
    activations = _layer_activations(len(weights), activation, activate_last)
    may_infer = is_dense_cpu and not keep and activation in ACTIVATIONS and len(weights) == len(biases)
    if may_infer and (output := backend.infer(x, weights, biases, activations)) is not None:
        return [output]
    _check(x, weights, biases, activation)
    return backend.mlp(x, weights, biases, activations, keep)


def _fake(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Biases,
    activation: str,
    activate_last: bool,
    keep: bool,
) -> list[torch.Tensor]:
    _check(x, weights, biases, activation)
    widths = [weight.shape[0] for weight in weights]
    activations = _layer_activations(len(weights), activation, activate_last)
    return [x.new_empty(*x.shape[:-1], width) for width in _in_order(widths, widths, activations, keep)]


def _in_order(
    after: Sequence[Any], before: Sequence[Any], activations: Sequence[str], keep: bool
) -> list[Any]:
    """The operator's outputs, from what each layer has after and before its activation."""
    kept = [item for item, name in zip(before, activations, strict=True) if ACTIVATIONS[name].keeps_input]
    return [after[-1], *after[:-1], *kept] if keep else [after[-1]]


def _by_layer(outputs: Sequence[Any], layers: int) -> tuple[list[Any], list[Any]]:
    """The inverse of `_in_order`, with None for what is not there."""
    padded = [*outputs, *[None] * (2 * layers - len(outputs))]
    return [*padded[1:layers], padded[0]], padded[layers:]


def _add(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    return first if second is None else total([first, second])


class _Derivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        x, weights, biases, ctx.activation, ctx.activate_last, ctx.keep = arguments
        ctx.activations = _layer_activations(len(weights), ctx.activation, ctx.activate_last)
        if not ctx.keep:
            return x, *weights, *biases
        # An output that is not saved may be changed in place.
        last = ctx.activations[-1]
        needs_output = last != "none" and not ACTIVATIONS[last].keeps_input
        return x, *weights, output[0] if needs_output else None, *output[1:]

    def _restore(self, ctx: Any, saved: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Each layer's input, weight, and the tensor that its activation's slope comes from."""
        layers = len(ctx.activations)
        x, weights, rest = saved[0], list(saved[1 : layers + 1]), list(saved[layers + 1 :])
        # Under some transforms the caller cannot tell that a derivative will be taken.
        outputs = rest if ctx.keep else mlp_op(x, weights, rest, ctx.activation, ctx.activate_last, True)
        after, before = _by_layer(outputs, layers)
        return [x, *after[:-1]], weights, [a if b is None else b for a, b in zip(after, before, strict=True)]

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        inputs, weights, kept = self._restore(ctx, ctx.saved_tensors)
        layers = len(weights)
        grads_after, grads_before = _by_layer(grad, layers)
        weight_grads: list[Any] = [None] * layers
        bias_grads: list[Any] = [None] * layers
        flowing = None
        for layer in reversed(range(layers)):
            flowing, bias_grad = _add(flowing, grads_after[layer]), None
            if flowing is not None and ctx.activations[layer] != "none":
                flowing, bias_grad = activation_backward_op(flowing, kept[layer], ctx.activations[layer])
            if grads_before[layer] is not None:
                flowing, bias_grad = _add(flowing, grads_before[layer]), None
            if flowing is None:
                continue
            if needed[1][layer]:
                rows, input_rows = (
                    t if t.dim() == 2 else t.unsqueeze(0).flatten(0, -2) for t in (flowing, inputs[layer])
                )
                weight_grads[layer] = matmul_op(rows.t(), input_rows)
            if needed[2][layer]:
                bias_grads[layer] = _sum_over_rows(flowing) if bias_grad is None else bias_grad
            needed_below = needed[0] or any(needed[1][:layer]) or any(needed[2][:layer])
            flowing = matmul_op(flowing, weights[layer]) if needed_below else None
            if not needed_below:
                break
        return flowing, weight_grads, bias_grads, None, None, None

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        inputs, weights, kept = self._restore(ctx, saved)
        flowing, d_weights, d_biases = tangents[:3]
        after, before = [], []
        for layer, activation in enumerate(ctx.activations):
            flowing = torch.zeros_like(inputs[layer]) if flowing is None else flowing
            flowing = linear_op(flowing, weights[layer], d_biases[layer])
            if d_weights[layer] is not None:
                flowing = flowing + linear_op(inputs[layer], d_weights[layer])
            before.append(flowing)
            if activation != "none":
                flowing = activation_backward_op(flowing, kept[layer], activation)[0]
            after.append(flowing)
        return _in_order(after, before, ctx.activations, ctx.keep)


def _vmap(
    info: Any,
    dims: Sequence[Any],
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Biases,
    activation: str,
    activate_last: bool,
    keep: bool,
) -> Any:
    x_dim, weight_dims, bias_dims = dims[:3]
    if all(dim is None for dim in (*weight_dims, *bias_dims)) and x.dim() > 1:
        outputs = mlp_op(x.movedim(x_dim, 0), weights, biases, activation, activate_last, keep)
    else:  # an ensemble of models
        _check_counts(weights, biases)
        # `vmap` comes before autocast, and a float32 bias would widen its layer's output.
        x, weights, biases = cast_argument([x, list(weights), list(biases)], None)
        x = mapped_first(x, x_dim, info.batch_size)
        activations = _layer_activations(len(weights), activation, activate_last)
        after, before = [x], []
        for layer, name in enumerate(activations):
            before.append(
                mapped_linear(
                    (0, weight_dims[layer], bias_dims[layer]), after[-1], weights[layer], biases[layer]
                )
            )
            after.append(ACTIVATIONS[name].function(before[-1]))
        outputs = _in_order(after[1:], before, activations, keep)
    return outputs, [0] * len(outputs)


def _unused(x: torch.Tensor, weights: Sequence[torch.Tensor], *others: Any) -> list[int]:
    """The place of `x`, if backward can do without it: the first weight is frozen, and layers are kept."""
    keep = others[-1]
    return [0] if keep and not weights[0].requires_grad else []


def _flops(x: Sequence[int], weights: Sequence[Sequence[int]], *others: Any, out_shape: Any) -> int:
    return 2 * math.prod(x[:-1]) * sum(map(math.prod, weights))


mlp_op = define_operator(
    "mlp(Tensor x, Tensor[] weights, Tensor?[] biases, str activation, bool activate_last, bool keep) "
    "-> Tensor[]",
    kernel=functools.partial(_kernel, False),
    dense_cpu_kernel=functools.partial(_kernel, True),
    fake=_fake,
    derivatives=_Derivatives(),
    vmap=_vmap,
    unused_by_backward=_unused,
    flops=_flops,
)
register_autocast(mlp_op)


def check_activation(caller: str, activation: object) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"{caller}: unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")


def _check_slope(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> None:
    check_activation("activation_backward", activation)
    facts = [(x.shape, x.dtype, x.device, x.layout) for x in (grad, kept)]
    if facts[0] != facts[1] or grad.dim() == 0 or grad.layout is not torch.strided:
        raise ValueError(
            f"activation_backward: needs two like dense tensors with a dimension, but got {facts}"
        )


def _slope_kernel(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    _check_slope(grad, kept, activation)
    return backend.activation_backward(grad, kept, activation)


def _slope_fake(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    _check_slope(grad, kept, activation)
    return [grad.new_empty(grad.shape), grad.new_empty(grad.shape[-1:])]


def _sum_over_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(0).flatten(0, -2).sum(0)


class _SlopeDerivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        ctx.activation = ACTIVATIONS[arguments[2]]
        return arguments[:2]

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        upstream, kept = ctx.saved_tensors
        check_memory(upstream, kept, *grad)
        both = total([None if part is None else widened(part) for part in grad])
        by_upstream = both * ctx.activation.slope(widened(kept)) if needed[0] else None
        by_kept = both * upstream * ctx.activation.slope_derivative(widened(kept)) if needed[1] else None
        return *(None if part is None else part.to(kept.dtype) for part in (by_upstream, by_kept)), None

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (upstream, kept), (d_upstream, d_kept, _) = saved, tangents
        terms = [
            None if d_upstream is None else ctx.activation.slope(widened(kept)) * d_upstream,
            None if d_kept is None else ctx.activation.slope_derivative(widened(kept)) * d_kept * upstream,
        ]
        tangent = total(terms)
        return [tangent.to(kept.dtype), _sum_over_rows(tangent).to(kept.dtype)]


def _slope_vmap(
    info: Any, dims: Sequence[Any], grad: torch.Tensor, kept: torch.Tensor, activation: str
) -> Any:
    """The mapped dimension joins the columns, since it must not be summed."""
    moved = [
        x.unsqueeze(-2).expand(*x.shape[:-1], info.batch_size, -1) if dim is None else x.movedim(dim, -2)
        for x, dim in zip((grad, kept), dims, strict=False)
    ]
    results = activation_backward_op(moved[0].flatten(-2), moved[1].flatten(-2), activation)
    return [result.unflatten(-1, moved[0].shape[-2:]).movedim(-2, 0) for result in results], [0, 0]


activation_backward_op = define_operator(
    "activation_backward(Tensor grad, Tensor kept, str activation) -> Tensor[]",
    kernel=_slope_kernel,
    fake=_slope_fake,
    derivatives=_SlopeDerivatives(),
    vmap=_slope_vmap,
)
