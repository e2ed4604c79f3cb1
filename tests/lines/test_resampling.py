"""Bilinear upsampling and average pooling under `enable()`."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

from halfwise._backends.cpu.resampling import launch
from tests.lines.passes import assert_rounded, both, drawn
from tests.spies import calls_to


def bilinear(rng):
    sizes = {"size": rng.choices([1, 2, 9, 40], k=2)}, {"scale_factor": rng.choice([0.6, 1.05, 2, 3.3])}
    return functools.partial(
        F.interpolate, mode="bilinear", align_corners=rng.random() < 0.5, **rng.choice(sizes)
    )


def pooling(rng):
    window, stride = rng.choices([1, 2, 3, 4], k=2), rng.choices([1, 2, 5], k=2)
    padding = [rng.randint(0, size // 2) for size in window]
    flags = rng.random() < 0.5, rng.random() < 0.5, rng.choice([None, None, 7])
    return lambda x: F.avg_pool2d(x, window, stride, padding, *flags)


def adaptive(rng):
    return functools.partial(F.adaptive_avg_pool2d, output_size=rng.choices([2, 3, 7, 45], k=2))


@pytest.mark.parametrize("operator", [bilinear, pooling, adaptive])
def test_against_float64(isa, dtype, operator, monkeypatch):
    rng, plans = random.Random(0), calls_to(monkeypatch, launch, "_plan")
    for _ in range(25):
        shape = 2, rng.choice([1, 3, 64, 77]), rng.choice([4, 5, 13]), rng.choice([4, 7, 41])
        x = drawn(*shape, dtype=dtype, layout=rng.choice([torch.contiguous_format, torch.channels_last]))
        ours, exact = both(operator(rng), x)
        assert_rounded(ours, exact)
        assert ours[0].stride() == exact[0].stride()
    assert len(plans) == 2 * 25


def test_a_window_too_large_to_plan_still_sums_in_float32(monkeypatch):
    monkeypatch.setattr(launch, "_MOST_ENTRIES", 100)
    x = drawn(1, 2, 1200, dtype=torch.bfloat16)
    assert_rounded(*both(lambda x: F.avg_pool1d(x, 600, 1), x), 600)
