"""Calls that `enable()` rewrites above autograd can still be traced wherever PyTorch's can."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import halfwise as hw
from tests.oracle import relative_error

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.filterwarnings("ignore")]

CALLS = {
    "layer norm": lambda x: F.layer_norm(x, [8]),
    "group norm": lambda x: F.group_norm(x, 2),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "tanh": torch.tanh,
    "log-softmax": lambda x: x.log_softmax(-1),
    "nll_loss": lambda x: F.nll_loss(x[:, 0, 0], x.new_zeros(len(x), dtype=torch.long)),
}


@hw.enable()
@pytest.mark.parametrize("name", CALLS)
def test_a_size_that_depends_on_the_data(name):
    def selected(x, chosen):
        return CALLS[name](x[chosen])

    x, chosen = torch.randn(6, 2, 5, 8).bfloat16().requires_grad_(), torch.arange(6) > 1
    found = torch.compile(selected, backend="aot_eager", fullgraph=True)(x, chosen)
    torch.testing.assert_close(found, selected(x, chosen), atol=2**-7, rtol=2**-7)


@hw.enable()
def test_a_heads_width_stays_symbolic():
    x = torch.randn(2, 3, 5, 8).bfloat16().requires_grad_()
    torch._dynamo.mark_dynamic(x, 3)
    found = torch.compile(CALLS["attention"], backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(found, CALLS["attention"](x))


@hw.enable()
def test_a_trace_of_a_slice_is_saved_and_keeps_no_strides():
    def embed(x):
        return F.normalize(x[:, 0])

    x, other = torch.randn(2, 5, 8).bfloat16(), torch.randn(5, 2, 8).bfloat16().transpose(0, 1)
    if hasattr(torch.jit, "save"):  # PyTorch 2.16 has no TorchScript
        torch.jit.save(torch.jit.trace(embed, x), io.BytesIO())
    assert torch.equal(make_fx(embed)(x)(other), embed(other))


def test_float32_batch_norm_is_traced_past_the_hooks():
    module, x = torch.nn.BatchNorm1d(4), torch.randn(9, 4)
    with hw.enable():
        torch.testing.assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(x), module(x))


def test_autocast_to_the_other_half_dtype_still_decides_a_products():
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.randn(3, 9).half()
        assert hw.enable()(torch.cov)(x).dtype is torch.cov(x).dtype


@hw.enable()
def test_a_training_step_under_inductor(own_kernels):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, torch.tanh, batch_first=True)
            self.norm = torch.nn.BatchNorm1d(32)

        def forward(self, x):
            return F.cross_entropy(self.norm(self.layer(x).mT), torch.arange(27).view(3, 9))

    def results(model, run, x):
        grads = torch.autograd.grad(run(x.requires_grad_()), x)
        return *grads, model.norm.running_mean

    model, x = Model().half(), torch.randn(3, 9, 32).half()
    wide = copy.deepcopy(model).double()
    found = results(model, torch.compile(model, fullgraph=True), x)
    # The gradient has passed some twenty roundings, whose errors are independent.
    for result, exact in zip(found, results(wide, wide, x.double()), strict=True):
        assert relative_error(result, exact) < 20**0.5 * torch.finfo(torch.float16).eps / 2
