"""Whatever PyTorch has samples of works in half. An operator that a later PyTorch adds fails here."""

import contextlib
import inspect
import os

import pytest
import torch
from torch import distributions

import halfwise as hw
from tests.accelerate.differential import outcome
from tests.accelerate.samples import databases
from tests.coverage.calls import check, chosen, gradients, in_dtype, of_sample, tensors

pytestmark = pytest.mark.filterwarnings("ignore")

SHARES = 12
IS_FULL = os.environ.get("HALFWISE_SWEEP") == "1"
SKIPPED = {
    "view_as_complex",  # no view is possible
    "as_strided.partial_views",  # its samples read past their own elements, which a converted copy lacks
}
# By default they drop what rounding may have made. `test_tolerances.py` has them.
HAS_OWN_TOLERANCE = ("linalg.pinv", "linalg.matrix_rank", "linalg.lstsq")
# Their samples multiply in half before the call.
ROUNDS_FIRST = ("svd_lowrank", "pca_lowrank")


@contextlib.contextmanager
def about(*subject):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{subject}: {error!r}") from error


def float32_samples(info):
    if torch.float32 not in info.supported_dtypes("cpu") or info.full_name in SKIPPED:
        return []
    return chosen(info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd))


def under_autocast(function, dtype):
    def run(*arguments):
        with torch.autocast("cpu", dtype):
            return function(*arguments)

    return run


def in_turn(number, *choices):
    """All of them under `make sweep`. Otherwise an operator's samples take turns."""
    return choices if IS_FULL else [choices[number % len(choices)]]


@pytest.mark.parametrize("share", range(SHARES))
def test_operators(share):
    new = 0
    for info in databases()[0][share::SHARES]:
        compares = not info.name.startswith(HAS_OWN_TOLERANCE + ROUNDS_FIRST)
        for place, sample in enumerate(float32_samples(info)):
            for dtype in in_turn(place, torch.bfloat16, torch.float16):
                with about(info.full_name, sample.summary(), dtype):
                    new += check(*of_sample(info, sample), dtype, compares)
    assert new


@pytest.mark.parametrize("share", range(SHARES))
def test_operators_under_autocast(share):
    for number, info in enumerate(databases()[0][share::SHARES]):
        dtype = (torch.bfloat16, torch.float16)[number % 2]
        for place, sample in enumerate(float32_samples(info)):
            function, arguments = of_sample(info, sample)
            for given in in_turn(place, dtype, torch.float32):

                def run(call, arguments, wanted, held_by, given=given, dtype=dtype):
                    if wanted is torch.float32:
                        return call(*in_dtype(arguments, wanted, held_by))
                    arguments = in_dtype(arguments, given, held_by)
                    return gradients(under_autocast(call, dtype)(*arguments), arguments, held_by)

                with about(info.full_name, sample.summary(), dtype, given):
                    check(function, arguments, dtype, False, run)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("share", range(SHARES // 4))
def test_modules(share, training, dtype):
    for info in databases()[1][share :: SHARES // 4]:
        made = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        for sample in chosen((each for each in made if each.forward_input), 2):
            given, settings = sample.forward_input, sample.constructor_input
            module = info.module_cls(*settings.args, **settings.kwargs).train(training)
            if info.is_lazy:
                module(*given.args, **given.kwargs)
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            with about(module):
                check(torch.func.functional_call, (module, state, given.args, given.kwargs), dtype)


def _parameter(name, constraint):
    """A valid value for one of a distribution's arguments."""
    constraints = distributions.constraints
    if constraint is constraints.positive_definite:
        return torch.eye(3) * 2 + 0.5
    if name == "total_count":
        return torch.tensor([3.0, 40, 1000])
    special = {
        "df": torch.tensor(4.5),
        "low": torch.zeros(3),
        "high": torch.ones(3),
        "cov_factor": torch.randn(3, 2),
    }
    return special[name] if name in special else torch.tensor([0.25, 0.125, 0.625])


def _distributions():
    """Each class with its parameters: the first of any that exclude each other."""
    others = {"Multinomial": {"total_count": 7}, "LKJCholesky": {"dim": 3}}
    alternatives = {"logits", "precision_matrix", "scale_tril"}
    wrappers = {"Independent", "MixtureSameFamily", "TransformedDistribution"}
    for name in sorted(set(distributions.__all__) - wrappers - {"Distribution", "ExponentialFamily"}):
        kind = getattr(distributions, name)
        if isinstance(kind, type) and issubclass(kind, distributions.Distribution):
            known = kind.arg_constraints if isinstance(kind.arg_constraints, dict) else {}
            known = known | {"covariance_matrix": distributions.constraints.positive_definite}
            names = [
                each
                for each in inspect.signature(kind).parameters
                if each not in {*alternatives, "validate_args"}
            ]
            given = {each: _parameter(each, known.get(each)) for each in names} | others.get(name, {})
            if "temperature" in given:
                given["temperature"] = torch.tensor(0.5)
            yield pytest.param(kind, given, id=name)


def _use(kind, parameters, validates=False):
    torch.manual_seed(0)
    made = kind(**parameters, validate_args=validates)
    drawn = made.rsample([500]) if made.has_rsample else made.sample([500])
    found = [drawn, made.log_prob(drawn.detach())]
    for method in (
        made.entropy,
        lambda: made.mean,
        lambda: made.variance,
        lambda: distributions.kl_divergence(made, made),
    ):
        # A missing method and a missing dtype are both `NotImplementedError`.
        if not isinstance(result := outcome(method), Exception) or "implemented for '" in str(result):
            found.append(method())
    if kind is not distributions.Wishart:  # its backward raises in every dtype
        gradients(found, parameters, drawn.dtype if drawn.is_floating_point() else torch.float32)
    return made, tensors(found)


@pytest.mark.parametrize(("kind", "parameters"), list(_distributions()))
def test_distributions(kind, parameters, dtype):
    parameters = {
        name: x.clone().requires_grad_(name != "total_count") if torch.is_tensor(x) else x
        for name, x in parameters.items()
    }
    _, single = _use(kind, in_dtype(parameters, torch.float32, dtype))
    is_new = isinstance(outcome(lambda: _use(kind, in_dtype(parameters, dtype, dtype))), Exception)
    if kind is distributions.LKJCholesky and torch.__version__ < "2.11":
        pytest.skip("its half `randn` gives exact zeros, by which this distribution divides")
    with hw.enable():
        made, ours = _use(kind, in_dtype(parameters, dtype, dtype), validates=is_new)
        assert not is_new or made.support.check(ours[0]).all()
    assert [y.shape for y in ours] == [y.shape for y in single]
