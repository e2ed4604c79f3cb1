"""`halfwise::activation_backward`, the step of `mlp`'s backward between two products."""

from collections.abc import Sequence
from typing import Any

import torch

from .._backends import mlp as backend
from .._backends.operands import check_memory
from .._backends.reference.activations import ACTIVATIONS, widened
from .define import define_operator, total


def check_activation(caller: str, activation: object) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"{caller}: unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")


def _check(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> None:
    check_activation("activation_backward", activation)
    facts = [(x.shape, x.dtype, x.device, x.layout) for x in (grad, kept)]
    if facts[0] != facts[1] or grad.dim() == 0 or grad.layout is not torch.strided:
        raise ValueError(
            f"activation_backward: needs two like dense tensors with a dimension, but got {facts}"
        )


def _kernel(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    _check(grad, kept, activation)
    return backend.activation_backward(grad, kept, activation)


def _fake(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    _check(grad, kept, activation)
    return [grad.new_empty(grad.shape), grad.new_empty(grad.shape[-1:])]


def sum_over_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(0).flatten(0, -2).sum(0)


class _Derivatives:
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
        return [tangent.to(kept.dtype), sum_over_rows(tangent).to(kept.dtype)]


def _vmap(info: Any, dims: Sequence[Any], grad: torch.Tensor, kept: torch.Tensor, activation: str) -> Any:
    """The mapped dimension joins the columns, since it must not be summed."""
    moved = [
        x.unsqueeze(-2).expand(*x.shape[:-1], info.batch_size, -1) if dim is None else x.movedim(dim, -2)
        for x, dim in zip((grad, kept), dims, strict=False)
    ]
    results = activation_backward_op(moved[0].flatten(-2), moved[1].flatten(-2), activation)
    return [result.unflatten(-1, moved[0].shape[-2:]).movedim(-2, 0) for result in results], [0, 0]


activation_backward_op = define_operator(
    "activation_backward(Tensor grad, Tensor kept, str activation) -> Tensor[]",
    kernel=_kernel,
    fake=_fake,
    derivatives=_Derivatives(),
    vmap=_vmap,
)
