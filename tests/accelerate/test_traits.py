"""`enable()` changes only rounding: not strides, views, aliasing, or what may be edited or checkpointed."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._accelerate import pieces
from halfwise._backends.cpu.lines import walk
from tests.accelerate import traits
from tests.accelerate.differential import converted
from tests.accelerate.samples import SAMPLES, modules, samples, variants
from tests.accelerate.traits import assert_indistinguishable, assert_same_layouts, varied

pytestmark = [pytest.mark.usefixtures("own_kernels"), pytest.mark.filterwarnings("ignore")]

BF16 = torch.bfloat16
MODULE_SHARES = 6


@pytest.fixture(autouse=True)
def _small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(walk, "MIN_ELEMENTS", 1)
    monkeypatch.setattr(pieces, "ELEMENTS", 1)


def compare(function, arguments, rng):
    """As given and in other layouts. Returns whether stock PyTorch ran it."""
    ran = assert_indistinguishable(function, arguments)
    assert_indistinguishable(function, varied(arguments, rng))
    for _ in range(2):
        assert_same_layouts(function, varied(arguments, rng))
    return ran


def leaf(*shape):
    return torch.randn(shape).to(BF16).requires_grad_()


def sizes(rng, count):
    return rng.choices([1, 2, 3], k=count)


@pytest.mark.parametrize("name", SAMPLES)
def test_operator_samples(name):
    rng, dtype = random.Random(0), torch.float16 if name == "square" else BF16
    for info in variants(name):
        ran = [
            compare(
                lambda first, others, keywords, info=info: info(first, *others, **keywords),
                converted((sample.input, sample.args, sample.kwargs), dtype),
                rng,
            )
            for sample in samples(info, dtype, 6)
        ]
        assert any(ran) or dtype not in info.supported_dtypes("cpu"), info.full_name


@pytest.mark.parametrize("share", range(MODULE_SHARES))
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_module_samples(share, training):
    rng, dtype, ran = random.Random(0), BF16 if training else torch.float16, []
    for info in modules()[share::MODULE_SHARES]:
        made = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training)
        made = [sample for sample in made if sample.forward_input]
        for sample in rng.sample(made, min(len(made), 3)):
            given, settings = sample.forward_input, sample.constructor_input
            module = info.module_cls(*settings.args, **settings.kwargs).to(dtype).train(training)
            if info.is_lazy:
                module(*given.args, **given.kwargs)
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            run = functools.partial(torch.func.functional_call, module)
            try:
                ran.append(compare(run, (state, given.args, given.kwargs), rng))
            except AssertionError as error:
                raise AssertionError(f"{module}: {error}") from error
    assert sum(ran) > 0.8 * len(ran)


def attention(rng):
    batch, key_heads, group, queries, keys, width = sizes(rng, 6)
    heads = key_heads * group
    masks = (
        None,
        torch.rand(queries, keys) < 0.8,
        leaf(batch, 1, queries, keys).detach(),
        torch.randn(1, keys),
    )
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=0.3, enable_gqa=True)
    key, value = (leaf(batch, key_heads, keys, width) for _ in range(2))
    return attend, (leaf(batch, heads, queries, width), key, value, rng.choice(masks))


def lstm(rng):
    steps, batch, inputs, width = sizes(rng, 4)
    layers, (bias, bidirectional, batch_first) = rng.choice([1, 2]), rng.choices([False, True], k=3)
    model = torch.nn.LSTM(inputs, width, layers, bias, bidirectional=bidirectional).to(BF16)
    state = [leaf(layers * (1 + bidirectional), batch, width) for _ in range(2)]
    settings = bias, layers, rng.choice([0, 0.3]), True, bidirectional
    if rng.random() < 0.3:
        counts = sorted([batch, *(rng.randint(1, batch) for _ in range(steps - 1))], reverse=True)
        arguments = leaf(sum(counts), inputs), state, list(model.parameters())
        return lambda x, *rest: torch.lstm(x, torch.tensor(counts), *rest, *settings), arguments
    x = leaf(batch, steps, inputs) if batch_first else leaf(steps, batch, inputs)
    return lambda *given: torch.lstm(*given, *settings, batch_first), (x, state, list(model.parameters()))


def gru_or_rnn(rng):
    steps, batch, inputs, width = sizes(rng, 4)
    layers, (bias, bidirectional, batch_first) = rng.choice([1, 2]), rng.choices([False, True], k=3)
    layer, run = rng.choice([(torch.nn.GRU, torch.gru), (torch.nn.RNN, torch.rnn_tanh)])
    model = layer(inputs, width, layers, bias=bias, bidirectional=bidirectional).to(BF16)
    x = leaf(batch, steps, inputs) if batch_first else leaf(steps, batch, inputs)
    arguments = x, leaf(layers * (1 + bidirectional), batch, width), list(model.parameters())
    return lambda *given: run(*given, bias, layers, 0.0, True, bidirectional, batch_first), arguments


def normalisation(rng):
    x = leaf(2, *sizes(rng, rng.randint(1, 4)))
    by_channel, by_column = (leaf(2, x.shape[dim]).detach().unbind() for dim in (1, -1))
    function, parameters = rng.choice(
        [
            (lambda x, *given: F.batch_norm(x, None, None, *given, training=True), by_channel),
            (lambda x, weight, bias: F.batch_norm(x, *[x.new_ones(len(bias))] * 2, weight, bias), by_channel),
            (lambda x, *given: F.group_norm(x, 1, *given), by_channel),
            (lambda x, *given: F.layer_norm(x, x.shape[-1:], *given), by_column),
            (lambda x, weight: F.rms_norm(x, x.shape[-1:], weight), by_column[:1]),
        ]
    )
    return function, (x, *(each.clone().requires_grad_() for each in parameters))


def resampling(rng):
    functions = (
        functools.partial(F.interpolate, scale_factor=2, mode="bilinear"),
        functools.partial(F.adaptive_avg_pool2d, output_size=(1, 2)),
        functools.partial(F.avg_pool2d, kernel_size=2, padding=1),
    )
    return rng.choice(functions), (leaf(*sizes(rng, 4)),)


def convolution(rng):
    rank, groups, transposed = rng.choice([1, 2, 2, 3]), rng.choice([1, 2]), rng.random() < 0.3
    (batch, reads, writes), taps, dilation = sizes(rng, 3), rng.choices([1, 2], k=rank), rng.choice([1, 1, 2])
    x = leaf(batch, reads * groups, *((count - 1) * dilation + rng.choice([1, 1, 3]) for count in taps))
    weight = leaf(reads * groups, writes, *taps) if transposed else leaf(writes * groups, reads, *taps)
    settings = [1] * rank, [0] * rank, [dilation] * rank, transposed, [0] * rank, groups
    return lambda *given: torch.convolution(*given, *settings), (x, weight, leaf(writes * groups))


def table(rng):
    functions = F.gelu, F.silu, F.mish, torch.sigmoid, torch.i0, torch.special.i0e, torch.special.i1
    return rng.choice(functions), (leaf(*sizes(rng, rng.randint(0, 5))),)


@pytest.mark.parametrize("case", [attention, lstm, gru_or_rnn, normalisation, resampling, convolution, table])
def test_dimensions_of_size_one_in_any_layout(case):
    rng = random.Random(0)
    assert all(compare(*case(rng), rng) for _ in range(40))


def test_an_activation_does_not_make_a_convolution_channels_last():
    x = torch.randn(2, 128, 128, 1).to(BF16).permute(0, 3, 1, 2)
    with hw.enable():
        assert torch.nn.Conv2d(1, 4, 3).to(BF16)(x.sigmoid()).is_contiguous()


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, saves):
        ctx.stashed = x.detach()
        ctx.save_for_backward(*[x] * saves)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ([*ctx.saved_tensors, ctx.stashed][0] * 0 + 2), None


def shared_gradient(x, y):
    return (x + y) * 2


# Each stands in for `x * 2 + y * 2` while the switch is on.
FAULTS = {
    "strides": (traits.assert_same_layouts, lambda x, y: (x * 2 + y * 2).t().contiguous().t_()),
    "view": (traits.assert_same_layouts, lambda x, y: (x * 2 + y * 2)[:]),
    "aliasing": (traits.assert_same_layouts, shared_gradient),
    "saved": (traits.assert_same_freedom_to_edit, lambda x, y: _Saving.apply(x, 1) + y * 2),
    "stashed": (traits.assert_same_freedom_to_edit, lambda x, y: _Saving.apply(x, 0) + y * 2),
    "copied": (traits.assert_reading_copies_no_more, lambda x, y: x.data_ptr() and x * 2 + y * 2),
    "checkpoint": (traits.assert_checkpoints_survive_a_change, lambda x, y: _Saving.apply(x, 2) + y * 2),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_difference_is_noticed(fault):
    check, faulty = FAULTS[fault]
    arguments = leaf(2, 3), leaf(2, 3)
    check(lambda x, y: x * 2 + y * 2, arguments)
    with pytest.raises((AssertionError, RuntimeError), match=r"ours|inplace|not equal|copied|checkpoint"):
        check(lambda x, y: faulty(x, y) if hw.is_enabled() else x * 2 + y * 2, arguments)
