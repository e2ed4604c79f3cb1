"""Layer, RMS, batch, group and instance norm under `enable()`."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._backends.cpu.lines import walk
from halfwise._backends.cpu.norms import channels, layer
from tests.accelerate.differential import assert_pytorchs_error
from tests.guarded import guarded
from tests.lines.passes import LENGTHS, assert_rounded, both, drawn
from tests.oracle import relative_error

# The mean is 30 deviations, so rounding it to float32 costs each term 30 roundings.
ROUNDINGS = 1024
BY_ROWS = {
    "layer": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "bare layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
}
BY_CHANNELS = {
    "batch": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
    "frozen batch": lambda x, weight, bias: F.batch_norm(
        x, bias.detach() + 0, weight.detach().abs(), weight, bias
    ),
    "group": lambda x, weight, bias: F.group_norm(x, 1 + (len(weight) % 2 == 0), weight, bias),
    "bare group": lambda x: F.group_norm(x, 1),
}


def with_parameters(function, x, count, dtype):
    parameters = [
        drawn(count, dtype=dtype, mean=1, deviation=0.2) for _ in range(function.__code__.co_argcount - 1)
    ]
    return both(function, x, *parameters)


@pytest.mark.parametrize("name", ["layer", "rms"])
def test_rows_for_every_vector_width(isa, dtype, name):
    for length in LENGTHS[1:]:
        for mean, deviation in ((0, 1), (3, 0.1)):
            x = drawn(70, length, dtype=dtype, mean=mean, deviation=deviation)
            assert_rounded(*with_parameters(BY_ROWS[name], x, length, dtype), ROUNDINGS)


@pytest.mark.parametrize("name", BY_ROWS)
def test_rows_too_long_to_keep_the_parameters(dtype, name, monkeypatch):
    monkeypatch.setattr(walk, "_LONGEST_KEPT", 10)
    assert_rounded(*with_parameters(BY_ROWS[name], drawn(40, 79, dtype=dtype), 79, dtype), ROUNDINGS)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_channels_for_every_vector_width(isa, dtype, layout):
    for size in LENGTHS[1:]:
        shape = (2, 6, 2, size) if layout is torch.contiguous_format else (2, size, 90, 3)
        for name in ("batch", "group"):
            x = drawn(*shape, dtype=dtype, mean=3, deviation=0.1, layout=layout)
            ours, exact = with_parameters(BY_CHANNELS[name], x, shape[1], dtype)
            assert_rounded(
                [ours.pop(2)], [exact.pop(2)], 32 * x[:, 0].numel()
            )  # every term has the mean's error
            assert_rounded(ours, exact, ROUNDINGS)


@pytest.mark.parametrize("name", BY_CHANNELS)
@pytest.mark.parametrize("shape", [(300, 40), (2, 4, 4500), (2, 4, 3, 5, 7)], ids=str)
@pytest.mark.parametrize("is_mixed", [False, True], ids=["half", "float32 parameters"])
def test_channels_in_any_shape(dtype, name, shape, is_mixed):
    x = drawn(
        *shape, dtype=dtype, layout=torch.channels_last_3d if len(shape) == 5 else torch.contiguous_format
    )
    results = with_parameters(BY_CHANNELS[name], x, shape[1], torch.float32 if is_mixed else dtype)
    assert_rounded(*results, ROUNDINGS)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("least", [1, 1 << 30], ids=["ours", "PyTorch's kernel"])
def test_running_statistics(dtype, mode, least, monkeypatch):
    monkeypatch.setattr(walk, "MIN_ELEMENTS", least)
    x, module = drawn(5, 6, 40, dtype=dtype, mean=3, deviation=0.1), torch.nn.BatchNorm1d(6, momentum=0.3)
    exact = module.double()(x.double()).detach(), module.running_mean.clone(), module.running_var.clone()
    module.to(dtype).reset_running_stats()
    module.running_var = guarded(module.running_var, "end")
    version = module.running_var._version
    with hw.enable(), mode():
        assert_rounded((module(x).detach(), module.running_mean, module.running_var), exact, ROUNDINGS)
    assert module.running_var._version == version


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_groups_in_one_launch_give_the_bits_of_three(dtype, layout, set_threads, monkeypatch):
    monkeypatch.setattr(channels, "_TASK_ELEMENTS", 3 * 44 * 150)  # so that the last task is short
    x, found = drawn(7, 44, 50, 3, dtype=dtype, mean=1, layout=layout), []
    for threads in (1, 8):
        set_threads(threads)
        torch.manual_seed(0)
        ours, exact = with_parameters(BY_CHANNELS["group"], x, 44, dtype)
        found.append(ours)
    assert_rounded(found[0], exact, ROUNDINGS)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("least", [1, 1 << 30], ids=["ours", "PyTorch's kernel"])
def test_a_recomputation_moves_the_running_mean_as_pytorchs_does(least, monkeypatch):
    monkeypatch.setattr(walk, "MIN_ELEMENTS", least)
    x = drawn(5, 6, 40, dtype=torch.float16, mean=3).detach()

    def running_mean(dtype):
        module = torch.nn.BatchNorm1d(6).to(dtype)
        checkpoint(module, x.to(dtype), use_reentrant=False).sum().backward()
        return module.running_mean

    error = relative_error(hw.enable()(running_mean)(torch.float16), running_mean(torch.float64))
    assert error < 2 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("name", ["batch", "group"])
def test_prefetching_changes_no_bit(dtype, name, monkeypatch):
    x, found = drawn(3, 70, 100, 3, dtype=dtype, layout=torch.channels_last), []
    for most in (x.numel(), 0):
        monkeypatch.setattr(channels, "_MOST_CACHED_ELEMENTS", most)
        channels._cached_plan.cache_clear()
        torch.manual_seed(0)
        ours, exact = with_parameters(BY_CHANNELS[name], x, 70, dtype)
        found.append(ours)
    assert_rounded(found[1], exact, ROUNDINGS)
    assert all(map(torch.equal, *found))


def test_group_norms_backward_takes_an_input_with_gaps(dtype):
    """Newer versions of PyTorch save it so."""
    x, upstream = drawn(2, 6, 80, dtype=dtype, mean=3, deviation=0.1)[..., ::2], drawn(2, 6, 40, dtype=dtype)

    def gradient(x, upstream, weight):
        _, *statistics = torch.native_group_norm(x.contiguous(), weight, None, 2, 6, 40, 3, 1e-5)
        wanted = [True, False, False]
        backward = torch.ops.aten.native_group_norm_backward
        return backward(upstream, x, *statistics, weight, 2, 6, 40, 3, wanted)[:1]

    exact = gradient(x.double().contiguous(), upstream.double(), torch.ones(6).double())
    assert_rounded(hw.enable()(gradient)(x, upstream, torch.ones(6)), exact, ROUNDINGS)


def test_a_frozen_norms_gradient_ignores_an_infinite_input(dtype):
    x = drawn(2, 4, 40, dtype=dtype)
    x[0, 0, 5] = torch.inf
    ours, exact = with_parameters(BY_CHANNELS["frozen batch"], x, 4, dtype)
    assert_rounded([ours[1]], [exact[1]])


def test_an_outlier_at_the_start_of_a_long_channel(dtype):
    x = drawn(1, 2, 100_000, dtype=dtype, deviation=0.1)
    x[..., 0] = 1000
    assert_rounded(*both(BY_CHANNELS["bare group"], x), ROUNDINGS)


def test_backward_after_a_stock_forward_undoes_the_rounding_of_the_mean():
    x, weight = (
        drawn(300, 64, dtype=torch.bfloat16, mean=3, deviation=0.1),
        torch.ones(64).bfloat16().requires_grad_(),
    )
    upstream, wide = torch.rand(300, 64).bfloat16(), weight.double()
    output = F.layer_norm(x, [64], weight)
    [ours] = hw.enable()(torch.autograd.grad)(output, weight, upstream)
    [exact] = torch.autograd.grad(F.layer_norm(x.double(), [64], wide), wide, upstream.double())
    assert relative_error(ours, exact) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("name", ["layer", "rms", "batch", "group"])
def test_second_derivatives_and_transforms(name):
    function = (BY_ROWS | BY_CHANNELS)[name]

    def derivatives(x, upstream, *parameters):
        parameters = [each.requires_grad_() for each in parameters]
        [slope] = torch.autograd.grad(
            function(x.requires_grad_(), *parameters), x, upstream, create_graph=True
        )
        tangent = torch.func.jvp(lambda x: function(x, *parameters), (x.detach(),), (upstream,))[1]
        return tangent, *torch.autograd.grad(slope, [x, parameters[0]], upstream)

    inputs = [*torch.randn(2, 9, 12).half(), *torch.randn(function.__code__.co_argcount - 1, 12).half()]
    exact = derivatives(*(x.double() for x in inputs))
    for result, expected in zip(hw.enable()(derivatives)(*inputs), exact, strict=True):
        assert result.dtype is torch.float16
        assert relative_error(result, expected) < 2 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("name", ["layer", "batch", "group"])
def test_threads_change_no_bit(name, set_threads, monkeypatch):
    monkeypatch.setattr(channels, "_TASK_PIECES", 1)
    x, found = torch.randn(3000, 64).bfloat16(), []
    for count in (1, 3):
        set_threads(count)
        torch.manual_seed(0)
        found.append(with_parameters((BY_ROWS | BY_CHANNELS)[name], x, 64, x.dtype)[0])
    assert all(map(torch.equal, *found))


def test_the_default_eps_of_rms_norm_is_pytorchs(dtype):
    x = torch.full((2, 40), 1e-3, dtype=dtype)
    assert layer.fits(x, [40])
    assert torch.equal(hw.enable()(F.rms_norm)(x, [40]), F.rms_norm(x, [40]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: F.layer_norm(x, [7], w),
        lambda x, w: F.layer_norm(x, [6], w, w.float()),
        lambda x, w: F.rms_norm(x, [6], w[:5]),
        lambda x, w: F.group_norm(x, 4, w),
        lambda x, w: F.group_norm(x, 2, w.half()),
        lambda x, w: torch.batch_norm(x, w, w, None, None, False, 0.1, 1e-5, False),
        lambda x, w: F.batch_norm(x, w.detach(), w.detach().float(), w),
    ],
)
def test_errors_are_pytorchs(call):
    x, weight = torch.ones(4, 6).bfloat16(), torch.ones(6).bfloat16().requires_grad_()
    assert_pytorchs_error(lambda: call(x, weight), RuntimeError)
