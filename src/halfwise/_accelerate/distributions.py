"""`torch.distributions` on half parameters. Its formulas cancel or overflow, so they are widened."""

from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, TransformedDistribution

from .._internals import validation
from . import functional, hooks

# They have no formula, pick a logit, or pass the call on to another distribution.
_LEFT = ("Distribution", "Categorical", "OneHotCategorical", "Independent", "MixtureSameFamily")
_DYNAMO_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"


def install() -> None:
    """Dynamo can follow plain functions here, but no `partial`."""
    serving = dict.fromkeys(("entropy", "icdf", "log_survival_function"), _method)
    serving |= dict.fromkeys(("log_prob", "cdf"), _method_of_sample)
    for name, kind in vars(distributions).items():
        if isinstance(kind, type) and issubclass(kind, Distribution) and name not in _LEFT:
            for method in serving.keys() & vars(kind):
                functional.replace_code(vars(kind)[method], serving[method])
    functional.replace_code(distributions.kl_divergence, _divergence)


def logits(original: Any, probs: Tensor, is_binary: bool = False) -> Tensor:
    """PyTorch raises a probability to the dtype's `eps`, which in bfloat16 is 1 in 128."""
    if functional.is_half(probs) and hooks.is_on(original):
        return original(probs.float(), is_binary).to(probs.dtype)
    return original(probs, is_binary)


def _parts(x: Any) -> list[Any]:
    """The distributions and the floating-point tensors within."""
    if isinstance(x, Distribution):
        return [x] + [part for each in x.__dict__.values() for part in _parts(each)]
    return [x] if isinstance(x, Tensor) and x.is_floating_point() else []


def _runs_users_code(x: Any) -> bool:
    """A transform may hold half layers, or know its last result by identity."""
    is_builtin = type(x).__module__.startswith("torch.") and type(x) is not TransformedDistribution
    return isinstance(x, TransformedDistribution) and not is_builtin


def _half_parameter(*given: Distribution) -> Tensor | None:
    """One of the parameters, if these distributions are to be widened."""
    if not _DYNAMO_LISTS_ATTRIBUTES and torch.compiler.is_dynamo_compiling():
        return None
    parts = [x for each in given for x in _parts(each)]
    tensors = [x for x in parts if isinstance(x, Tensor)]
    if not tensors or not all(functional.is_half(x) for x in tensors):
        return None
    return None if any(_runs_users_code(x) for x in parts) or not hooks.is_on(_method) else tensors[0]


def _wide(x: Any) -> Any:
    if not isinstance(x, Distribution):
        return x.float() if functional.is_half(x) else x
    wide = object.__new__(type(x))
    for name, value in x.__dict__.items():
        setattr(wide, name, _wide(value))
    validation.turn_off(wide)  # a rounded sample is on the simplex only as half sees it
    return wide


def _rounded(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result if torch.is_autocast_enabled("cpu") else result.to(dtype)


def _method(original: Any, distribution: Distribution, *given: Any, **named: Any) -> Any:
    if (parameter := _half_parameter(distribution)) is None:
        return original(distribution, *given, **named)
    return _widened(original, parameter.dtype, distribution, [*given, *named.values()])


def _method_of_sample(original: Any, distribution: Distribution, value: Any) -> Any:
    if (parameter := _half_parameter(distribution)) is None:
        return original(distribution, value)
    validation.check(distribution, value)
    return _widened(original, parameter.dtype, distribution, [value])


def _widened(original: Any, dtype: torch.dtype, distribution: Distribution, values: list[Any]) -> Tensor:
    result: Tensor = original(_wide(distribution), *[_wide(x) for x in values])
    is_mixed = any(isinstance(x, Tensor) and x.is_floating_point() and x.dtype != dtype for x in values)
    return result if is_mixed else _rounded(result, dtype)


def _divergence(original: Any, p: Distribution, q: Distribution) -> Any:
    parameter = _half_parameter(p, q) if isinstance(p, Distribution) and isinstance(q, Distribution) else None
    return original(p, q) if parameter is None else _rounded(original(_wide(p), _wide(q)), parameter.dtype)
