"""The emulation against the installed PyTorch, whose CUDA autocast runs on fake CUDA tensors anywhere."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._internals.operators import aten_names_registered_for, aten_operator
from halfwise.precision import _cuda_autocast, mode
from halfwise.precision._cuda_autocast import GPU_ONLY, RULES, Rule
from tests.amp.policies import autocast_without_hardware
from tests.tensors import OTHER_HALF

ON_CUDA, ON_CPU = map(aten_names_registered_for, ("AutocastCUDA", "AutocastCPU"))
# Fake tensors have no named dimensions, for which older versions have overloads.
OPERATORS = sorted(name for name in (ON_CUDA | ON_CPU) - GPU_ONLY if "name" not in name.lower())


def emulation(dtype):
    return mode(f"cuda-autocast-{str(dtype).removeprefix('torch.')}")


class Arrived(Exception):
    pass


class FirstCall(TorchDispatchMode):
    """Stops at the first call below autocast, casts aside. So only the arguments' types matter."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.to, torch.ops.aten._to_copy) or op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs))
        dtypes = [getattr(x, "dtype", x) for x in leaves if isinstance(x, torch.Tensor | torch.dtype)]
        raise Arrived(str(op), dtypes)


def arguments_for(op, tensors, explicit_dtype):
    plain = {"int": 1, "float": 1.0, "number": 2, "bool": False, "str": "fro"}
    positional, keywords = [], {}
    for argument in op._schema.arguments:
        kind = str(argument.type).replace("Optional[", "").replace("]", "")
        if argument.name == "dtype":
            value = explicit_dtype
        elif argument.name == "indices" and kind == "List[Tensor":
            value = [next(tensors).long()]
        elif kind == "Tensor":
            value = next(tensors)
        elif kind == "List[Tensor":
            value = [next(tensors), next(tensors)]
        elif argument.has_default_value():
            value = argument.default_value
        else:
            value = [1] * (argument.N or 1) if kind.startswith("List") else plain[kind]
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return positional, keywords


def outcomes(name, device, lower):
    """What reaches the operator, for inputs of every dtype and of mixed ones."""
    op = aten_operator(name)
    other = OTHER_HALF[lower]
    mixes = [[lower], [torch.float32], [torch.float64], [torch.int64], [other], [lower, torch.float32]]
    calls = [(mix, None) for mix in [*mixes, [torch.float32, other]]] + [([lower], other)]
    seen = []
    # Under inference mode, composite operators arrive whole.
    with torch.inference_mode(), FakeTensorMode():
        for mix, explicit in calls:
            tensors = itertools.cycle([torch.empty(2, 2, dtype=kind, device=device) for kind in mix])
            positional, keywords = arguments_for(op, tensors, explicit)
            with pytest.raises((Arrived, RuntimeError)) as caught, FirstCall():
                op(*positional, **keywords)
            refusals = [text for text in ("unsafe to autocast", "prioritize") if text in str(caught.value)]
            assert refusals or caught.value.args[0].startswith(f"{op.overloadpacket}."), caught.value
            seen.append(refusals or caught.value.args)
    return seen


def test_every_rule_of_the_installed_pytorch_is_known():
    assert len(ON_CUDA) > 100
    assert set() == ON_CUDA - RULES.keys() - GPU_ONLY
    assert GPU_ONLY.isdisjoint(aten_names_registered_for("CPU"))


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_gets_what_cuda_would_give_it(name, dtype):
    with autocast_without_hardware("cuda", dtype):
        expected = outcomes(name, "cuda", dtype)
    with emulation(dtype):
        assert outcomes(name, "cpu", dtype) == expected


@pytest.mark.parametrize("name", ["exp", "sum", "cat", "prod", "einsum", "dot", "binary_cross_entropy"])
def test_the_comparison_rejects_the_cpu_rules(name):
    with autocast_without_hardware("cuda", torch.float16):
        expected = outcomes(name, "cuda", torch.float16)
    with mode("autocast-float16"):
        assert outcomes(name, "cpu", torch.float16) != expected


def test_results_and_gradients_of_real_tensors(dtype):
    x, weight = torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)

    def network(cast, widen):
        hidden = widen(cast(x) @ cast(weight))
        return F.layer_norm(hidden, (8,)).softmax(-1).exp().cumsum(-1).norm()

    expected = network(lambda t: t.to(dtype), torch.Tensor.float)
    with emulation(dtype):
        result = network(lambda t: t, lambda t: t)
        half = x @ weight
        assert half.dtype is half.sin().dtype is half.sum(dtype=dtype).dtype is dtype
        assert {y.dtype for y in (half.softmax(0), half.exp(), half.sum(), half**2, 2**half)} == {
            torch.float32
        }
    assert torch.equal(result, expected)
    assert torch.equal(*(torch.autograd.grad(y, weight)[0] for y in (result, expected)))


def test_binary_cross_entropy_is_refused(dtype):
    x = torch.rand(4)
    with emulation(dtype), pytest.raises(RuntimeError, match="binary_cross_entropy_with_logits"):
        F.binary_cross_entropy(x, x)


def test_the_parts_of_an_operator_that_has_no_rule_follow_theirs(dtype):
    logits, labels = torch.randn(4, 8).to(dtype), torch.arange(4)
    with emulation(dtype):
        loss = F.cross_entropy(logits, labels)
    assert torch.equal(loss, F.nll_loss(logits.log_softmax(1).float(), labels))


@pytest.mark.parametrize("training", [True, False])
def test_modules(dtype, training):
    x = torch.randn(2, 5, 8)
    attention = torch.nn.MultiheadAttention(8, 2, batch_first=True).train(training)
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).train(training)
    with hw.enable(), torch.set_grad_enabled(training), emulation(dtype):
        output, weights = attention(x, x, x)
        assert (output.dtype, weights.dtype) == (dtype, torch.float32)
        assert encoder(x).dtype is torch.float32
        assert torch.nn.LSTM(8, 4)(x)[0].dtype is torch.nn.GRU(8, 4)(x)[0].dtype is torch.float16
        assert hw.linear(x, x[0]).dtype is hw.matmul(x, x.mT).dtype is dtype


def test_a_region_inside_switches_it_off_or_changes_its_dtype():
    x = torch.rand(4, 4)
    with emulation(torch.float16):
        with torch.autocast("cpu", enabled=False):
            assert (x @ x).dtype is hw.matmul(x, x).dtype is F.binary_cross_entropy(x, x).dtype is x.dtype
            assert x.half().exp().dtype is torch.float16
        with torch.autocast("cpu", torch.bfloat16):
            assert ((x @ x).dtype, (x @ x).exp().dtype) == (torch.bfloat16, torch.float32)
        assert (x @ x).exp().dtype is torch.float32


def test_transforms_and_checkpoints(dtype):
    x = torch.randn(3, 4, 4, requires_grad=True)

    def function(y):
        return torch.stack([y @ y, y @ y]).exp().sum()

    with emulation(dtype):
        (expected,) = torch.autograd.grad(function(x), x)
        assert torch.equal(torch.func.grad(function)(x), expected)
        assert torch.vmap(function)(x).dtype is torch.float32
        assert torch.equal(torch.autograd.grad(checkpoint(function, x, use_reentrant=False), x)[0], expected)


def test_real_autocast_is_unchanged_in_other_threads_and_afterwards():
    @torch.autocast("cpu", torch.bfloat16)
    def exp_dtype():
        return torch.ones(2, dtype=torch.bfloat16).exp().dtype

    with emulation(torch.bfloat16), ThreadPoolExecutor(1) as pool:
        assert pool.submit(exp_dtype).result() is torch.bfloat16
    assert exp_dtype() is torch.bfloat16


def test_a_rule_that_is_missing_is_reported(monkeypatch):
    monkeypatch.setattr(_cuda_autocast, "RULES", dict.fromkeys(ON_CUDA - {"exp"}, Rule.LOWER))
    with pytest.warns(UserWarning, match="does not know CUDA's autocast rule for exp in"):
        assert "exp" not in _cuda_autocast.installed_rules()
