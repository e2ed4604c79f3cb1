"""The profiler counts the products inside a fused layer."""

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw

pytestmark = pytest.mark.usefixtures("own_kernels")


def lstm(x):
    state = x.new_zeros(4, 3, 8).requires_grad_()
    return torch.nn.LSTM(16, 8, 2, bidirectional=True).to(x.dtype)(x[0], (state, state))[0]


def attention(x):
    return F.scaled_dot_product_attention(x[:, :, :2], x, x, dropout_p=0.5)


@pytest.mark.parametrize("layer", [lstm, attention])
@pytest.mark.parametrize("training", [False, True])
def test_flops_are_as_in_stock(layer, training):
    x, counts = torch.randn(2, 7, 3, 16).bfloat16().requires_grad_(), []
    for switch in (hw.disable, hw.enable):
        with switch(), torch.set_grad_enabled(training), torch.profiler.profile(with_flops=True) as profile:
            output = layer(x)
            if training:
                output.sum().backward()
        counts.append(sum(event.flops for event in profile.key_averages() if event.key.endswith("mm")))
    assert counts[1] == counts[0] > 0
