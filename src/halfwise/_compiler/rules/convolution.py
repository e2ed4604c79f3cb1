"""Convolutions and their gradients, as steps of the convolution kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ..._backends.cpu import chain
from ..._backends.cpu.convolution import passes
from ..._backends.cpu.convolution.launch import kinds_of_work
from ..._backends.cpu.convolution.shapes import Settings, Strided, Target, describe, output_shape
from ..._backends.cpu.native import is_tuned
from ..formulas import Buffer, Formula, Unsupported, load, number
from ..lowering import Lowering, Rule
from ..sizes import layout_of, symbols_in, typical
from ..steps import ABSENT, Step, recipe
from ..usage import traced
from .products import require_half


def _settings(
    low: Lowering, x: fx.Node, weight: fx.Node, given: Sequence[Any], passes_run: Sequence[bool]
) -> Settings:
    dtype, filters, _ = low.layout(weight)
    flat = [tuple(each) if isinstance(each, list | tuple) else each for each in given]
    shape = low.layout(x).shape
    if symbols_in((filters, shape[1])) or any(isinstance(each, fx.Node) for each in _numbers(flat)):
        raise Unsupported("its filters or its settings vary")
    described = describe(tuple(map(typical, shape)), filters, Settings._make(flat))
    if described is None:
        raise Unsupported("its shapes do not match")
    kinds = kinds_of_work(filters, described[1])
    if any(is_run and is_tuned(work, dtype) for is_run, work in zip(passes_run, kinds, strict=True)):
        raise Unsupported("oneDNN is faster with this CPU's half instructions")
    return described[1]


def _numbers(settings: Sequence[Any]) -> list[Any]:
    return [item for each in settings for item in (each if isinstance(each, tuple) else [each])]


def _sizes(x: Formula) -> tuple[Any, ...]:
    return x.shape, x.access.strides


def _add(
    low: Lowering,
    work: Callable[..., passes.Pass],
    settings: Settings,
    windows: Formula,
    factor: Formula,
    result: Any,
    bias: Formula | None = None,
) -> Buffer:
    buffer = Buffer(layout_of(result))
    out = load(buffer)
    sides = zip(factor.shape[2:], settings.stride, settings.dilation, strict=True)
    if work is passes.spread and any(
        taps < stride or math.gcd(stride, gap) > 1 for taps, stride, gap in sides
    ):
        # Some pixels meet no tap, and the kernels do not write them.
        channels = [None, 0, *[None] * len(settings.stride)]
        low.store(bias.picked(out.shape, channels) if bias else number(0.0, out.shape).cast(out.dtype), out)
    operands = (windows.access, factor.access, out.access, bias.access if bias else ABSENT)
    sizes = (_sizes(windows), _sizes(factor), buffer.layout[1:])
    low.driver.add(Step(recipe(_bind, work, settings, out.dtype), sizes, operands))
    return buffer


def _bind(work: Callable[..., passes.Pass], settings: Settings, dtype: Any, *arguments: Any) -> chain.Step:
    *layouts, isa, threads = arguments
    steps = work(*(Strided(*each) for each in layouts), settings, Target(dtype, isa, threads)).steps
    order = {False: (0, 1, 2, 3), True: (1, 0, 2, 3)}
    return chain.Step(*((launch, [*map(chain.Operand, order[swapped])]) for launch, swapped in steps))


def _convolution(
    low: Lowering, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, *given: Any
) -> Buffer:
    require_half(x, weight, bias)
    settings = _settings(low, x, weight, given, (True, False, False))
    added = low.stored(bias) if bias else None
    if added:
        if len(added.shape) != 1:
            raise Unsupported("its shapes do not match")
        low.assume_equal(added.shape, low.layout(node).shape[1:2])
        added = added if added.access.strides == (1,) or added.shape == (1,) else low.temporary(added)
    work = passes.spread if settings.transposed else passes.correlate
    return _add(low, work, settings, low.stored(x), low.stored(weight), traced(node), added)


def _convolution_backward(
    low: Lowering, node: fx.Node, grad: fx.Node, x: fx.Node, weight: fx.Node, bias_sizes: Any, *given: Any
) -> list[Buffer | None]:
    require_half(grad, x, weight)
    *given_settings, wanted = given
    settings = _settings(low, x, weight, given_settings, (False, wanted[0], wanted[1] or wanted[2]))
    upstream, results = low.stored(grad), traced(node)
    low.assume_equal(upstream.shape, output_shape(low.layout(x).shape, low.layout(weight).shape, settings))
    gradients: list[Buffer | None] = [None, None, None]
    if wanted[0]:
        work = passes.correlate if settings.transposed else passes.spread
        gradients[0] = _add(low, work, settings, upstream, low.stored(weight), results[0])
    if wanted[1]:
        pair = (upstream, low.stored(x)) if settings.transposed else (low.stored(x), upstream)
        gradients[1] = _add(low, passes.weight_gradient, settings, *pair, results[1])
    if wanted[2]:
        total = upstream.reduced("sum", [0, *range(2, len(upstream.shape))])
        gradients[2] = buffer = Buffer(layout_of(results[2]))
        low.store(total.picked(total.shape[1:2], [1]), load(buffer))
    return gradients


RULES = {
    "convolution": Rule(_convolution, fuses=False),
    "convolution_backward": Rule(_convolution_backward, fuses=False),
}
