"""Sums, `dot`, norms, `argmax` and `argmin` under `enable()`, and bfloat16's paired lanes."""

import math
from typing import NamedTuple

import pytest
import torch

import halfwise as hw
from halfwise._backends.cpu.jit import Pointer, kernel
from halfwise._backends.cpu.lines import walk
from tests.guarded import guarded
from tests.lines.passes import LENGTHS, assert_rounded, drawn
from tests.oracle import assert_equal, assert_same_bits

SHAPES = [(3, length) for length in (*LENGTHS, 9000)] + [(2, 300, inner) for inner in LENGTHS]


def test_norms_and_places_of_extremes(isa, dtype):
    for shape in SHAPES:
        x = drawn(*shape, dtype=dtype, mean=1)
        with hw.enable():
            norms, places = x.norm(dim=1), (x.argmax(1), x.argmin(1, keepdim=True), x.argmax())
        assert_rounded([norms], [x.double().norm(dim=1)])
        assert_equal(places, (x.double().argmax(1), x.double().argmin(1, keepdim=True), x.double().argmax()))


@pytest.mark.parametrize("dim", [0, 1])
def test_the_first_nan_or_the_first_of_equals_wins(dtype, dim):
    x = torch.zeros(5, 77, dtype=dtype)
    x[0, [70, 33, 34]], x[1, [76, 5]], x[2], x[3], x[4, 9] = 2, math.nan, -math.inf, math.inf, -0.0
    x[1, 1] = math.inf
    x = x if dim else x.t().contiguous()
    with hw.enable():
        assert (x.argmax(dim).tolist(), x.argmin(dim).tolist()) == ([33, 5, 0, 0, 0], [0, 5, 0, 0, 0])


@pytest.mark.parametrize("threads", [1, 3])
def test_one_long_line_is_exact_on_integers(dtype, threads, set_threads):
    set_threads(threads)
    x = guarded(torch.cat([torch.full((50_000,), 3), torch.full((50_001,), -3)]).to(dtype), "end")
    with hw.enable():
        results = x.sum(), x[None].sum(1, keepdim=True), x.dot(x.abs()), x.repeat(2)[::2].sum(), x.norm()
    exact = [-3, [[-3]], -9, 3 * (50_000 - 50_001), 3 * math.sqrt(100_001)]
    assert_equal(results, tuple(torch.tensor(each, dtype=dtype) for each in exact))


def test_a_norm_over_several_dimensions_and_into_float32(dtype):
    x = drawn(3, 5, 7, 9, dtype=dtype)
    for dims in ((1, 2), (-1, 2), (0, 2), None):
        with hw.enable():
            ours = torch.linalg.vector_norm(x, 2, dims, keepdim=True, dtype=torch.float32)
        assert_rounded([ours], [torch.linalg.vector_norm(x.double(), 2, dims, keepdim=True)])


class _Arguments(NamedTuple):
    x: int
    out: int


@kernel(_Arguments, walk.Walk)
def _narrow(job, task, scratch, isa, are_rows):
    for line in walk.lines(job, task, isa, are_rows, torch.bfloat16):
        for step in line.steps():
            step.store(Pointer(job.out, torch.bfloat16), step.load(Pointer(job.x, torch.float32)))


def test_paired_lanes_round_every_pattern_as_pytorch_does(isa):
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = ((torch.arange(1 << 16) << 16) + lower[:, None]).to(torch.int32).view(torch.float32)
    x = torch.where(
        x.isnan(), (x.view(torch.int32) | 1 << 22).view(torch.float32), x
    )  # quiet, as a result is
    out = torch.empty_like(x, dtype=torch.bfloat16)
    walk.bind(_narrow, walk.Shape(*x.shape, 1)).run(x.data_ptr(), out.data_ptr())
    assert_same_bits(out, x.bfloat16())
