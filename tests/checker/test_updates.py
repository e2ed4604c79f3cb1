"""`optimizer=`, against steps that the tests take themselves."""

import copy
import functools

import pytest
import torch
from torch import nn

import halfwise as hw


def adamw(parameters, lr=2e-5):
    return torch.optim.AdamW(parameters, lr=lr)


def loss(y):
    return y.float().pow(2).sum()


def lost(report):
    return {each.mode: each for each in report.findings if each.kind == "lost-update"}


def check(model, x, optimizer=adamw, modes="bfloat16", **options):
    return hw.check(model, x, modes=modes, optimizer=optimizer, loss_fn=loss, **options)


def test_the_share_is_that_of_a_real_step():
    model, x = nn.Linear(32, 32), torch.randn(16, 32)
    weight = model.weight.clone()
    report = check(model, x)
    assert torch.equal(model.weight, weight)
    assert model.weight.grad is None

    half = copy.deepcopy(model).bfloat16()
    before = nn.utils.parameters_to_vector(half.parameters()).clone()
    loss(half(x.bfloat16())).backward()
    adamw(half.parameters()).step()
    unchanged = (nn.utils.parameters_to_vector(half.parameters()) == before).float().mean().item()
    finding = lost(report)["bfloat16"]
    assert finding.values["unchanged"] == pytest.approx(unchanged)
    assert (finding.severity, finding.op) == ("error", "AdamW.step")
    assert finding.location == f"{__file__}:{adamw.__code__.co_firstlineno}"
    assert "autocast" in finding.hint
    assert report.outcomes["bfloat16"]["backward"].status == "error"


def test_float32_parameters_lose_nothing():
    modes = ["autocast-bfloat16", "cuda-autocast-float16", "bf32", "as-is"]
    assert not lost(check(nn.Linear(32, 32), torch.randn(16, 32), modes=modes))
    model = nn.Sequential(nn.Linear(32, 32)).bfloat16()
    assert lost(check(model, torch.randn(16, 32).bfloat16(), modes="as-is"))
    hw.keep_fp32(model, "0")
    assert not lost(check(model, torch.randn(16, 32).bfloat16(), modes="as-is"))


def test_frozen_unused_and_zero_gradient_weights_are_not_counted():
    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 256), nn.Linear(256, 4))
    model[0].weight.data.uniform_(-0.5, 0.5)
    model[1].requires_grad_(False)
    model[2].unused = nn.Parameter(torch.ones(10_000))
    ids = torch.tensor([1, 2, 3])
    assert not lost(check(model, ids, functools.partial(torch.optim.Adam, lr=1e-2, betas=(0.9, 0.9))))
    assert lost(check(model, ids))
    # There, Adam divides zero by an epsilon that float16 has flushed to zero.
    finding = lost(check(model, ids, modes="float16"))["float16"]
    assert finding.values["not_finite"] >= 997 * 16 / (1000 * 16 + 257 * 4)


def test_the_loss_scale_is_taken_out_before_the_step():
    model, x = nn.Linear(32, 32), torch.randn(16, 32)
    sgd = functools.partial(torch.optim.SGD, lr=1e-6)
    plain, scaled = (lost(check(model, x, sgd, loss_scale=each))["bfloat16"] for each in (1, 2**14))
    assert plain.values == scaled.values


def test_a_small_tensor_that_stalls_is_an_error():
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 4))
    adam = functools.partial(torch.optim.Adam, lr=1e-3, betas=(0.9, 0.9))
    (finding,) = check(model, torch.randn(16, 64), adam).errors
    assert finding.module == "1"
    assert finding.values["unchanged"] < 0.05


def test_a_second_moment_that_cannot_decay():
    (finding,) = check(nn.Linear(32, 32), torch.randn(16, 32), functools.partial(adamw, lr=1e-2)).errors
    assert finding.message == "the optimizer's exp_avg_sq cannot decay in bfloat16"


@pytest.mark.parametrize("width", [4, 400])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_our_optimizers_pass_on_small_tensors_too(name, width):
    model = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 2))
    ours = functools.partial(getattr(hw.optim, name), lr=2e-5)
    assert not lost(check(model, torch.randn(16, width), ours, modes=["bfloat16", "float16"]))


class Careful(torch.optim.Optimizer):
    def __init__(self, parameters, way):
        super().__init__(parameters, {})
        self.way = way

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            wanted = parameter.float() - 2e-5 * parameter.grad.sign().float()
            if self.way == "stochastic" and parameter.dtype is torch.bfloat16:
                noisy = wanted.view(torch.int32) + torch.randint(2**16, wanted.shape, dtype=torch.int32)
                wanted = (noisy & -(2**16)).view(torch.float32)
            parameter.copy_(wanted)
            kept = {"master": wanted, "kahan": (wanted - parameter).to(parameter.dtype)}
            self.state[parameter]["kept"] = kept.get(self.way, parameter.float())


@pytest.mark.parametrize("way", ["master", "kahan", "stochastic", "forgets"])
def test_optimizers_that_make_up_for_rounding(way):
    report = check(nn.Linear(64, 64, bias=False), torch.randn(16, 64), functools.partial(Careful, way=way))
    assert bool(lost(report)) == (way == "forgets")


def test_a_factory_may_group_the_models_own_parameters():
    model = nn.Linear(32, 32)
    weight = model.weight.clone()
    groups = lambda _: adamw([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.1}])  # noqa: E731
    assert lost(check(model, torch.randn(16, 32), groups))
    assert torch.equal(model.weight, weight)


def test_a_model_that_a_function_calls():
    model = nn.Linear(32, 32)
    weight = model.weight.clone()
    assert lost(check(lambda x: model(x), torch.randn(16, 32)))["bfloat16"].severity == "error"
    assert torch.equal(model.weight, weight)


def test_wrong_optimizers():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    ready = adamw(model.parameters())
    model.weight.grad, weight = torch.ones(4, 4), model.weight.clone()
    with pytest.raises(TypeError, match=r"must be a function .* got AdamW"):
        check(model, x, ready)
    with pytest.raises(ValueError, match="would change the model's own"):
        check(model, x, lambda _: ready)
    with pytest.raises(TypeError, match="returned list"):
        check(model, x, lambda parameters: parameters)
    with pytest.raises(TypeError, match="LBFGS needs a closure"):
        check(model, x, torch.optim.LBFGS)
    with pytest.raises(ValueError, match="backward is False"):
        check(model, x, backward=False)
    assert torch.equal(model.weight, weight)
    assert "takes no step" in str(check(torch.sin, x))


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [(torch.optim.Muon, "2D parameters"), (torch.optim.SparseAdam, "dense gradients")],
)
def test_an_optimizer_that_rejects_the_model(optimizer, reason):
    model = nn.Linear(4, 4)
    weight = model.weight.clone()
    with pytest.raises(ValueError, match=f"optimizer cannot step on this model: .*{reason}") as caught:
        check(model, torch.randn(2, 4), optimizer)
    assert reason in str(caught.value.__cause__)
    assert torch.equal(model.weight, weight)


def test_minilm():
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)("Faults are found late.", return_tensors="pt")
    modes = ["bfloat16", "float16", "autocast-bfloat16"]
    report = hw.check(
        transformers.AutoModel.from_pretrained(name), kwargs=inputs, modes=modes, optimizer=adamw
    )
    assert {(each.kind, each.mode) for each in report.errors} == {("lost-update", mode) for mode in modes[:2]}
    assert lost(report)["bfloat16"].values["unchanged"] > 0.7
    assert lost(report)["float16"].values["not_finite"] > 0.5
    assert all(words in " ".join(str(report).split()) for words in ("are unchanged", "infinite or NaN"))
