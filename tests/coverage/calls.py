"""PyTorch's float32 samples as calls in any dtype, and the comparison with float32 on the same values."""

import itertools
import os
import random

import torch
from torch.utils._pytree import tree_leaves, tree_map

import halfwise as hw
from tests.accelerate.differential import outcome

# OP_DB_SAMPLES=0 takes them all.
MOST_SAMPLES = int(os.environ.get("OP_DB_SAMPLES", 5))


def chosen(samples, most=MOST_SAMPLES):
    everything = list(itertools.islice(samples, 40 * MOST_SAMPLES or None))
    return random.Random(0).sample(everything, min(len(everything), most)) if MOST_SAMPLES else everything


def in_dtype(tree, dtype, held_by):
    """Fresh leaves in `dtype`, with the values that `held_by` rounds them to."""

    def convert(x):
        if not isinstance(x, torch.Tensor):
            return dtype if x is torch.float32 else x
        rounded = x.detach().to(held_by).to(dtype) if x.dtype is torch.float32 else x.detach().clone()
        return rounded.requires_grad_(x.requires_grad)

    return tree_map(convert, tree)


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def gradients(results, arguments, held_by, **settings):
    """For random upstream gradients that `held_by` holds."""
    leaves, recorded = ([x for x in tensors(tree) if x.requires_grad] for tree in (arguments, results))
    if not (leaves and recorded):
        return []
    generator = torch.Generator().manual_seed(0)
    dense = [y.to_dense() if y.layout is not torch.strided else y for y in recorded]
    # The phase of a complex eigenvector is arbitrary, and PyTorch refuses a loss that depends on it.
    real = [y.abs() if y.is_complex() else y for y in dense]
    upstream = [torch.randn(y.shape, generator=generator).to(held_by).to(y.dtype) for y in real]
    return torch.autograd.grad(real, leaves, upstream, allow_unused=True, **settings)


def both_passes(function, arguments, dtype, held_by):
    arguments = in_dtype(arguments, dtype, held_by)
    torch.manual_seed(0)
    results = function(*arguments)
    return tensors([results, gradients(results, arguments, held_by)])


def assert_rounded_once(ours, single, dtype):
    """Floats are `dtype`, and within one rounding. All else is as float32 has it."""
    assert [y.dtype for y in ours] == [dtype if y.dtype is torch.float32 else y.dtype for y in single]
    for found, wanted in zip(ours, single, strict=True):
        found, wanted = (y.detach().to_dense() for y in (found, wanted))
        if not (wanted.is_floating_point() or wanted.is_complex()):
            assert torch.equal(found, wanted)
        elif wanted.numel():
            limits = torch.finfo(found.dtype)
            fits = wanted.abs().nan_to_num(0) <= limits.max
            # Beside the rounding, float32's own last bits, which depend on where its operands lie in memory.
            noise = 64 * torch.finfo(torch.float32).eps * wanted.abs().nan_to_num(0, 0).max().item()
            torch.testing.assert_close(
                found.to(wanted.dtype)[fits],
                wanted[fits],
                rtol=limits.eps / 2,
                atol=limits.tiny * limits.eps + noise,
                equal_nan=True,
            )
            assert not (found[~fits].abs() < limits.max).any()


def check(function, arguments, dtype, compares=True, run=both_passes):
    """If float32 takes the call, so does `dtype`. Returns whether that is thanks to `enable()`."""
    with hw.disable():
        single = outcome(lambda: run(function, arguments, torch.float32, dtype))
        is_new = isinstance(outcome(lambda: run(function, arguments, dtype, dtype)), Exception)
    if isinstance(single, Exception):
        return False
    with hw.enable():
        ours = run(function, arguments, dtype, dtype)
    if is_new and compares:
        assert_rounded_once(ours, single, dtype)
    return is_new


def of_sample(info, sample):
    def function(first, others, keywords):
        return info(first, *others, **keywords)

    return function, (sample.input, sample.args, sample.kwargs)
