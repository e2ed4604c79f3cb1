"""`hw.nn.ScaledLinear`, in place of torchao's layers."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import halfwise as hw
from tests.oracle import assert_equal
from tests.quantized.weights import assert_dequantized_product, scales, weights


@pytest.fixture
def ao():
    return pytest.importorskip("torchao.quantization")


def quantized(ao, name, dtype=torch.float16, **options):
    model = nn.Sequential(nn.Linear(64, 48, dtype=dtype))
    ao.quantize_(model, getattr(ao, name)(set_inductor_config=False, **options))
    return model


@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
@pytest.mark.parametrize("granularity", ["PerRow", "PerTensor"])
def test_it_computes_torchaos_layer_on_the_same_memory(ao, name, granularity):
    model = quantized(ao, name, granularity=getattr(ao, granularity)())
    weight, bias = model[0].weight, model[0].bias
    assert hw.nn.unwrap_quantized(model) == ["0"]
    assert (model[0].qdata.data_ptr(), model[0].bias) == (weight.qdata.data_ptr(), bias)
    x = torch.randn(3, 64).half() * 1000  # torchao's own sums would overflow
    assert_dequantized_product(
        model(x), x.double(), (weight.qdata.double() * weight.scale).t(), bias.detach()
    )
    assert_equal(model[0].weight, weight.dequantize())


@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_enable_serves_torchaos_own_layer(ao, name):
    x = (torch.randn(3, 64).half() * 1000).requires_grad_()
    with hw.enable():
        model = quantized(ao, name)
        (out := model(x)).sum().backward()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(x[:, :5])
    weight = model[0].weight.qdata.double() * model[0].weight.scale
    assert_dequantized_product(out, x.detach().double(), weight.t(), model[0].bias.detach())
    assert_dequantized_product(x.grad, torch.ones(3, 48).double(), weight)
    assert not torch.equal(model(x), out)  # switched off, it is torchao's own again


def test_enable_leaves_traces_and_inference_tensors_to_torchao(ao):
    model, x = nn.Sequential(nn.Linear(64, 48).bfloat16()), torch.randn(3, 64).bfloat16()
    traced = quantized(ao, "Int8WeightOnlyConfig", torch.bfloat16)
    with torch.inference_mode():
        ao.quantize_(model, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    with hw.enable():
        assert model(x).requires_grad
        assert "halfwise" not in make_fx(traced)(x).code
    hw.nn.unwrap_quantized(model)
    model(x).sum().backward()
    assert_equal(model[0].bias.grad, torch.full([48], 3.0).bfloat16())


def test_other_layers_are_left(ao):
    hooked = quantized(ao, "Int8WeightOnlyConfig")
    hooked[0].register_forward_hook(lambda *arguments: None)
    dynamic = quantized(ao, "Int8DynamicActivationInt8WeightConfig")
    grouped = quantized(ao, "Int8WeightOnlyConfig", granularity=ao.PerGroup(32))
    model = nn.ModuleList([hooked, dynamic, grouped, nn.Linear(4, 4)])
    with pytest.raises(ValueError, match="First call torchao's quantize_"):
        hw.nn.unwrap_quantized(model)
    assert hw.nn.unwrap_quantized(model.append(quantized(ao, "Int8WeightOnlyConfig"))) == ["4.0"]


def test_a_cast_changes_only_the_bias(stored):
    qdata, scale = weights(stored, 6, 8), scales(6, 1)
    layer = hw.nn.ScaledLinear(qdata, scale, nn.Parameter(torch.ones(6).bfloat16())).half()
    assert (layer.qdata.dtype, layer.bias.dtype, layer.weight.dtype) == (stored, torch.float16, torch.float16)
    assert_equal(layer.type(torch.float16).scale, scale[:, 0])
    assert_equal(layer.qdata.float(), qdata.float())
    assert hw.nn.ScaledLinear(qdata, 0.5).scale.tolist() == [0.5]
    assert copy.deepcopy(layer).to("meta").qdata.is_meta


def test_checkpoints_and_pickles(stored):
    first, second = (hw.nn.ScaledLinear(weights(stored, 6, 8), scales(6)) for _ in range(2))
    x = torch.randn(2, 8).bfloat16()
    second.load_state_dict(first.state_dict())
    assert list(first.state_dict()) == ["qdata", "scale"]
    assert_equal(second(x), first(x))
    assert_equal(copy.deepcopy(first)(x), first(x))
    if stored is torch.int8:  # PyTorch pickles float8 only through `torch.save`
        assert_equal(pickle.loads(pickle.dumps(first))(x), first(x))


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match=r"scale is \[8\]"):
        hw.nn.ScaledLinear(weights(torch.int8, 6, 8), scales(8))
    with pytest.raises(TypeError, match="but is uint8"):
        hw.nn.ScaledLinear(torch.ones(6, 8).byte(), scales(6))
