"""`hw.optim`, and PyTorch's own optimizers under `enable()`, against float64."""

import copy
import inspect
import io
import warnings
from pathlib import Path

import pytest
import torch

import halfwise as hw

BF16 = torch.bfloat16
SETTINGS = {
    "AdamW": ("AdamW", {"weight_decay": 0.5}),
    "Adam": ("Adam", {"weight_decay": 0.1, "maximize": True}),
    "amsgrad": ("Adam", {"amsgrad": True, "betas": (0.8, 0.9), "lr": torch.tensor(1e-4)}),
    "SGD": ("SGD", {"weight_decay": 0.1}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.5, "maximize": True}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
}
each_setting = pytest.mark.parametrize(("name", "settings"), SETTINGS.values(), ids=SETTINGS)


def ones(dtype, *shape):
    return torch.ones(shape or 20_000, dtype=dtype, requires_grad=True)


def train(optimizer, steps, first=0, scale=1.0):
    for step in range(first, first + steps):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = torch.full_like(weight, scale * (1, 0.5, -0.25, 2)[step % 4])
        optimizer.step()


def assert_follows_float64(make, name, settings, dtype, steps=60):
    """Each update is far below half an ulp of bfloat16."""
    weight, exact = ones(dtype), ones(torch.float64, 1)
    train(make([weight], **{"lr": 1e-4} | settings), steps)
    train(getattr(torch.optim, name)([exact], **{"lr": 1e-4} | settings), steps)
    assert weight.double().mean().item() - 1 == pytest.approx(exact.item() - 1, rel=0.06)


@each_setting
def test_small_updates_add_up(name, settings, dtype):
    assert_follows_float64(getattr(hw.optim, name), name, settings, dtype)


@each_setting
@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_pytorchs_own_under_enable(name, settings, form, dtype):
    settings = {key: float(x) if torch.is_tensor(x) else x for key, x in settings.items()} | form
    layouts = []
    for switch in (hw.disable, hw.enable):
        with switch():
            train(optimizer := getattr(torch.optim, name)([ones(dtype, 3)], **settings), 2)
        saved = optimizer.state_dict()
        states = [{key: (x.dtype, x.shape) for key, x in each.items()} for each in saved["state"].values()]
        layouts.append((saved["param_groups"], states))
    assert layouts[0] == layouts[1]
    with hw.enable():
        assert_follows_float64(getattr(torch.optim, name), name, settings, dtype)


def test_after_disable_updates_are_lost_again():
    hw.enable()(lambda: None)()
    train(torch.optim.AdamW([weight := ones(BF16)], 1e-4), 5)
    assert (weight == 1).all()


@each_setting
def test_other_dtypes_get_pytorchs_bits(name, settings):
    weights = [ones(torch.float32, 9) for _ in range(2)]
    train(getattr(hw.optim, name)([ones(BF16), weights[0]], **settings), 5)
    train(getattr(torch.optim, name)([weights[1]], **settings), 5)
    assert torch.equal(*weights)


@pytest.mark.parametrize("name", hw.optim.__all__[:3])
def test_signatures_and_defaults_are_pytorchs(name):
    ours, stock = (getattr(module, name) for module in (hw.optim, torch.optim))
    assert list(inspect.signature(ours).parameters) == [*inspect.signature(stock).parameters, "seed"]
    assert ours([ones(BF16)]).defaults == stock([ones(BF16)]).defaults | {"seed": 0}
    assert issubclass(ours, stock)


def test_the_second_moment_decays(dtype):
    optimizer = hw.optim.Adam([weight := ones(dtype, 4096)], lr=0)
    for size, steps in ((1, 20), (0.001, 1980)):
        weight.grad = torch.full_like(weight, size)
        for _ in range(steps):
            optimizer.step()
    state = optimizer.state[weight]
    assert state["exp_avg_sq"].float().mean().item() == pytest.approx((1 - 0.999**20) * 0.999**1980, rel=0.01)
    assert state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes == 4 * weight.numel()


def test_a_small_weight_decay_takes_effect(dtype):
    train(hw.optim.AdamW([weight := ones(dtype, 1 << 18)], lr=1e-4, weight_decay=0.1), 100, scale=0)
    assert 1 - weight.double().mean().item() == pytest.approx(1e-3, rel=0.03)


@pytest.mark.parametrize("size", [1e-6, 1e-3, 30_000])
def test_float16_gradients_of_any_size(size):
    weight, exact = ones(torch.float16), ones(torch.float64, 1)
    train(hw.optim.Adam([weight]), 20, scale=size)
    train(torch.optim.Adam([exact]), 20, scale=size)
    assert weight.double().mean().item() - 1 == pytest.approx(exact.item() - 1, rel=0.03)
    with hw.enable(), pytest.warns(RuntimeWarning, match="halfwise.optim") as caught:
        train(torch.optim.Adam([weight := ones(torch.float16)]), 20, scale=size)
    assert [each.filename for each in caught] == [__file__]
    assert weight.isfinite().all()
    assert weight.float().mean() < 1


@each_setting
def test_a_grad_scaler(name, settings):
    weights = [[ones(torch.float16, 99), ones(torch.float32, 9)] for _ in range(2)]
    scaled, plain = (getattr(hw.optim, name)(each, **settings) for each in weights)
    scaler = torch.amp.GradScaler("cpu", 2.0**17)
    for _ in range(6):  # the first two overflow
        scaled.zero_grad()
        scaler.scale(sum(x.float().sum() for x in weights[0])).backward()
        scaler.step(scaled)
        scaler.update()
    for _ in range(4):
        plain.zero_grad()
        sum(x.float().sum() for x in weights[1]).backward()
        plain.step()
    assert all(map(torch.equal, *weights))


def _reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@each_setting
def test_resuming_gives_the_same_bits_on_any_threads(name, settings, dtype, set_threads):
    make, rng = getattr(hw.optim, name), torch.get_rng_state()
    train(make([whole := ones(dtype, 70_000)], **settings, seed=7), 6, scale=1e-3)
    set_threads(3)
    train(first := make([weight := ones(dtype, 70_000)], **settings, seed=7), 3, scale=1e-3)
    second = make([weight])
    second.load_state_dict(_reloaded(first.state_dict()))
    train(second, 3, first=3, scale=1e-3)
    assert torch.equal(weight, whole)
    assert torch.equal(rng, torch.get_rng_state())
    train(make([other := ones(dtype, 70_000)], **settings, seed=8), 6, scale=1e-3)
    assert not torch.equal(other, whole)


@each_setting
def test_pytorchs_state_loads(name, settings, dtype):
    exact = ones(torch.float32)
    train(stock := getattr(torch.optim, name)([exact], **settings | {"lr": 0.0}), 9)
    ours = getattr(hw.optim, name)([weight := ones(dtype)])
    ours.load_state_dict(_reloaded(stock.state_dict()))
    for optimizer in (stock, ours):
        optimizer.param_groups[0]["lr"] = 0.01
        train(optimizer, 1)
    assert weight.float().mean().item() - 1 == pytest.approx(exact[0].item() - 1, rel=0.03)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_stored_state_resumes(name):
    """Version 1 of the format. It was saved after three steps, and holds the weights after three more."""
    stored = torch.load(Path(__file__).parents[1] / "released" / "optimizer_state.pt")[name]
    weights = [x.requires_grad_() for x in stored["before"]]
    optimizer = getattr(hw.optim, name)(weights)
    optimizer.load_state_dict(stored["state"])
    train(optimizer, 3, first=3)
    assert all(map(torch.equal, weights, stored["after"]))


def test_groups_schedulers_closures_and_hooks():
    first, second, single, calls = ones(BF16), ones(BF16), ones(torch.float32, 1), []
    optimizer = hw.optim.SGD([{"params": [first, single], "lr": 0.25}], seed=3)
    optimizer.add_param_group({"params": [second], "lr": 0.125})
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure():
        optimizer.zero_grad()
        calls.append("closure")
        (first.sum() + second.sum() + single).backward()
        return 5

    for _ in range(2):
        assert optimizer.step(closure) == 5
        scheduler.step()
    assert [x.unique().item() for x in (first, single, second)] == [0.625, 0.625, 0.8125]
    assert calls == ["closure", "hook"] * 2
    assert copy.deepcopy(optimizer).param_groups[1]["seed"] == 3


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}], ids=str)
def test_sparse_gradients(settings, dtype):
    found = []
    for module, kind in ((hw.optim, dtype), (torch.optim, torch.float64)):
        optimizer = module.SGD([table := ones(kind, 4, 20_000)], 1e-4, **settings)
        for step in range(20):
            optimizer.zero_grad()
            torch.nn.functional.embedding(
                torch.tensor([0, 0, 1 + step % 2]), table, sparse=True
            ).sum().backward()
            optimizer.step()
        found.append(table.double().mean(1) - 1)
    torch.testing.assert_close(*found, rtol=0.06, atol=0)
    with pytest.raises(RuntimeError, match="does not support sparse"):
        hw.optim.Adam([table]).step()


def test_any_layout():
    grad, memory = torch.arange(24.0).view(2, 3, 4).to(BF16), torch.zeros(2, 3, 8, dtype=BF16)
    for weight in (memory[..., ::2], torch.zeros(4, 3, 2, dtype=BF16).permute(2, 1, 0)):
        weight.grad = grad
        hw.optim.SGD([weight], 1, momentum=0.5).step()
        assert torch.equal(weight, -grad)
    assert not memory[..., 1::2].any()


def test_an_error_in_a_step_changes_nothing():
    sound, refused = ones(BF16), ones(BF16, 3)
    sound.grad, refused.grad = torch.ones_like(sound), torch.ones_like(refused).to_sparse()
    optimizer = hw.optim.AdamW([sound, refused], lr=0.1)
    with pytest.raises(RuntimeError, match="sparse gradients"):
        optimizer.step()
    assert (sound == 1).all()
    assert not optimizer.state


def test_a_step_is_a_write_that_autograd_notices():
    weight = ones(BF16, 3)
    loss = (weight * weight).sum()
    train(hw.optim.SGD([weight]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("module", [hw.optim, torch.optim], ids=["ours", "stock"])
def test_a_compiled_step(module, fresh_compiler):
    def make(*arguments, **settings):
        optimizer = module.AdamW(*arguments, **settings)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    with hw.enable():
        assert_follows_float64(make, "AdamW", {}, BF16)


@pytest.mark.parametrize(("rate", "count"), [(1e-6, 1), (0.01, 0)])
def test_another_optimizer_gets_one_warning_if_its_steps_are_lost(rate, count):
    with hw.enable(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(torch.optim.RMSprop([ones(BF16)], rate), 70)
    assert len([each for each in caught if "halfwise.optim" in str(each.message)]) == count


def test_a_seed_that_is_no_integer_is_refused():
    first, second = (torch.ones(2).bfloat16().requires_grad_() for _ in range(2))
    with pytest.raises(TypeError, match="seed must be an int, but is 'a'"):
        hw.optim.SGD([{"params": [first], "seed": "a"}])
    optimizer = hw.optim.AdamW([first])
    with pytest.raises(TypeError, match="seed must be an int, but is 'a'"):
        optimizer.add_param_group({"params": [second], "seed": "a"})
    assert len(optimizer.param_groups) == 1
