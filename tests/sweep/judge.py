"""Whether a half call gives the float64 result of the same inputs, forward and backward."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

import halfwise as hw

# In units of the dtype's `eps`, and so twice as many roundings: a composite operator rounds at each step.
ULPS = 4
# Where float32 itself loses digits, ours may lose this many times as much, since it adds in another order.
FLOAT32_ERRORS = 16


class Case(NamedTuple):
    """A call whose float arguments are float64. `torch.float64` among them stands for the dtype."""

    name: str
    function: Callable
    arguments: tuple
    differentiable: bool = True


def _in(dtype, held_by, differentiable, argument):
    if not isinstance(argument, torch.Tensor):
        return dtype if argument is torch.float64 else argument
    if argument.dtype is not torch.float64:
        return argument.clone()
    return argument.detach().to(held_by).to(dtype).requires_grad_(differentiable and argument.requires_grad)


def passes(case, dtype, held_by, upstream, wrap=lambda function: function):
    """The results and then the gradients, from inputs and upstream gradients that `held_by` holds."""
    arguments = tree_map(lambda each: _in(dtype, held_by, case.differentiable, each), case.arguments)
    torch.manual_seed(0)
    results = [y for y in tree_leaves(wrap(case.function)(*arguments)) if isinstance(y, torch.Tensor)]
    leaves = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    recorded, gradients = [y for y in results if y.requires_grad and y.layout is torch.strided], ()
    if recorded:
        generator = torch.Generator().manual_seed(0)
        grads = [upstream(y.shape, generator).to(held_by).to(y.dtype) for y in recorded]
        gradients = torch.autograd.grad(recorded, leaves, grads, allow_unused=True)
    named = {f"result {i}": y for i, y in enumerate(results)}
    named |= {f"gradient {i}": y for i, y in enumerate(gradients) if y is not None}
    return {name: y.detach().to_dense() for name, y in named.items() if y.is_floating_point()}


def centred(shape, generator):
    return torch.randn(shape, generator=generator)


def positive(shape, generator):
    """Its terms do not cancel, so a sum that stalls shows. A single one is a loss's, under a loss scale."""
    return torch.rand(shape, generator=generator) + 0.5 if len(shape) else torch.tensor(1024.0)


def excess(ours, single, exact, dtype, least_scale=0.0):
    """The largest error over its bound. Only elements whose exact value fits `dtype` count."""
    facts = torch.finfo(dtype)
    fits = (exact.abs() < facts.max * (1 - ULPS * facts.eps)) & single.isfinite()
    if not fits.any():
        return 0.0
    ours, single, exact = (x[fits].double() for x in (ours, single, exact))
    scale = exact.abs().max().clamp(min=max(facts.smallest_normal, least_scale))
    bound = ULPS * facts.eps * scale + FLOAT32_ERRORS * (single - exact).abs().max()
    return ((ours - exact).abs().nan_to_num(math.inf, math.inf).max() / bound).item()


def usual_size(case, dtype, name):
    """A gradient with one element is a sum of rounded terms, and can cancel by chance. So draw it again."""
    draws = [
        lambda shape, _, seed=seed: centred(shape, torch.Generator().manual_seed(seed))
        for seed in range(1, 5)
    ]
    return max(passes(case, torch.float64, dtype, draw)[name].abs().item() for draw in draws)


def faults(case, dtype, upstream=positive, wrap=lambda function: function):
    """What is outside the bound, as text. None if the call is random, or float64 or stock half refuses it."""
    try:
        exact, single = (passes(case, wide, dtype, upstream) for wide in (torch.float64, torch.float32))
    except Exception:
        return None
    if not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state()):
        return None  # each dtype draws other numbers
    try:
        with hw.enable():
            ours = passes(case, dtype, dtype, upstream, wrap)
    except Exception:
        try:
            passes(case, dtype, dtype, upstream, wrap)
        except Exception:
            return None
        raise
    if any(
        name.startswith("result") and y.abs().nan_to_num(0).gt(torch.finfo(dtype).max).any()
        for name, y in exact.items()
    ):
        exact = {name: y for name, y in exact.items() if name.startswith("result")}  # backward starts from ∞
    found = {name: excess(ours[name], single[name], exact[name], dtype) for name in exact}
    for name in found:
        if found[name] > 1 and name.startswith("gradient") and exact[name].numel() == 1:
            found[name] = excess(ours[name], single[name], exact[name], dtype, usual_size(case, dtype, name))
    return [f"{case.name}: {name} is {times:.3g} bounds off" for name, times in found.items() if times > 1]
