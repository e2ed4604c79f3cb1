"""What the fused layers share: they pass for PyTorch's operators under its tools."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw

pytestmark = pytest.mark.usefixtures("own_kernels")


def lstm(x):
    torch.manual_seed(1)
    state = x.new_zeros(4, 3, 8).requires_grad_()
    return torch.nn.LSTM(16, 8, 2, bidirectional=True).to(x.dtype)(x[0], (state, state))[0]


def attention(x):
    torch.manual_seed(1)
    return F.scaled_dot_product_attention(x[:, :, :2], x, x, dropout_p=0.5)


@pytest.fixture(params=[lstm, attention])
def layer(request):
    return request.param


@pytest.fixture
def x():
    return torch.randn(2, 7, 3, 16).bfloat16().requires_grad_()


@pytest.mark.parametrize("training", [False, True])
def test_the_profiler_counts_flops_as_in_stock(layer, x, training):
    counts = []
    for switch in (hw.disable, hw.enable):
        with switch(), torch.set_grad_enabled(training), torch.profiler.profile(with_flops=True) as profile:
            output = layer(x)
            if training:
                output.sum().backward()
        counts.append(sum(event.flops for event in profile.key_averages() if event.key.endswith("mm")))
    assert counts[1] == counts[0] > 0


@hw.enable()
def test_a_compiled_function_may_call_backward(layer, x, fresh_compiler):
    """Dynamo would otherwise trace the kernels' launches, and free their operands before they ran."""
    [expected] = torch.autograd.grad(layer(x).sum(), x)
    torch.compile(lambda loss: loss.backward(), backend="eager")(layer(x).sum())
    assert torch.equal(x.grad, expected)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@hw.enable()
def test_no_gradient_in_is_no_gradient_out(layer, x):
    """Zeros would let weight decay and momentum move the weights."""
    _Blocked.apply(layer(x)).sum().backward()
    assert x.grad is None


@hw.enable()
def test_backward_under_inference_mode_and_a_dispatch_mode(layer, x):
    [expected], loss = torch.autograd.grad(layer(x).sum(), x), layer(x).sum()
    with torch.inference_mode(), FlopCounterMode(display=False):
        loss.backward()
    assert (x.grad - expected).norm() < 2 * torch.finfo(x.dtype).eps * expected.norm()
