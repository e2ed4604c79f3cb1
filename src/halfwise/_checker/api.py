"""`check()` and its arguments, the rules of `ignore=` among them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, get_args

import torch
from torch import Tensor, nn

from .. import __version__
from .._process import uninterrupted
from .findings import KINDS, PHASES, Finding, Location, Severity
from .judging.updates import OptimizerFactory, UpdateCheck, location_of
from .report import Report
from .running import sites
from .running.runs import MODES, Job
from .running.state import State, walk
from .session import Progress, Session
from .suggesting.cures import add_cures
from .suggesting.search import suggestions_for
from .thresholds import Thresholds

DEFAULT_MODES = (
    "float16",
    "bfloat16",
    "autocast-float16",
    "autocast-bfloat16",
    "cuda-autocast-float16",
    "cuda-autocast-bfloat16",
    "bf32",
    "tf32",
)

Test = Callable[[Finding], object]
Rule = str | Mapping[str, str] | Finding | Test

_FIELDS = ("kind", "severity", "mode", "phase", "op", "module", "location")
_CHOICES = {"kind": KINDS, "severity": get_args(Severity), "mode": MODES, "phase": PHASES}


def check(
    target: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    modes: str | Iterable[str] | None = None,
    backward: bool = True,
    inputs: Iterable[Any] | None = None,
    loss_fn: Callable[[Any], Tensor] | None = None,
    loss_scale: float = 1.0,
    ignore: Rule | Iterable[Rule] | None = None,
    thresholds: Thresholds | None = None,
    optimizer: OptimizerFactory | None = None,
    suggest: bool = True,
    half_default: bool = False,
    _progress: Progress | None = None,
    _caller: str | None = None,
) -> Report:
    """Run a model or function in float64 and in each reduced-precision mode, and report what breaks.

    It calls `target(*args, **kwargs)`, and checks both forward and backward. Inputs and outputs may be nested
    in containers, dataclasses and plain objects.

    Args:
        target: A function, module, `autograd.Function` or operator.
        args: A tuple or list of positional arguments. Any other value is taken as the only argument.
        kwargs: The keyword arguments.
        modes: One or more names from `halfwise.precision.NAMES`, or `"as-is"`. By default, every mode but
            `"ieee"` and `"as-is"` is checked.
        backward: Whether to check gradients too. They are taken for the parameters, and for the inputs that
            require one. If no input does, they are taken for every floating-point input.
        inputs: Several inputs, in place of `args`. Each is a tuple of arguments, a dict of keyword arguments,
            or one argument. Each is also given `kwargs`.
        loss_fn: Makes a scalar of the target's result. It runs inside the mode. Without it, the upstream
            gradients are random, with a norm of at most about 64 for each output.
        loss_scale: Multiplies the loss in float32, as a `GradScaler` does. Without `loss_fn`, it multiplies
            the upstream gradients.
        ignore: One rule or a list of rules for findings that you accept. Those move to `report.ignored`. A
            rule is a kind, an earlier finding, or a function that takes a finding and returns whether to
            ignore it. It may also be a glob pattern for the operator, module or location, or a dict of
            patterns by attribute, such as `{"kind": "overflow", "mode": "float16"}`.
        thresholds: The limits that separate ordinary rounding from a fault.
        optimizer: A function that makes an optimizer from a list of parameters. In each mode, the check steps
            it on copies of the weights, and reports the updates that are lost.
        suggest: Whether to try cures and `keep_fp32` patterns for the errors. That takes more runs.
        half_default: Whether the `float16` and `bfloat16` modes also set the default dtype. Pass `True` if
            your program calls `torch.set_default_dtype` with its half dtype.

    Returns:
        The report. A fault in the target does not raise, unless you call `report.raise_if_failed()`.

    Raises:
        TypeError: An argument has a wrong type, `target` is a module's class, or the optimizer needs a
            closure.
        ValueError: A mode or a rule is invalid, `modes` or `inputs` is empty, both `args` and `inputs` are
            given, or `loss_scale` is not positive and finite. Or the optimizer cannot step on this model, is
            not made from the parameters that it is given, or comes with `backward=False`.
        MemoryError: The check would not fit in the free memory.

    **What each mode casts.**

    - `float16` and `bfloat16` cast the inputs, and the tensors that a function captures. Modules are cast by
      their own `half()` or `bfloat16()`.
    - In the autocast modes, `bf32` and `tf32`, everything is float32. Under autocast, forward is one block
      with the weight cache on, and backward runs outside it. `bf32` and `tf32` are always emulated.
    - `as-is` casts nothing. Use it for a model that you have already cast.

    Without `half_default`, the default dtype stays float32, as it does after `model.half()`. So
    `x + torch.ones(8)` is float32, and the next layer may refuse it. Tensors and modules that `half()` does
    not reach also stay float32, such as those in a plain list.

    **The reference.** It runs in float64, even where the code says `.float()`. If the target cannot run in
    float64, the reference is float32, and the report says so. If it fails in float32 too, the report has that
    traceback and no findings.

    **Which kernels are judged.** The check judges stock PyTorch, although for speed it uses halfwise's
    matmul, convolution and attention in its own thread. After `halfwise.enable()`, it judges all of
    halfwise's kernels. An operator that refuses half does not end the check. It is run in float32, so that
    later faults are listed too.

    **Side effects.** Modules, gradients, buffers, inputs, the random state and the precision flags are left
    as they were. That includes modules that a function reaches through a closure. Every run draws the same
    random numbers.
    """
    function = _function(target)
    for option, flag in (("backward", backward), ("suggest", suggest), ("half_default", half_default)):
        if not isinstance(flag, bool):
            raise TypeError(f"check: {option} must be True or False, but got {flag!r}")
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"check: loss_fn must be a function of the target's result, but got {loss_fn!r}")
    if isinstance(loss_scale, bool) or not isinstance(loss_scale, int | float):
        raise TypeError(f"check: loss_scale must be a number, but got {loss_scale!r}")
    if not 0 < loss_scale < math.inf:
        raise ValueError(f"check: loss_scale must be positive and finite, but got {loss_scale!r}")
    if thresholds is not None and not isinstance(thresholds, Thresholds):
        raise TypeError(f"check: thresholds must be a halfwise.Thresholds, but got {thresholds!r}")
    if optimizer is not None and not callable(optimizer):
        raise TypeError(
            "check: optimizer must be a function such as `lambda parameters: torch.optim.AdamW(parameters)`, "
            f"but got {type(optimizer).__name__}"
        )
    if optimizer is not None and not backward:
        raise ValueError("check: an optimizer needs gradients, but backward is False")
    names, is_ignored, calls = mode_names(modes), matcher(ignore), _calls(args, kwargs, inputs)

    inner = target
    while isinstance(inner, functools.partial):
        inner = inner.func
    state, owner = State(), inner if isinstance(inner, nn.Module) else getattr(inner, "__self__", None)
    if isinstance(owner, nn.Module):
        state.add_module(owner, "")
    for _, value in walk((calls, loss_fn)):
        if isinstance(value, nn.Module):
            state.add(value)
    caller = Location(_caller or sites.users_line(sites.stack()) or "<unknown>:0")
    jobs = [
        _with_gradients(
            Job(function, *call, state, caller, backward, loss_fn, loss_scale, half_default=half_default)
        )
        for call in calls
    ]
    name = str(getattr(inner, "__name__", type(inner).__name__))
    versions = {"halfwise": __version__, "torch": str(torch.__version__)}
    report = Report(name, thresholds or Thresholds(), versions=versions)
    updates = None
    if optimizer is not None:
        updates = UpdateCheck(optimizer, location_of(optimizer, caller), report.thresholds.lost_updates)
    session = Session(report, names, is_ignored, _progress, updates)
    # Or a Ctrl-C could land while the user's tensors are being put back.
    with uninterrupted():
        session.check(jobs)
        if suggest and report.failure is None:
            report.suggestions = suggestions_for(session, jobs)
            add_cures(session, jobs)
    return report


def _function(target: Any) -> Callable[..., Any]:
    if isinstance(target, type) and issubclass(target, nn.Module):
        raise TypeError(f"check: target is the class {target.__name__}; pass an instance of it")
    if isinstance(target, type | torch.autograd.Function) and hasattr(target, "apply"):
        return target.apply
    if not callable(target):
        raise TypeError(
            "check: target must be a function, module, autograd.Function or operator, "
            f"but got {type(target).__name__}"
        )
    return target


def mode_names(modes: str | Iterable[str] | None) -> Sequence[str]:
    if modes is None:
        return DEFAULT_MODES
    names = list(modes) if isinstance(modes, Iterable) and not isinstance(modes, str) else [modes]
    for name in names:
        if name not in MODES:
            error = ValueError if isinstance(name, str) else TypeError
            raise error(f"check: unknown mode {name!r}; the modes are {', '.join(MODES)}")
    if not names:
        raise ValueError("check: modes is empty, so nothing would be checked")
    return list(dict.fromkeys(names))


def _calls(args: Any, kwargs: Any, inputs: Any) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"check: kwargs must be a dict, but got {type(kwargs).__name__}")
    shared = dict(kwargs or {})
    if inputs is None:
        return [(_positional(args), shared)]
    if _positional(args):
        raise ValueError("check: give either args or inputs, not both")
    if isinstance(inputs, Tensor | Mapping | str) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"check: inputs must be a list with one entry for each call, but got {type(inputs).__name__}"
        )
    calls = [
        ((), {**shared, **each}) if isinstance(each, Mapping) else (_positional(each), shared)
        for each in inputs
    ]
    if not calls:
        raise ValueError("check: inputs is empty, so nothing would be checked")
    return calls


def _positional(args: Any) -> tuple[Any, ...]:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _with_gradients(job: Job) -> Job:
    """Ask for the gradient of every floating-point input, unless the caller has said which need one."""
    reals = [tensor for tensor in job.tensors() if tensor.is_floating_point()]
    undecided = bool(reals) and not any(tensor.requires_grad for tensor in reals)
    return dataclasses.replace(job, differentiates_all=job.backward and undecided)


def matcher(rules: Rule | Iterable[Rule] | None) -> Callable[[Finding], bool]:
    if rules is None:
        rules = ()
    several = [rules] if isinstance(rules, str | Mapping) or not isinstance(rules, Iterable) else rules
    tests = [_rule_test(rule) for rule in several]
    return lambda finding: any(test(finding) for test in tests)


def _rule_test(rule: object) -> Test:
    if isinstance(rule, Finding):
        return lambda finding: finding.cause == rule.cause
    if isinstance(rule, str):
        fields = ("kind",) if rule in KINDS else ("op", "module", "location")
        return lambda finding: any(_matches(finding, name, rule) for name in fields)
    if isinstance(rule, Mapping):
        if not rule or not all(name in _FIELDS and isinstance(rule[name], str) for name in rule):
            known = ", ".join(_FIELDS)
            raise ValueError(f"check: a dict in ignore maps some of {known} to patterns: {rule!r}")
        for name in rule.keys() & _CHOICES.keys():
            if not any(fnmatchcase(choice, rule[name]) for choice in _CHOICES[name]):
                choices = ", ".join(_CHOICES[name])
                raise ValueError(f"check: ignore names the {name} {rule[name]!r}, which is none of {choices}")
        return lambda finding: all(_matches(finding, name, pattern) for name, pattern in rule.items())
    if callable(rule):
        return rule
    raise TypeError(f"check: ignore takes strings, dicts, findings and functions, but got {rule!r}")


def _matches(finding: Finding, name: str, pattern: str) -> bool:
    value = getattr(finding, name)
    spellings = [value]
    if name == "op":
        spellings.append(value.rpartition(".")[2])
    elif name == "location":
        spellings.append(PurePath(value).name)
    return any(spelling == pattern or fnmatchcase(spelling, pattern) for spelling in spellings)
