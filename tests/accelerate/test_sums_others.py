"""The rarer operators whose stock half kernels stall, each on a sum of thousands of terms."""

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._accelerate import pieces
from tests.accelerate.differential import assert_pytorchs_error
from tests.oracle import UNIT_ROUNDOFF, assert_rounded_once, assert_same_bits

TERMS = 8192
FIRST = torch.zeros(TERMS, dtype=torch.long)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def peaked(x):
    """One element wins every window that holds it."""
    peak = torch.zeros_like(x)
    peak[(..., *(size // 2 for size in x.shape[2:]))] = 5
    return x + peak


def coo(values):
    return torch.sparse_coo_tensor(torch.stack([FIRST, torch.arange(TERMS) % 2]), values, (2, 3, 4))


# A function that keeps positive numbers positive, so no sum cancels, and its inputs' shapes.
CASES = {
    "replicate 1d": (lambda x: F.pad(x, (4000, 4000), "replicate"), (3, 2, 2)),
    "replicate 2d": (lambda x: F.pad(channels_last(x), (50,) * 4, "replicate"), (3, 2, 2, 2)),
    "replicate 3d": (lambda x: F.pad(x, (14,) * 6, "replicate"), (3, 1, 2, 2, 2)),
    "avg_pool2d": (lambda x: F.avg_pool2d(channels_last(x), 16, 1), (3, 2, 32, 32)),
    "max_pool2d": (lambda x: F.max_pool2d(peaked(x), 24, 1), (3, 1, 48, 48)),
    "max_pool3d": (lambda x: F.max_pool3d(peaked(x), 7, 1), (3, 1, 14, 14, 14)),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 100), (3, 2, 2, 2)),
    "adaptive_avg_pool3d, up": (lambda x: F.adaptive_avg_pool3d(x, 28), (3, 1, 2, 2, 2)),
    "adaptive_avg_pool3d, down": (lambda x: F.adaptive_avg_pool3d(x, 2), (3, 1, 32, 32, 32)),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 64), (3, 2, 1, 1)),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(x, 16), (3, 2, 1, 1, 1)),
    "grid_sample 2d": (
        lambda x: F.grid_sample(x, x.new_zeros(3, 64, 64, 2), align_corners=True),
        (3, 2, 2, 2),
    ),
    "grid_sample 3d": (
        lambda x: F.grid_sample(x, x.new_zeros(3, 16, 16, 16, 3), align_corners=True),
        (3, 2, 2, 2, 2),
    ),
    "fold": (lambda x: F.fold(x, 40, 20), (3, 400, 21 * 21)),
    "fold, unbatched": (lambda x: F.fold(x, 40, 20), (400, 21 * 21)),
    "unfold": (lambda x: F.unfold(x, 20), (3, 1, 40, 40)),
    "Tensor.unfold": (lambda x: x.unfold(1, 400, 2), (2, 800, 2)),
    "as_strided": (lambda x: x.as_strided((400, 400), (1, 1)), (800,)),
    "put": (lambda x, source: x.put(FIRST, source, accumulate=True), (2, 2), (TERMS,)),
    "segment sum": (lambda x: torch.segment_reduce(x, "sum", lengths=torch.tensor([TERMS])), (TERMS, 2)),
    "segment mean": (lambda x: torch.segment_reduce(x, "mean", lengths=torch.tensor([TERMS])), (TERMS, 2)),
    "index mean": (lambda x, source: x.index_reduce(0, FIRST[1:], source, "mean"), (2, 3), (TERMS - 1, 3)),
    "index mean of new": (
        lambda x, source: x.index_reduce(0, FIRST, source, "mean", include_self=False),
        (2, 3),
        (TERMS, 3),
    ),
    "addbmm": (torch.addbmm, (2, 2), (TERMS // 2, 2, 2), (TERMS // 2, 2, 2)),
    "addbmm_": (lambda x, a, b: x.clone().addbmm_(a, b), (2, 2), (TERMS // 2, 2, 2), (TERMS // 2, 2, 2)),
    "bilinear": (F.bilinear, (3, 2), (3, 2), (1024, 2, 2)),
    "histc": (lambda x: torch.histc(x.detach(), 2, 0, 8), (TERMS - 100,)),
    "coalesce": (lambda values: coo(values.detach()).coalesce().values(), (TERMS, 4)),
    "to_dense": (lambda values: coo(values.detach()).to_dense(), (TERMS, 4)),
}


def results(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    if not out.requires_grad:
        return [out]
    upstream = torch.randint(1, 4, out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:.*(in beta|invariant checks)")
def test_a_long_sum_is_rounded_once(case, dtype, own_kernels, monkeypatch):
    monkeypatch.setattr(pieces, "ELEMENTS", 1)
    function, *shapes = CASES[case]
    inputs = [(torch.randint(8, 16, shape) / 8).to(dtype) for shape in shapes]
    stock = results(function, inputs)
    with hw.enable():
        ours = results(function, inputs)
    for actual, theirs, exact in zip(
        ours, stock, results(function, [x.double() for x in inputs]), strict=True
    ):
        assert (actual.dtype, actual.stride()) == (dtype, theirs.stride())
        assert_rounded_once(actual, exact, TERMS * UNIT_ROUNDOFF * exact)


@pytest.mark.parametrize("shape", [(TERMS, 5), (2, 5, 64, 64)], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_mean_loss_of_many_rows(dtype, shape, weighted):
    """In float16 their sum is out of range."""
    x, target = (-10 - torch.rand(shape)).to(dtype), torch.randint(5, (shape[0], *shape[2:]))
    target[target == 3] = -100
    weight = (torch.rand(5) + 1).to(dtype) if weighted else None
    with hw.enable():
        actual = F.nll_loss(x, target, weight)
    exact = F.nll_loss(x.double(), target, weight.double() if weighted else None)
    assert_rounded_once(actual, exact, 2 * TERMS * UNIT_ROUNDOFF * exact)


def test_a_class_out_of_range_gets_pytorchs_error(dtype):
    def loss():
        return F.nll_loss(torch.zeros(3, 5, dtype=dtype), torch.tensor([0, 5, 1]), torch.ones(5, dtype=dtype))

    assert_pytorchs_error(loss, IndexError)


@pytest.mark.filterwarnings("ignore:.*invariant checks")
def test_a_sparse_embedding_gradient(dtype):
    table = torch.zeros(9, 4, dtype=dtype, requires_grad=True)
    with hw.enable():
        F.embedding_bag(
            torch.tensor([[7, 2]]).repeat(TERMS, 1), table, mode="sum", sparse=True
        ).sum().backward()
        summed = table.grad.coalesce()
    assert summed.indices().tolist() == [[2, 7]]
    assert summed.values().eq(TERMS).all()


def test_autocast_does_not_reach_the_float32_kernels():
    inputs = [torch.randn(shape).half() for shape in ((5, 16), (5, 16), (3, 16, 16))]
    with hw.enable():
        expected = F.bilinear(*inputs)
        with torch.autocast("cpu", torch.bfloat16):
            assert_same_bits(F.bilinear(*inputs), expected)
