"""Arithmetic on strides, against PyTorch's."""

import random

import torch

from halfwise._backends.operands import overlap_in_part
from halfwise._backends.strides import elementwise_strides
from tests.accelerate.differential import outcome
from tests.accelerate.traits import scrambled


def test_an_elementwise_result_is_laid_out_as_pytorchs():
    rng = random.Random(0)
    for _ in range(3000):
        block = torch.zeros(rng.choices([1, 1, 2, 3], k=rng.randint(0, 5)))
        x, y = scrambled(block, rng), scrambled(block, rng)
        assert elementwise_strides(x.shape, x.stride()) == x.neg().stride()
        assert elementwise_strides(x.shape, x.stride(), y.stride()) == (x * y).stride()


def test_overlap_is_judged_as_by_pytorch():
    memory = torch.zeros(20)
    views = [memory[at:].as_strided((2, 3), steps) for at in (0, 1, 6) for steps in ((3, 1), (1, 2), (6, 2))]
    refusals = [
        isinstance(outcome(lambda x=x, y=y: torch.neg(x, out=y)), Exception) for x in views for y in views
    ]
    assert [overlap_in_part(y, x) for x in views for y in views] == refusals
    assert any(refusals)
