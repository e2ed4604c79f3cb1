"""Softmax, log-softmax and cross entropy under `enable()`."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from benchmarks.audit import peak_allocated
from halfwise._backends.cpu.lines import walk
from tests.accelerate.differential import assert_pytorchs_error
from tests.gradients import gradient, with_gradients
from tests.guarded import guarded
from tests.lines.passes import LENGTHS, assert_rounded, both, drawn
from tests.oracle import UNIT_ROUNDOFF, assert_rounded_once, assert_same_bits, relative_error

SHAPES = [(3, length) for length in LENGTHS] + [(2, 5, inner) for inner in LENGTHS]


def test_log_softmax(isa, dtype):
    for shape in SHAPES:
        # The gradient's terms are as large as the sum of the upstream gradient.
        assert_rounded(*both(lambda x: x.log_softmax(1), drawn(*shape, dtype=dtype, deviation=3)), 4 * 64)


def test_softmax(isa, dtype):
    for shape in SHAPES:
        x, upstream = (drawn(*shape, dtype=dtype, deviation=3) for _ in range(2))
        with hw.enable():
            y, grad = with_gradients(lambda x: x.softmax(1), [x], upstream)
        exact = x.double().softmax(1)
        assert_rounded_once(y, exact, 64 * UNIT_ROUNDOFF * exact)
        shares = y.double() / y.double().sum(1, keepdim=True)
        slopes = upstream - (upstream * shares).sum(1, keepdim=True)
        assert_rounded_once(grad, y * slopes, 64 * UNIT_ROUNDOFF * y.double() * upstream.abs().max())


def test_a_row_too_long_to_keep(dtype, monkeypatch):
    x = drawn(3, 77, dtype=dtype)
    calls = [
        functools.partial(both, functools.partial(each, dim=1), x) for each in (F.softmax, F.log_softmax)
    ]
    found = []
    for longest in (77, 76):
        monkeypatch.setattr(walk, "_LONGEST_KEPT", longest)
        torch.manual_seed(0)
        found.append([result for call in calls for result in call()[0]])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("dim", [0, 1])
def test_infinities_and_nan(dtype, function, dim):
    x = torch.zeros(5, 40, dtype=dtype)
    x[0, 1:], x[1], x[2, 35], x[3, 3], x[4, 39] = -math.inf, -math.inf, math.inf, math.nan, math.nan
    x = x if dim else x.t().contiguous()
    assert_same_bits(hw.enable()(function)(x, dim), function(x.double(), dim).to(dtype))


def test_the_gradient_of_a_probability_near_one(dtype):
    x, upstream = torch.tensor([[8.0, 0.0]], dtype=dtype), torch.tensor([[1024.0, 0.0]], dtype=dtype)
    exact = gradient(lambda x: x.softmax(1), x.double(), upstream.double())
    assert (
        relative_error(hw.enable()(gradient)(lambda x: x.softmax(1), x, upstream), exact)
        < torch.finfo(dtype).eps
    )


def targets(kind, shape, dtype):
    if kind == "classes":
        classes = torch.randint(shape[1], (shape[0], *shape[2:]))
        classes.view(-1)[1] = -100
        return guarded(classes, "end")
    return guarded(torch.rand(shape).softmax(1).to(dtype), "end")


def loss_of(target, weight=None, **options):
    def like(tensor, x):
        return tensor.double() if x.dtype is torch.float64 and tensor.is_floating_point() else tensor

    return lambda x: F.cross_entropy(
        x, like(target, x), None if weight is None else like(weight, x), **options
    )


@pytest.mark.parametrize("kind", ["classes", "shares"])
def test_cross_entropy_for_every_vector_width(isa, dtype, kind):
    for shape in SHAPES:
        weight = guarded(torch.rand(shape[1]).add(0.5).to(dtype), "end")
        loss = loss_of(targets(kind, shape, dtype), weight, label_smoothing=0.2, reduction="none")
        assert_rounded(*both(loss, drawn(*shape, dtype=dtype, deviation=3)))


@pytest.mark.parametrize("kind", ["classes", "shares"])
@pytest.mark.parametrize("shape", [(5, 77), (2, 5, 77)], ids=str)
def test_cross_entropys_options(dtype, kind, shape):
    weights = None, torch.rand(shape[1]).add(0.5).to(dtype)
    for weight, smoothing, reduction in itertools.product(weights, (0, 0.1), ("mean", "sum")):
        loss = loss_of(targets(kind, shape, dtype), weight, label_smoothing=smoothing, reduction=reduction)
        assert_rounded(*both(loss, drawn(*shape, dtype=dtype)))


def test_float32_shares_give_a_float32_loss():
    x, shares = drawn(4, 77, dtype=torch.bfloat16), torch.rand(4, 77).softmax(1)
    ours, exact = both(loss_of(shares), x)
    assert [each.dtype for each in ours] == [torch.float32, torch.bfloat16]
    assert_rounded(ours, exact)


def test_masked_classes_and_ignored_rows(dtype):
    x = drawn(4, 40, dtype=dtype)
    x[:, 5:9] = -math.inf
    assert_rounded(*both(loss_of(torch.tensor([0, 3, 39, 3]), ignore_index=3), x))
    (loss, grad), _ = both(loss_of(torch.full((4,), -100)), x)
    assert loss.isnan()
    assert not grad.any()


@pytest.mark.parametrize("bad", [-1, 7, (1 << 32) + 1])
@pytest.mark.parametrize("shape", [(3, 7), (1, 7, 40)], ids=str)
def test_a_class_out_of_range_gets_pytorchs_error(bad, shape):
    target = torch.zeros(shape[0], *shape[2:], dtype=torch.long)
    target.view(-1)[2] = bad
    assert_pytorchs_error(lambda: F.cross_entropy(torch.ones(shape).bfloat16(), target), IndexError)


@pytest.mark.parametrize(
    "function", [lambda x: x.log_softmax(1), loss_of(torch.tensor([1, 2, 0]), label_smoothing=0.1)]
)
def test_second_derivatives_and_transforms(function):
    def derivatives(x):
        [slope] = torch.autograd.grad(function(x.requires_grad_()).square().sum(), x, create_graph=True)
        tangent = torch.func.jvp(function, (x.detach(),), (x.detach(),))[1]
        return (
            tangent,
            torch.func.grad(lambda x: function(x).sum())(x),
            *torch.autograd.grad((slope * x).sum(), x),
        )

    x = torch.randn(3, 9).half()
    for result, expected in zip(hw.enable()(derivatives)(x), derivatives(x.double()), strict=True):
        assert result.dtype is torch.float16
        assert relative_error(result, expected) < 2 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize(
    "function", [lambda x: x.softmax(1), lambda x: x.log_softmax(1), loss_of(torch.arange(256))]
)
def test_threads_change_no_bit(function, set_threads):
    x, found = torch.randn(256, 1000).bfloat16(), []
    for count in (1, 3):
        set_threads(count)
        torch.manual_seed(0)
        found.append(both(function, x)[0])
    assert all(map(torch.equal, *found))


def test_cross_entropy_holds_only_a_half_copy_and_the_gradient(monkeypatch):
    monkeypatch.undo()  # the allocator does not see guarded memory
    x, target = torch.randn(256, 1000).bfloat16().requires_grad_(), torch.arange(256)
    with hw.enable():
        peak = peak_allocated(lambda: F.cross_entropy(x, target).backward())[1]
    assert 2 * x.nbytes <= peak < 2.1 * x.nbytes
