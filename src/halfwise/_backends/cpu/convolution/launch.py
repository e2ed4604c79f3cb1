"""Running a convolution. Everything that follows from shapes and strides is worked out once, as a plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._internals import convolution as stock
from ...._internals.onednn import is_enabled as is_onednn_enabled
from ...._internals.tensors import empty_on_cpu
from ...operands import address, check_storages
from ...strides import extent
from .. import isa
from ..native import Work, is_tuned
from . import passes
from .passes import Pass
from .shapes import Settings, Strided, Target, dense, describe

_MAX_PLANS = 1024


class _Result(NamedTuple):
    """How to make one tensor from two others, which are given by their places among the call's tensors."""

    layout: Strided
    work: Pass
    windows: int
    factor: int | None


class _Plan(NamedTuple):
    extents: list[int]  # in bytes, of each of the call's tensors
    results: list[_Result | None]


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor | None:
    """`torch.convolution`, of dense CPU tensors. Any settings after its own are flags for cuDNN.

    None means that the call is PyTorch's: it is invalid or empty, or is faster there.
    """
    plan = _planned(_plan_forward, (input, weight), settings[:6])
    if plan is None or (result := plan.results[0]) is None:
        return None
    if bias is not None:
        if bias.dtype is not input.dtype or bias.shape != result.layout.shape[1:2]:
            return None
        check_storages(bias)
        bias = bias.contiguous()
    return _run(result, list(map(address, (input, weight), plan.extents)), bias, input.dtype)


def backward(
    grad: Tensor, input: Tensor, weight: Tensor, bias_sizes: Sequence[int] | None, *others: Any
) -> tuple[Tensor | None, ...] | None:
    """`aten.convolution_backward`, likewise. The others are the settings, and which gradients are wanted."""
    plan = _planned(_plan_backward, (input, weight, grad), others)
    if plan is None:
        return None
    addresses = list(map(address, (input, weight, grad), plan.extents))
    gradients = [result and _run(result, addresses, None, input.dtype) for result in plan.results]
    *settings, wanted = others
    left = [
        bool(is_wanted) and result is None for is_wanted, result in zip(wanted, plan.results, strict=True)
    ]
    if any(left):  # asked for these alone, this function declines
        theirs = stock.BACKWARD(grad, input, weight, bias_sizes, *settings, left)
        gradients = [theirs[i] if is_left else gradients[i] for i, is_left in enumerate(left)]
    return tuple(gradients)


def _run(result: _Result, addresses: list[int], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = empty_on_cpu(*result.layout, dtype)
    if result.work.has_gaps:
        if bias is None:
            out.zero_()
        else:
            out.movedim(1, -1).copy_(bias)
    windows, factor = addresses[result.windows], 0 if result.factor is None else addresses[result.factor]
    for launch, swapped in result.work.steps:
        a, b = (factor, windows) if swapped else (windows, factor)
        launch.run(a, b, out.data_ptr(), 0 if bias is None else address(bias))
    return out


# Not an `lru_cache`: planning shows PyTorch the tensors themselves, which a key must not keep alive.
_plans: dict[Hashable, _Plan | None] = {}
_UNPLANNED = _Plan([], [])


def _planned(
    make: Callable[..., list[_Result | None] | None], tensors: Sequence[Tensor], given: Sequence[Any]
) -> _Plan | None:
    arguments: list[Any] = [tuple(value) if type(value) is list else value for value in given]
    layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    key = (*layouts, *arguments, isa.current(), torch.get_num_threads(), is_onednn_enabled())
    plan = _plans.get(key, _UNPLANNED)
    if plan is _UNPLANNED:
        plan = _plan(make, tensors, Settings(*arguments[:6]), arguments[6:])
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan


def _plan(
    make: Callable[..., list[_Result | None] | None],
    tensors: Sequence[Tensor],
    given: Settings,
    others: Sequence[Any],
) -> _Plan | None:
    input, weight = tensors[:2]
    layouts = [Strided(tuple(tensor.shape), tensor.stride()) for tensor in tensors]
    described = describe(layouts[0].shape, layouts[1].shape, given)
    if described is None or any(tensor.dtype is not input.dtype for tensor in tensors):
        return None
    shape, settings = described
    check_storages(input, weight)  # PyTorch may copy them as it chooses
    choice = stock.choice(input, weight, shape, *settings)
    tuned = [
        choice.on_onednn and is_tuned(work, input.dtype) for work in kinds_of_work(weight.shape, settings)
    ]
    target = Target(input.dtype, isa.current(), torch.get_num_threads())
    results = make(*layouts, *others, tuned, dense(shape, choice.output), choice, settings, target)
    return (
        None if results is None else _Plan([input.itemsize * extent(*layout) for layout in layouts], results)
    )


def kinds_of_work(weight: Sequence[int], settings: Settings) -> tuple[Work, Work, Work]:
    """The kind of work in the output, in the input's gradient and in the weight's."""
    is_grouped = settings.groups > 1
    if is_grouped and weight[1] == 1:
        of_input = of_weight = Work.DEPTHWISE_GRADIENT
    else:
        of_input, of_weight = Work.INPUT_GRADIENT, Work.WEIGHT_GRADIENT
    if settings.transposed:  # oneDNN computes its output as a plain convolution's input gradient
        return of_input, of_input, of_weight
    is_plain = not is_grouped and len(weight) < 5
    return Work.CONVOLUTION if is_plain else Work.GROUPED_CONVOLUTION, of_input, of_weight


_INPUT, _WEIGHT, _GRAD = range(3)


def _plan_forward(
    input: Strided,
    weight: Strided,
    tuned: Sequence[bool],
    out: Strided,
    choice: stock.Choice,
    settings: Settings,
    target: Target,
) -> list[_Result | None] | None:
    if tuned[0]:
        return None
    apply = passes.spread if settings.transposed else passes.correlate
    return [_Result(out, apply(input, weight, out, settings, target), _INPUT, _WEIGHT)]


def _plan_backward(
    input: Strided,
    weight: Strided,
    grad: Strided,
    wanted: Sequence[bool],
    tuned: Sequence[bool],
    out: Strided,
    choice: stock.Choice,
    settings: Settings,
    target: Target,
) -> list[_Result | None] | None:
    if grad.shape != out.shape or len(wanted) != 3:
        return None
    # oneDNN sums the bias's gradient in the weight's kernel.
    ours = [wanted[0] and not tuned[1], wanted[1] and not tuned[2], wanted[2] and not tuned[2]]
    if any(wanted) and not any(ours):
        return None
    results: list[_Result | None] = [None, None, None]
    if ours[0]:
        layout = dense(input.shape, choice.input_gradient)
        apply = passes.correlate if settings.transposed else passes.spread
        results[0] = _Result(layout, apply(grad, weight, layout, settings, target), _GRAD, _WEIGHT)
    if ours[1]:
        layout = dense(weight.shape, choice.weight_gradient)
        image, features = (grad, input) if settings.transposed else (input, grad)
        work = passes.weight_gradient(image, features, layout, settings, target)
        results[1] = _Result(layout, work, *((_GRAD, _INPUT) if settings.transposed else (_INPUT, _GRAD)))
    if ours[2]:
        results[2] = _Result(Strided(grad.shape[1:2], (1,)), passes.bias_gradient(grad, target), _GRAD, None)
    return results
