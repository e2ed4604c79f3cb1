"""The kernel and its plain PyTorch version: the same bits, and no bias."""

import pytest
import torch

import halfwise as hw
from halfwise._backends.cpu import update as kernel
from halfwise._backends.reference import update as reference
from halfwise._backends.update_rules import Numbers, Rule
from tests.guarded import guarded
from tests.oracle import assert_same_bits

NUMBERS = Numbers(0.01, -0.5, 0.1, 0.001, 0.9, 0.1, 0.99, 0.01, 1.5, 1e-8)
# Each with the number of its state's tensors.
RULES = [(Rule("adam"), 2), (Rule("adam", True, has_float16_squares=True), 3), (Rule("sgd", True, True), 1)]


@pytest.mark.parametrize(("rule", "count"), RULES, ids=["adam", "amsgrad", "sgd"])
def test_the_kernel_gives_the_plain_versions_bits(rule, count, isa, dtype, set_threads):
    dtypes = dtype, dtype, *[dtype if count == 3 else torch.bfloat16] * count
    for length, side, threads in ((1, "start", 1), (77, "end", 1), (140_001, "end", 3)):
        set_threads(threads)
        drawn = [(torch.randn(length) * 10 ** (torch.rand(length) * 12 - 8)).to(kind) for kind in dtypes]
        drawn[3:] = [x.abs() for x in drawn[3:]]
        drawn[1][-3:] = torch.tensor([torch.inf, torch.nan, 0])[-length:]
        ours = [guarded(x, side) for x in drawn]
        kernel.prepare(rule, NUMBERS, 0xDEADBEEF, ours)()
        reference.update(rule, NUMBERS, 0xDEADBEEF, drawn)
        for pair in zip(ours, drawn, strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-14, 2.0**-20, 0.0, -1000.0])
@pytest.mark.parametrize("ulps", [0.01, -0.3, 2.5])
def test_rounding_has_no_bias(start, ulps, dtype):
    limits, count = torch.finfo(dtype), 1 << 18
    spacing = max(2.0 ** torch.tensor(abs(start) or 2.0**-20).log2().floor().item(), limits.tiny) * limits.eps
    x = torch.full((count,), start, dtype=dtype)
    end = torch.full((count,), start + ulps * spacing, dtype=torch.float32)
    hw.optim.lerp_([x], [end], 1.0, step=0)
    assert len(x.unique()) <= 2
    assert (x.double() - end).abs().max() < spacing
    # Five standard deviations of a mean of draws that each have at most half a spacing.
    assert (x.double() - end).mean().abs() < 5 * spacing / 2 / count**0.5


def test_a_number_that_fits_is_kept(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = every[every.isfinite()]
    hw.optim.lerp_([kept := x.clone()], [x], 0.3, step=5)
    assert torch.equal(kept, x)


def test_bits_are_independent_between_steps_tensors_and_neighbours():
    rounded_up = []
    for step in (1, 2):
        pair = [torch.ones(1 << 16).bfloat16() for _ in range(2)]
        hw.optim.lerp_(pair, [torch.full((1 << 16,), 1 + 2.0**-8)] * 2, 1.0, step=step)
        rounded_up += [(x > 1).float() for x in pair]
    rounded_up += [rounded_up[0].roll(1), rounded_up[0].roll(2)]
    assert (torch.stack(rounded_up).corrcoef() - torch.eye(6)).abs().max() < 5 / 2**8


def test_an_average_moves_and_fits_averaged_model(dtype):
    model = torch.nn.Sequential(torch.nn.Linear(100, 100, bias=False), torch.nn.BatchNorm1d(3)).to(dtype)
    torch.nn.init.ones_(model[0].weight)
    average = torch.optim.swa_utils.AveragedModel(
        model,
        multi_avg_fn=lambda own, latest, step: hw.optim.lerp_(own, latest, 4e-4, step=step),
        use_buffers=True,
    )
    for _ in range(501):
        average.update_parameters(model)
        torch.nn.init.constant_(model[0].weight, 2)
    assert average.module[0].weight.float().mean().item() == pytest.approx(2 - 0.9996**500, abs=2e-3)


@pytest.mark.parametrize(
    ("ends", "error"),
    [
        ([torch.ones(3)], "2 tensors, but 1 ends"),
        ([torch.ones(3), torch.ones(4)], r"tensors\[1\] has shape \[3\]"),
    ],
)
def test_lists_that_differ_change_nothing(ends, error):
    tensors = [torch.zeros(3).bfloat16() for _ in range(2)]
    with pytest.raises(ValueError, match=error):
        hw.optim.lerp_(tensors, ends, 0.5, step=0)
    assert not tensors[0].any()
