"""A run's backward pass. Each gradient is handed over as soon as it is whole, and then freed."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._internals import autograd
from ..._internals.interception import hidden_from_modes
from ..._process import interruptible
from . import memory
from .calls import is_real
from .observer import Observer

Keep = Callable[[str, Tensor], Any]

# Unit gradients for each of a million logits would overflow float16 where no real loss does.
_UPSTREAM_NORM = 64
# Not one that a user picks, or the gradient would equal an input, and a norm's derivative would cancel.
_SEED = 0x6772_6164
_LARGE_BYTES = 1 << 22


def gradients(
    ends: list[Tensor],
    is_loss: bool,
    loss_scale: float,
    leaves: dict[str, Tensor],
    observer: Observer,
    keep: Keep | None,
) -> dict[str, Any]:
    """What `keep` returns for each leaf's gradient."""
    generator, ends = torch.Generator().manual_seed(_SEED), [end for end in ends if end.requires_grad]
    upstream = [torch.ones_like(end) if is_loss else _random_like(end, generator) for end in ends]
    if loss_scale != 1:
        # Scaled in float32, as by a GradScaler, so the cast back is part of backward.
        with observer:
            ends = [end.to(torch.promote_types(end.dtype, torch.float32)) * loss_scale for end in ends]
        upstream = [gradient.to(end.dtype) for gradient, end in zip(upstream, ends, strict=True)]
    observer.note_inputs([("an upstream gradient", gradient, gradient) for gradient in upstream])
    nodes, named = _graph(ends), {f"the gradient of {name}": leaf for name, leaf in leaves.items()}
    kept: dict[str, Any] = {}
    passes: dict[int, None] = {}  # a custom backward may run passes of its own, after this one has begun

    def starting(node: Any, _: object) -> None:
        observer.sites.node, passes[autograd.running_pass()] = node, None

    def take(name: str, gradient: Tensor | None) -> None:
        if gradient is not None and name not in kept:
            kept[name] = keep(name, gradient.detach()) if keep and is_real(gradient) else None

    def arrived(name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not is_real(gradient) or autograd.running_pass() != next(iter(passes), None):
            return None
        with hidden_from_modes():
            take(name, gradient)
            if gradient.nbytes >= _LARGE_BYTES:
                memory.release()
            return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as undo:
        for node in nodes:
            undo.enter_context(node.register_prehook(functools.partial(starting, node)))
        if any("CheckpointFunction" in node.name() for node in nodes):  # the reentrant kind refuses `grad`
            with observer, interruptible():
                torch.autograd.backward(ends, upstream)
            found = tuple(leaf.grad for leaf in named.values())
        else:
            for name, leaf in named.items():
                undo.enter_context(leaf.register_hook(functools.partial(arrived, name)))
            with observer, interruptible():
                found = torch.autograd.grad(ends, list(named.values()), upstream, allow_unused=True)
    observer.sites.node = None  # it holds the weights
    for name, gradient in zip(named, found, strict=True):
        take(name, gradient)
    return {name: kept[name] for name in named if kept.get(name) is not None}


def _random_like(output: Tensor, generator: torch.Generator) -> Tensor:
    """A random upstream gradient that both half formats hold exactly, so that it is alike in every run."""
    values = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    if values.numel() == 1:
        values.fill_(1)
    values *= min(1, _UPSTREAM_NORM / max(1, values.numel()) ** 0.5)
    return values.bfloat16().half().to(output)


def _graph(ends: list[Tensor]) -> list[Any]:
    seen: dict[Any, None] = {}
    waiting: list[Any] = [end.grad_fn for end in ends]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions:
            seen[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(seen)
