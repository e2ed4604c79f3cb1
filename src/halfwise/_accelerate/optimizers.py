"""PyTorch's optimizers on half CPU parameters. Adam and SGD step without bias, and others are watched."""

import inspect
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._formats import HALF_DTYPES
from .._internals.dispatch import hide_from_dynamo
from .._stepping import steps, tensors
from . import functional, hooks

# From each of a few parameters.
_SAMPLED_PARAMETERS, _SAMPLED_ELEMENTS = 16, 256
# Steps are lost if this share of the sampled weights stays the same, in spite of a gradient.
_LOST_SHARE = 0.75


@dataclass
class _Record:
    steps: int = 0
    has_warned: bool = False
    samples: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)  # weights, places and values

    def is_due(self) -> bool:
        """At steps 4, 16, 64 and so on: a warm-up has long ended by one of them, and they cost nothing."""
        return (
            not self.has_warned
            and self.steps > 1
            and self.steps.bit_count() == self.steps.bit_length() % 2 == 1
        )


_records: WeakKeyDictionary[Optimizer, _Record] = WeakKeyDictionary()


def install() -> None:
    functional.replace_code(inspect.unwrap(torch.optim.Adam.step), partial(_step, _adam))
    functional.replace_code(inspect.unwrap(torch.optim.SGD.step), partial(_step, _sgd))
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _is_ours(weight: Tensor) -> bool:
    return weight.is_cpu and tensors.is_half(weight)


def _step(prepare: Any, original: Any, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    if hooks.active:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.dtype in HALF_DTYPES and weight.is_cpu:
                    serve = torch.compiler.disable(_serve) if torch.compiler.is_compiling() else _serve
                    return serve(prepare, original, optimizer, closure)
    return original(optimizer, closure)


def _serve(prepare: Any, original: Any, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
    record = _records.setdefault(optimizer, _Record())
    record.steps += 1
    return steps.step(optimizer, closure, partial(prepare, record), original, _is_ours)


hide_from_dynamo(_serve)


def _sgd(record: _Record, parameter: steps.Parameter) -> tensors.Update:
    return steps.sgd(record.steps, parameter)  # its state has no place for a count


def _adam(record: _Record, parameter: steps.Parameter) -> tensors.Update:
    update = steps.adam(parameter)
    if parameter.state["exp_avg_sq"].dtype is torch.float16 and record.steps.bit_count() == 1:
        return partial(_update_and_test_squares, update, record, parameter)
    return update


def _update_and_test_squares(update: tensors.Update, record: _Record, parameter: steps.Parameter) -> None:
    update()
    squares = parameter.state["exp_avg_sq"]
    if not record.has_warned:
        places = _places_with_gradients(parameter.weight)
        values, limits = tensors.local(squares).take(places), torch.finfo(torch.float16)
        if (
            (values < limits.tiny * limits.eps * 16) | (values == limits.max)
        ).float().mean() > 1 - _LOST_SHARE:
            _warn(
                record,
                "float16 cannot hold the second moments of these gradients, so Adam's steps have the wrong "
                "size. halfwise.optim.Adam and halfwise.optim.AdamW hold them in the same memory.",
            )


def _warn(record: _Record, text: str) -> None:
    record.has_warned = True
    packages = (
        frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_stack(sys._getframe())
    )
    inside = itertools.takewhile(lambda name: name.partition(".")[0] in ("halfwise", "torch"), packages)
    warnings.warn(f"halfwise: {text}", RuntimeWarning, stacklevel=1 + len([*inside]))  # at the user's step


def _places_with_gradients(weight: Any) -> Tensor:
    grad = tensors.local(weight.grad, weight)
    places = torch.arange(0, grad.numel(), grad.numel() // _SAMPLED_ELEMENTS + 1, device="cpu")
    return places[grad.take(places) != 0]


def _is_watched(optimizer: Optimizer) -> bool:
    is_served = isinstance(optimizer, torch.optim.Adam | torch.optim.SGD)
    return hooks.active and not (is_served or torch.compiler.is_compiling())


def _before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
    if not _is_watched(optimizer):
        return
    record = _records.setdefault(optimizer, _Record())
    record.steps += 1
    if record.is_due():
        with torch.no_grad():
            moving = (
                x for group in optimizer.param_groups if group.get("lr", 1) != 0 for x in group["params"]
            )
            weights = [x for x in moving if x.grad is not None and not x.grad.is_sparse and _is_ours(x)]
            for weight in weights[:: len(weights) // _SAMPLED_PARAMETERS + 1]:
                places = _places_with_gradients(weight)
                record.samples.append((weight, places, tensors.local(weight).take(places)))


def _after_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
    if not _is_watched(optimizer) or not (record := _records.get(optimizer)) or not record.samples:
        return
    samples, record.samples = record.samples, []
    with torch.no_grad():
        share = (
            torch.cat([tensors.local(x).take(places) == before for x, places, before in samples])
            .float()
            .mean()
        )
    if share > _LOST_SHARE:
        _warn(
            record,
            f"a step of {type(optimizer).__name__} left {share:.0%} of the half weights unchanged, since its "
            "updates are too small to survive rounding. Use one from halfwise.optim, or float32 weights.",
        )
