"""The functions of fused kernels against float64, on every instruction set."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.harness import assert_exact, compiled, guard_buffers, guarded, integers

# With the most ulps of float32 by which each may err.
FUNCTIONS = {
    torch.exp: 2,
    torch.expm1: 3,
    torch.log: 3,
    torch.log1p: 4,
    torch.sin: 1,
    torch.cos: 1,
    torch.erf: 4,
    torch.tanh: 4,
    torch.sigmoid: 4,
    torch.sqrt: 0.5,
    torch.rsqrt: 2,
    **dict.fromkeys((torch.round, torch.floor, torch.ceil, torch.trunc), 0),
}


def all_of(x):
    return [function(x) for function in FUNCTIONS]


def floats():
    """Of every size, with many near 1, the values that are nearest to multiples of π/2, and the edges."""
    bits = torch.randint(-(2**31), 2**31, [30_000]).int().view(torch.float32)
    edges = [
        0.0,
        -0.0,
        math.inf,
        -math.inf,
        math.nan,
        0.5,
        1.5,
        -2.5,
        88.72,
        88.73,
        -103.9,
        1e-45,
        16367173 * 2.0**72,
    ]
    return torch.cat(
        [bits, 4 * torch.randn(30_000), torch.arange(1, 2000) * (math.pi / 2), torch.tensor(edges)]
    )


def test_they_are_within_a_few_ulps_in_float32(isa, graphs):
    x = floats()
    for (function, ulps), found, exact in zip(
        FUNCTIONS.items(), compiled(all_of)(x), all_of(x.double()), strict=True
    ):
        rounded = exact.float()
        spacing = torch.nextafter(rounded.abs(), torch.tensor(math.inf)).double() - rounded.abs()
        is_same = (found == rounded) | (found.isnan() & rounded.isnan())
        assert (is_same | ((found - exact).abs() <= ulps * spacing)).all(), function
        assert torch.equal(found.signbit()[x == 0], rounded.signbit()[x == 0]), function
    assert not graphs.left


def test_a_lane_and_a_scalar_get_the_same_bits():
    x, function = floats()[30_000:30_064], compiled(all_of)
    in_lanes, alone = function(x), [function(each.clone()) for each in x.split(1)]
    for vector, scalars in zip(in_lanes, zip(*alone, strict=True), strict=True):
        torch.testing.assert_close(vector, torch.cat(scalars), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("side", ["start", "end"])
def test_loops_of_every_kind_and_remainder(isa, side, monkeypatch):
    def function(x, index):
        moved = x.t().contiguous(), F.embedding(index, x) * 2, x.gather(1, index.expand(len(x), -1))
        return *moved, x.sum(0), x - x.amax(1, keepdim=True), x - x.amin(0), (x > 0).int(), x.clone()

    guard_buffers(monkeypatch, side)
    for rows, columns in [(5, 3), (7, 33), (18, 47), (35, 64)]:
        index = torch.randint(3, [columns + 6])
        assert_exact(
            function, guarded(integers(rows, columns, dtype=torch.float16), side), index, dynamic=True
        )


@pytest.mark.parametrize(
    "kind", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool], ids=str
)
def test_integers_wrap_and_compare_as_in_eager(kind, graphs):
    def function(x, y):
        mixed = (x + y) * y
        return (
            mixed,
            mixed < y,
            ~x,
            x.maximum(y),
            mixed.sum(0),
            x.amin(0),
            mixed.float(),
            mixed.to(torch.int8),
        )

    x, y = (
        torch.randint(-(2**62), 2**62, (2, 5, 37)).to(kind)
        if kind is not torch.bool
        else torch.rand(2, 5, 37) < 0.5
    )
    torch.testing.assert_close(compiled(function)(x, y), function(x, y), rtol=0, atol=0)
    assert not graphs.left
