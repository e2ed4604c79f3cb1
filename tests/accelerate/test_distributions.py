"""`torch.distributions` on half parameters, against float64."""

import pytest
import torch
from torch import distributions as d

import halfwise as hw

# Each makes its tensors with `t`. Stock PyTorch gets each wrong in at least one dtype.
CALLS = {
    "a narrow normal": lambda t: d.Normal(t(0), t(1e-4)).log_prob(t(1e-4)),
    "a wide normal": lambda t: d.Normal(t(0), t(100)).log_prob(value=t(300)),
    "independent": lambda t: d.Independent(d.Normal(t([0, 0]), t([100, 100])), 1).log_prob(t([300, 9])),
    "divergence": lambda t: d.kl_divergence(d.Normal(t(0), t(1e-4)), d.Normal(t(0), t(1))),
    "a rare class": lambda t: d.Categorical(t([1e-4, 0.5, 0.5])).log_prob(torch.tensor(0)),
    "entropy": lambda t: d.Categorical(t([2**-11] * 2048)).entropy(),
    "bernoulli": lambda t: d.Bernoulli(t(1e-4)).log_prob(t(1)),
    "poisson": lambda t: d.Poisson(t(1000)).log_prob(t(1000)),
    "gamma": lambda t: d.Gamma(t(200), t(200)).log_prob(t(1)),
    "gamma's entropy": lambda t: d.Gamma(t(200), t(200)).entropy(),
    "beta": lambda t: d.Beta(t(200), t(200)).log_prob(t(0.5)),
    "binomial": lambda t: d.Binomial(256, t(0.5)).log_prob(t(128)),
    "student": lambda t: d.StudentT(t(3), t(0), t(1)).log_prob(t(300)),
    "log-normal": lambda t: d.LogNormal(t(4.5), t(0.01)).log_prob(t(91)),
    "a tail": lambda t: d.Exponential(t(1)).cdf(t(1e-4)),
}


def maker(dtype, wide=None):
    return lambda values: torch.tensor(values, dtype=dtype).to(wide or dtype)


@pytest.mark.parametrize("name", CALLS)
def test_against_float64(name, dtype):
    with hw.enable():
        found = CALLS[name](maker(dtype))
    assert found.dtype is dtype
    wanted = CALLS[name](maker(dtype, torch.float64))
    assert found.item() == pytest.approx(wanted.item(), rel=2 * torch.finfo(dtype).eps)


def test_gradients(dtype):
    scale = torch.tensor(100.0, dtype=dtype, requires_grad=True)
    with hw.enable():
        d.Normal(scale.detach() * 0, scale).log_prob(scale.detach() * 3).backward()
    assert scale.grad.item() == pytest.approx(0.08, rel=torch.finfo(dtype).eps)


def test_values_are_checked_as_half_sees_them(dtype):
    t = maker(dtype)
    with hw.enable():
        assert d.Dirichlet(t([1, 1, 1]), True).log_prob(t([1 / 3] * 3)).item() == pytest.approx(
            0.693, abs=0.004
        )
        with pytest.raises(ValueError, match="within the support"):
            d.Gamma(t(2), t(2), True).log_prob(t(-1))


def test_a_transform_still_finds_its_cached_input(dtype):
    t, tanh = maker(dtype), d.TanhTransform(cache_size=1)
    squashed = d.TransformedDistribution(d.Normal(t([9]), t([0.1])), tanh)
    with hw.enable():
        assert squashed.log_prob(squashed.rsample()).isfinite()  # the sample is 1, whose inverse is not


@pytest.mark.parametrize("kind", [torch.float16, torch.float32])
def test_it_compiles_to_one_graph(kind, fresh_compiler):
    if kind is torch.float16 and torch.__version__ < "2.13":
        pytest.skip("this Dynamo cannot copy a distribution")

    def function(loc, scale):
        normal = d.Normal(loc, scale, validate_args=False)
        return normal.log_prob(3 * scale) + d.Categorical(scale, validate_args=False).entropy()

    with hw.enable():
        found = torch.compile(function, backend="aot_eager", fullgraph=True)(*maker(kind)([[0], [100]]))
    assert found.item() == pytest.approx(-10.024, abs=0.01)
