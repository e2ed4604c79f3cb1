"""PyTorch's own samples, for every operator that `enable()` takes over, against stock half and float64."""

import contextlib
import functools
import math
import os
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import halfwise as hw
from halfwise._accelerate import table
from halfwise._backends.cpu.lines import walk
from tests.accelerate.differential import (
    assert_no_worse,
    assert_other_forms_agree,
    assert_same_error,
    calls_made,
    converted,
    outcome,
)
from tests.accelerate.samples import ELSEWHERE, SAMPLES, samples, variants

# Of each variant's samples, since pooling alone has over a thousand. OP_DB_SAMPLES=0 runs them all.
MOST_SAMPLES = int(os.environ.get("OP_DB_SAMPLES", 16))
# How many of a row's calls are repeated in the other forms, once every form has been reached.
MOST_REPEATS = 4 if MOST_SAMPLES else math.inf


def family(overload):
    return overload.partition(".")[0].removesuffix("_")


def forward_and_backward(info, sample, dtype, wide=False):
    """The results, then the gradients for a random upstream gradient that `dtype` holds exactly."""
    first, others, keywords = converted((sample.input, sample.args, sample.kwargs), dtype, wide)
    results = tree_leaves(info(first, *others, **keywords))
    leaves = [x for x in tree_leaves((first, others, keywords)) if getattr(x, "requires_grad", False)]
    if not (recorded := [result for result in results if result.requires_grad]):
        return results
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(y.shape, generator=generator).to(dtype).to(y.dtype) for y in recorded]
    gradients = torch.autograd.grad(recorded, leaves, upstream, allow_unused=True)
    return [*results, *gradients]


@contextlib.contextmanager
def about(info, sample):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{info.full_name} of {sample.summary()}: {error}") from error


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def test_the_overrides_without_samples_are_tested_elsewhere():
    assert set(ELSEWHERE) <= {override.name for group in table.OVERRIDES.values() for override in group}
    assert all((Path(__file__).parents[2] / file).is_file() for file in ELSEWHERE.values())


def assert_invalid_samples_fail_alike(info, dtype):
    """They are float32, and so would pass every override by."""

    def run(sample, wide=False):
        first, others, keywords = converted((sample.input, sample.args, sample.kwargs), dtype, wide)
        return info(first, *others, **keywords)

    for invalid in info.error_inputs("cpu") if info.error_inputs_func else ():
        call = functools.partial(run, invalid.sample_input)
        if "not implemented for" in str(stock := outcome(call)) and info.name.startswith("histogram"):
            stock = outcome(functools.partial(call, wide=True))
        with hw.enable(), about(info, invalid.sample_input):
            assert_same_error(outcome(call), stock)


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(name, dtype, own_kernels, monkeypatch):
    monkeypatch.setattr(walk, "MIN_ELEMENTS", 1)
    required = SAMPLES[name]
    families = set(map(family, required))
    reached, repeats = set(), 0
    for info in variants(name):
        assert_invalid_samples_fail_alike(info, dtype)
        for sample in samples(info, dtype, MOST_SAMPLES):
            run = functools.partial(forward_and_backward, info, sample, dtype)
            with hw.enable():
                ours = outcome(run)
            with about(info, sample):
                assert_no_worse(ours, outcome(run), outcome(functools.partial(run, wide=True)), dtype)
                if families and (required - reached or repeats < MOST_REPEATS):
                    for call in calls_made(run, families, dtype):
                        reached |= assert_other_forms_agree(call, required)
                        repeats += 1
    assert not required - reached, "no sample reaches these"


def test_a_worse_result_is_rejected(dtype):
    exact = torch.randn(5, 7, dtype=torch.float64)
    good = exact.to(dtype)
    assert_no_worse([good], [good * 1.05], [exact], dtype)
    poisoned = good.clone()
    poisoned[1, 2] = torch.nan
    worse = good * (1 + 2 * torch.finfo(dtype).eps)
    for bad in ([worse], [poisoned], [good.float()], [good.t().contiguous().t()], [None], RuntimeError("no")):
        with pytest.raises(AssertionError):
            assert_no_worse(bad, [good], [exact], dtype)
    for bad in ([good], RuntimeError("another cause"), IndexError("a cause")):
        with pytest.raises(AssertionError):
            assert_no_worse(bad, RuntimeError("a cause"), RuntimeError("a cause"), dtype)
