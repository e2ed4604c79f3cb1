"""A call under `enable()` on guarded tensors, beside the same call in float64."""

import torch

import halfwise as hw
from tests.gradients import with_gradients
from tests.guarded import guarded
from tests.oracle import UNIT_ROUNDOFF, assert_rounded_once

# A remainder of every kind, for 4, 8 and 16 lanes: none, under a vector, whole vectors, and both.
LENGTHS = (1, 3, 8, 31, 64, 77, 200)


def drawn(*shape, dtype, mean=0.0, deviation=1.0, layout=torch.contiguous_format):
    return guarded((torch.randn(shape) * deviation + mean).to(dtype).contiguous(memory_format=layout), "end")


def both(function, *inputs):
    """Ours and float64's: the output, and then each input's gradient."""
    wide = [x.double() for x in inputs]
    model = function(*wide)
    upstream = guarded(torch.rand_like(model).add_(0.5).to(inputs[0].dtype), "end")
    with hw.enable():
        ours = with_gradients(function, inputs, upstream)
    return ours, with_gradients(function, wide, upstream.double())


def assert_rounded(ours, exact, roundings=64):
    """Each is rounded once, from within so many float32 roundings of its largest element, or of 1."""
    for result, expected in zip(ours, exact, strict=True):
        assert_rounded_once(result, expected, roundings * UNIT_ROUNDOFF * expected.abs().max().clamp(min=1))
