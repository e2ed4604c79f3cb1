"""A check leaves everything as it was, and does not depend on what the caller has in force."""

import collections
import copy
import gc
import random
import threading
import weakref

import numpy
import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise._accelerate import table
from halfwise.precision._state import settings_in_effect
from tests.oracle import assert_equal

MODES = ("bfloat16", "cuda-autocast-float16", "tf32", "as-is")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.second.weight = self.first.weight
        self.calls, self.seen, self.total = 0, [], torch.zeros(8)
        self.lock = threading.Lock()  # which cannot be copied

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.dtype)
        self.total += x.detach().mean(0)
        self.register_buffer("last", x.detach())
        return self.norm(self.second(self.first(x.mul_(2)).relu()))


@pytest.mark.parametrize("reached", ["directly", "by a method", "by a closure"])
def test_module_is_left_as_it_was(reached):
    model, x = Stateful(), torch.randn(16, 8)
    model.first.weight.grad = grad = torch.ones(8, 8)
    before, given = copy.deepcopy(model.state_dict()), x.clone()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    target = {"directly": model, "by a method": model.forward, "by a closure": lambda x: model(x)}[reached]

    report = hw.check(target, (x,), modes=MODES)

    assert report.ok, report
    assert report.reference == "float64"
    assert report.outcomes["bfloat16"]["forward"].error > 1e-3  # so the module was cast
    assert_equal(model.state_dict(), before)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert model.first.weight.grad is grad
    assert (grad == 1).all()
    assert model.first.bias.grad is None
    assert (model.calls, model.seen, model.total.any()) == (0, [], False)
    assert torch.equal(x, given)
    assert not x.requires_grad


def test_captured_tensors_are_cast_and_restored():
    weight, count = torch.randn(8, 8, requires_grad=True), torch.zeros(2)

    def target(x):
        count[0] += 1
        return x @ weight

    report = hw.check(target, torch.randn(4, 8), modes=MODES)
    assert report.ok, report
    assert (weight.dtype, weight.grad, count.tolist()) == (torch.float32, None, [0, 0])


def test_an_interrupted_check_restores_the_module():
    model, flags = nn.Linear(4, 4), settings_in_effect()
    weight = model.weight.detach().clone()

    def interrupt(module, inputs):
        if inputs[0].dtype is torch.float16:
            raise KeyboardInterrupt

    model.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        hw.check(model, torch.randn(2, 4))
    assert_equal(model.weight.detach(), weight)
    assert settings_in_effect() == flags


def test_a_pending_backward_still_works():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    expected = torch.autograd.grad(model(x).pow(3).sum(), model[0].weight)[0]
    loss = model(x).pow(3).sum()
    hw.check(model, x, modes="bfloat16")
    loss.backward()
    assert torch.equal(model[0].weight.grad, expected)


def test_every_run_draws_the_callers_numbers_and_leaves_them():
    generator, drawn, x = torch.Generator().manual_seed(1), [], torch.ones(4)

    def draw():
        tensors = torch.randint(1000, (1,)), torch.randint(1000, (1,), generator=generator)
        return random.random(), numpy.random.rand(), *map(int, tensors)

    hw.check(lambda x: drawn.append(draw()) or x * 2, x, modes=MODES)
    assert set(drawn) == {draw()}


def test_the_callers_modes_are_set_aside_and_restored():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    plain = hw.check(model, x, modes=MODES)
    with hw.precision.mode("bf32"), hw.precision.mode("cuda-autocast-bfloat16"), torch.inference_mode():
        flags = settings_in_effect()
        assert hw.check(model, x.clone(), modes=MODES).outcomes == plain.outcomes
        assert settings_in_effect() == flags


def test_stock_pytorch_is_judged_unless_enabled():
    switch, x = [], torch.randn(8)

    def target(x):
        switch.append(hw.is_enabled())
        return torch.special.bessel_j0(x)

    report = hw.check(target, x, modes="bfloat16", suggest=False)
    assert [finding.kind for finding in report.findings] == ["unsupported"]
    assert not any(switch)
    with hw.enable():
        assert hw.check(target, x, modes="bfloat16").ok


def test_stock_sums_are_judged_unless_enabled():
    norm, x = nn.LayerNorm(64), torch.randn(2048, 64)
    with hw.enable():
        assert hw.check(norm, x, modes="bfloat16").ok
    assert not hw.check(norm, x, modes="bfloat16").ok


def test_a_training_step_leaves_no_gradients_and_no_optimizer_state():
    model = nn.Linear(8, 8)
    optimizer, weight = torch.optim.Adam(model.parameters()), model.weight.detach().clone()
    pending = model(torch.randn(4, 8, requires_grad=True)).sum()

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    assert hw.check(step, torch.randn(4, 8), modes="bfloat16").ok
    assert (model.weight.grad, optimizer.state) == (None, {})
    assert torch.equal(model.weight, weight)
    pending.backward()  # which raises if it sees that the weight was written


def test_a_runs_tensors_are_freed_without_the_garbage_collector():
    model, made, alive = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)), [], []

    def watch(module, inputs, output):
        alive.append(sum(storage() is not None for storage in made))
        made.extend(weakref.ref(each.untyped_storage()) for each in (*inputs, module.weight))

    model[1].register_forward_hook(watch)
    gc.disable()
    try:
        hw.check(model, torch.randn(4, 8))
    finally:
        gc.enable()
    assert alive == [0] * 10


def test_a_queue_in_a_module_is_restored():
    model = nn.Linear(8, 8)
    model.recent = collections.deque(["before"], maxlen=2)
    model.register_forward_hook(lambda module, inputs, output: module.recent.append(output))
    hw.check(model, torch.randn(4, 8), modes="bfloat16")
    assert list(model.recent) == ["before"]


def dtypes_offered(op, monkeypatch):
    """A list that gains the dtype of each call that the operator's override gets. It declines them."""
    offered, (override, form) = [], table.served()[op]
    spy = form._replace(function=lambda first, *_, **__: offered.append(first.dtype))
    monkeypatch.setitem(table.served(), op, (override, spy))
    return offered


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (torch.conv2d, "convolution"),
        (torch.conv2d, "convolution_backward"),
        (lambda q, k: nn.functional.scaled_dot_product_attention(q, k, k), "flash_attention_for_cpu"),
        (lambda q, k: nn.functional.scaled_dot_product_attention(q, k, k), "attention_for_cpu_backward"),
    ],
)
def test_convolution_and_attention_are_borrowed(target, name, monkeypatch):
    (op,) = (op for op in table.served() if str(op).endswith(f"{name}.default"))
    served = dtypes_offered(op, monkeypatch)
    assert hw.check(target, tuple(torch.randn(2, 2, 2, 4, 4)), modes="bfloat16").ok
    assert served == [torch.bfloat16]


def test_half_products_are_borrowed(monkeypatch):
    served = dtypes_offered(torch.ops.aten.mm.default, monkeypatch)
    assert hw.check(torch.mm, tuple(torch.randn(2, 4, 4)), modes="float16").ok
    assert served == [torch.float16] * 3


def test_a_modules_gradient_hooks_and_helpers_are_left_alone():
    class Cache:
        def __init__(self):
            self.rows = [torch.zeros(2, 4)]

    class Cached(nn.Linear):
        def forward(self, x):
            self.cache.rows.append(x.detach())
            return super().forward(x) @ self.listed[0]

    model, heard = Cached(4, 4), []
    model.cache, model.listed = Cache(), [model.weight]
    model.bias.register_hook(heard.append)
    report = hw.check(model, torch.randn(2, 4), modes=MODES)
    assert report.ok, report
    assert (heard, len(model.cache.rows)) == ([], 1)
    assert model.listed[0] is model.weight
    assert model.weight.dtype is torch.float32


def scripted(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch no longer compiles TorchScript")
    return torch.jit.script(module)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make", [scripted, torch.inference_mode()(copy.deepcopy)], ids=["script", "inference"]
)
def test_unusual_modules(make):
    model, x = make(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(8, 4)
    before = copy.deepcopy(model.state_dict())
    report = hw.check(model, x, modes=MODES)
    assert report.ok, report
    assert report.outcomes["bfloat16"]["forward"].error > 1e-3
    assert_equal(model.state_dict(), before)


def test_weights_that_serve_as_their_own_shadows_are_never_written():
    layer = nn.Linear(256, 256, bias=False)
    before = layer.weight.clone()

    def target(x):
        layer.weight.data[:8] *= 2
        layer.weight.data.to(x.dtype)[8:16] += 1
        return layer(x)

    hw.check(target, torch.randn(4, 256), modes=["bfloat16", "autocast-bfloat16"], suggest=False)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3, "scale_grad_by_freq": True}])
def test_a_large_tables_gradient_is_measured_rightly(options):
    table, ids = nn.Embedding(40_000, 32, **options), torch.tensor([[3, 5, 5, 39_999]])
    report = hw.check(table, ids, modes="bfloat16", loss_fn=lambda y: (y * y).sum())
    gradients = [
        torch.autograd.grad((y := x(ids)).mul(y).sum(), x.weight)[0]
        for x in (table.double(), copy.deepcopy(table).bfloat16())
    ]
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    assert report.outcomes["bfloat16"]["backward"].error == pytest.approx(error.item(), rel=1e-3)
