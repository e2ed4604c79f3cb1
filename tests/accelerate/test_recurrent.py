"""`nn.LSTM`, `nn.GRU` and `nn.RNN` under `enable()`."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from halfwise._backends.cpu.recurrent import launch
from tests.accelerate.differential import assert_pytorchs_error
from tests.guarded import guarded
from tests.oracle import relative_error

pytestmark = pytest.mark.usefixtures("own_kernels")

LAYERS = {
    "LSTM": torch.nn.LSTM,
    "GRU": torch.nn.GRU,
    "tanh": torch.nn.RNN,
    "relu": functools.partial(torch.nn.RNN, nonlinearity="relu"),
    "projected": functools.partial(torch.nn.LSTM, proj_size=5),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)
OPTIONS = {
    "two layers": {"num_layers": 2},
    "both ways, batch first": {"num_layers": 2, "bidirectional": True, "batch_first": True},
    "no bias": {"bias": False},
    "dropout": {"num_layers": 3, "dropout": 0.25},
}


def both_passes(model, x, state, lengths=None):
    """Outputs, then gradients. The seed gives each dtype the same dropout and upstream gradients."""
    dtype = model.weight_ih_l0.dtype
    leaves = [each.detach().to(dtype).requires_grad_() for each in (x, *state)]
    given = leaves[0]
    if lengths:
        given = pack_padded_sequence(given, lengths, model.batch_first, enforce_sorted=False)
    torch.manual_seed(1)
    output, last = model(given, tuple(leaves[1:]) if len(state) == 2 else leaves[1])
    outputs = [output.data if lengths else output, *tree_leaves(last)]
    upstream = [torch.randn(each.shape).bfloat16().to(each.dtype) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [*leaves, *model.parameters()], upstream)]


def made(dtype, width=19, steps=7, batch=5, layer="LSTM", **options):
    model = LAYERS[layer](11, width, **options).to(dtype)
    x = torch.randn(steps, batch, 11).to(dtype)
    widths = [model.proj_size or width, width] if model.mode == "LSTM" else [width]
    state = [
        torch.randn(model.num_layers * (1 + model.bidirectional), batch, each).to(dtype) for each in widths
    ]
    return model, x.transpose(0, 1) if model.batch_first else x, state


def errors(results, exact):
    return torch.tensor([relative_error(*pair) for pair in zip(results, exact, strict=True)])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("lengths", [None, [3, 7, 1, 7, 4]], ids=["padded", "packed"])
@each_layer
def test_against_float64_and_stock(dtype, layer, options, lengths):
    model, *inputs = made(dtype, layer=layer, **OPTIONS[options])
    exact = both_passes(copy.deepcopy(model).double(), *inputs, lengths)
    stock = both_passes(model, *inputs, lengths)
    with hw.enable():
        ours = both_passes(model, *inputs, lengths)
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in stock]
    assert ours[0].stride() == stock[0].stride()
    if layer == "relu":  # a sum near zero may round to either side, and take a whole gradient with it
        ours, exact = ours[:2], exact[:2]
    if layer in ("tanh", "relu"):  # over a few steps, stock rounds as often: at most four times on any path
        assert errors(ours, exact).max() < 2 * torch.finfo(dtype).eps
    else:
        assert errors(ours, exact).mean() < errors(stock, exact).mean()
        assert errors(ours, exact).max() < errors(stock, exact).max()


@pytest.mark.parametrize("width", [1, 16, 37])
@pytest.mark.parametrize("layer", ["LSTM", "GRU", "tanh"])
def test_every_vector_width_keeps_to_its_memory(isa, layer, width, monkeypatch):
    own = launch._own
    monkeypatch.setattr(
        launch, "_own", lambda *given: guarded(own(*given), "end") if given[0].numel() else own(*given)
    )
    model, *inputs = made(torch.float16, width, batch=70, layer=layer)
    model.bias_hh_l0.data = guarded(model.bias_hh_l0.data, "end")
    exact = both_passes(copy.deepcopy(model).double(), *inputs)
    with hw.enable():
        # A gradient has passed about four roundings, each of half an eps at most.
        assert errors(both_passes(model, *inputs), exact).max() < 2 * torch.finfo(torch.float16).eps


@each_layer
@pytest.mark.parametrize("how", ["half", "autocast", "watched", "transformed"])
def test_sums_over_time_do_not_stall(layer, how):
    model, x = LAYERS[layer](4, 8).bfloat16().float(), torch.ones(600, 1, 4)
    wide = copy.deepcopy(model).double()
    exact = torch.autograd.grad(wide(x.double())[0].sum(), list(wide.parameters()))
    if how != "autocast":
        model, x = model.bfloat16(), x.bfloat16()
    parameters = dict(model.named_parameters())

    def loss(parameters):
        return torch.func.functional_call(model, parameters, x)[0].sum()

    context = {"autocast": torch.autocast("cpu"), "watched": FlopCounterMode(display=False)}.get(how)
    with hw.enable(), context or contextlib.nullcontext():
        if how == "transformed":
            ours = torch.func.grad(loss)(parameters).values()
        else:
            ours = torch.autograd.grad(loss(parameters), list(parameters.values()))
    assert errors(ours, exact).max() < 2 * torch.finfo(torch.bfloat16).eps


def test_a_grus_state_moves_by_less_than_an_ulp_a_step():
    model = torch.nn.GRU(1, 1).bfloat16()
    with torch.no_grad(), hw.enable():
        for parameter in model.parameters():
            parameter.zero_()
        model.bias_ih_l0[1] = 7
        last = model(torch.zeros(1000, 1, 1).bfloat16(), torch.ones(1, 1, 1).bfloat16())[1]
    assert last == (torch.tensor(7.0).double().sigmoid() ** 1000).bfloat16()


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("options", [{}, {"proj_size": 5}])
def test_under_autocast(dtype, onednn, options, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    model, x = torch.nn.LSTM(11, 19, 2, **options), torch.randn(7, 5, 11)
    wide = copy.deepcopy(model).double()
    exact = wide(x.double())[0]
    exact.sum().backward()
    with hw.enable(), torch.autocast("cpu", dtype):
        output = model(x)[0]
        output.sum().backward()
        with torch.inference_mode():
            inferred = model(x)[0]
    assert output.dtype == inferred.dtype == (dtype if onednn or options else torch.float32)
    ours, theirs = ([parameter.grad for parameter in each.parameters()] for each in (model, wide))
    assert {gradient.dtype for gradient in ours} == {torch.float32}
    assert errors([output, inferred, *ours], [exact, exact, *theirs]).max() < 3 * torch.finfo(dtype).eps


@each_layer
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_keeps_the_dtypes_of_a_call_that_pytorch_can_run(dtype, layer, mode):
    model = LAYERS[layer](11, 19, 2)
    x = torch.nn.utils.rnn.pack_padded_sequence(torch.randn(7, 3, 11), [7, 4, 2])

    def results():
        output, state = model(x)
        return output.data, *tree_leaves(state)

    exact = results()
    with torch.autocast("cpu", dtype), mode():
        stock, ours = results(), hw.enable()(results)()
    assert [each.dtype for each in ours] == [each.dtype for each in stock]
    assert errors(ours, exact).max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autocast_keeps_the_dtypes_for_a_half_sequence_with_a_float32_state(dtype, mode, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    model, x, state = torch.nn.LSTM(11, 19), torch.randn(7, 3, 11).to(dtype), torch.randn(2, 1, 3, 19)

    def results():
        output, last = model(x, tuple(state))
        return output, *last

    with torch.autocast("cpu", dtype), mode():
        stock, ours = results(), hw.enable()(results)()
    assert [each.dtype for each in ours] == [each.dtype for each in stock]
    assert errors(ours[:1], model(x.float(), tuple(state))[:1]).max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "tanh", "projected"])
def test_second_derivatives_and_batched_gradients(layer):
    model, x, _ = made(torch.float16, layer=layer, bidirectional=True)

    def derivatives(model, x):
        output = model(x.requires_grad_())[0]
        upstream = torch.linspace(-1, 1, 2 * output.numel()).view(2, *output.shape).half().to(x.dtype)
        [batched] = torch.autograd.grad(output, x, upstream, is_grads_batched=True, retain_graph=True)
        [slope] = torch.autograd.grad(output, x, upstream[0], create_graph=True)
        transformed = torch.func.grad(lambda x: model(x)[0].sum())(x)
        return batched, transformed, *torch.autograd.grad(slope.square().sum(), [x, model.weight_hh_l0])

    exact = derivatives(copy.deepcopy(model).double(), x.double())
    with hw.enable():
        assert errors(derivatives(model, x), exact).max() < 3 * torch.finfo(torch.float16).eps


def test_backward_does_not_need_the_switch_and_inputs_stay_as_they_were():
    model, x, state = made(torch.bfloat16)
    before = torch.stack(state)
    with hw.enable():
        output = model(x, tuple(state))[0]
        [inside] = torch.autograd.grad(output.sum(), model.bias_hh_l0, retain_graph=True)
    assert torch.equal(torch.autograd.grad(output.mul_(2).sum(), model.bias_hh_l0)[0], 2 * inside)
    assert torch.equal(torch.stack(state), before)


def test_float32_is_untouched():
    model, *inputs = made(torch.float32, num_layers=2)
    stock = both_passes(model, *inputs)
    with hw.enable():
        assert all(map(torch.equal, both_passes(model, *inputs), stock))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, state, weights: (x[..., :5], state, weights),
        lambda x, state, weights: (x, [state[0], state[1][:, :2]], weights),
        lambda x, state, weights: (x, state, weights[:3]),
        lambda x, state, weights: (x, state, [weights[0].float(), *weights[1:]]),
        lambda x, state, weights: (x[:0], state, weights),
    ],
)
def test_errors_are_pytorchs(spoil):
    model, x, state = made(torch.bfloat16)
    arguments = spoil(x, list(state), list(model.parameters()))

    assert_pytorchs_error(lambda: torch.lstm(*arguments, True, 1, 0.0, False, False, False), RuntimeError)


def test_the_output_may_be_detached_or_added_to_in_place():
    model, x, _ = made(torch.bfloat16)
    trainable = torch.zeros(19, dtype=torch.bfloat16, requires_grad=True)
    with hw.enable():
        assert not model(x)[0].detach_().requires_grad
        with torch.no_grad():
            output = model(x)[0]
    output += trainable
    assert torch.equal(torch.autograd.grad(output.sum(), trainable)[0], torch.full_like(trainable, 35))


def test_a_second_derivative_after_an_edit_that_stock_allows():
    model, x, _ = made(torch.float16)

    def derivative(model, x):
        output = model(x.requires_grad_())[0]
        with torch.no_grad():
            model.bias_hh_l0.zero_(), model.bias_ih_l0.zero_()
        [slope] = torch.autograd.grad(output.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    exact = derivative(copy.deepcopy(model).double(), x.double())
    assert errors(hw.enable()(derivative)(model, x), exact).max() < 3 * torch.finfo(torch.float16).eps


@hw.enable()
def test_backward_uses_the_weights_of_forward_after_their_data_is_swapped():
    model, x, _ = made(torch.bfloat16)
    [expected], output = torch.autograd.grad(model(x.requires_grad_())[0].sum(), x), model(x)[0]
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], expected)
