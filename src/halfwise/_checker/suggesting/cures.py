"""Small changes that may cure a finding. One is named only if a re-check with it bears that out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from ... import amp, optim, special
from ..._accelerate import enable, is_enabled
from ..._internals.tracing import inductor_rounding_as_eager
from ...amp._operators import cast_argument
from ..findings import Finding, grouped
from ..judging.updates import OptimizerFactory
from ..running.runs import Job
from ..session import Session

# A pass that is still this far off has not been cured, though no cause is found.
_FAR_OFF = 0.5
_NUMERIC = ("unsupported", "overflow", "underflow", "nan", "precision", "lost-update")


class Cure(NamedTuple):
    advice: str
    change: Callable[[], AbstractContextManager[object]] = ExitStack
    half_default: bool = False
    optimizer: OptimizerFactory | None = None


def add_cures(session: Session, jobs: Sequence[Job]) -> None:
    report = session.report
    known = {(each.mode, each.cause) for each in report.errors}
    hopes = [(cure, each) for each in report.errors for cure in _candidates(each, session, jobs[0])]
    cured: dict[Finding, tuple[str, ...]] = {}
    for group in grouped(hopes, lambda hope: hope[0].advice):
        cure, findings = group[0][0], [finding for _, finding in group]
        if session.progress:
            session.progress(0, 0, f"re-checking a cure: {cure.advice}")
        again = session.for_modes(list(dict.fromkeys(each.mode for each in findings)))
        if again.updates and cure.optimizer:
            again.updates = dataclasses.replace(again.updates, factory=cure.optimizer)
        changes = {"change": cure.change, "half_default": cure.half_default or jobs[0].half_default}
        after = again.check([dataclasses.replace(job, **changes) for job in jobs])  # type: ignore[arg-type]
        left = {(each.mode, each.cause) for each in after.errors}
        for finding in findings if after.failure is None else ():
            is_swapped = any(mode == finding.mode for mode, _ in left - known)  # for another fault
            was, now = (each.outcomes[finding.mode][finding.phase] for each in (report, after))
            is_hidden = now.status != "error" and (was.error or 0) >= _FAR_OFF <= (now.error or 0)
            if (finding.mode, finding.cause) not in left and not (is_swapped or is_hidden):
                cured[finding] = (*cured.get(finding, ()), cure.advice)
    report.findings = [dataclasses.replace(each, cures=cured.get(each, ())) for each in report.findings]


def _candidates(finding: Finding, session: Session, job: Job) -> Iterator[Cure]:
    kind, mode, short = finding.kind, finding.mode, finding.op.removeprefix("aten.").removeprefix("special_")
    in_autocast = "autocast" in mode
    if (
        kind == "lost-update"
        and session.updates
        and (name := finding.op.removesuffix(".step")) in optim.__all__
    ):
        if not issubclass(session.updates.made, getattr(optim, name)):
            yield Cure(
                f"use hw.optim.{name}", optimizer=functools.partial(_ours, name, session.updates.factory)
            )
        if "float16" in finding.message.replace("bfloat16", ""):
            return  # PyTorch's layout cannot hold Adam's state
    if finding.op == "torch.compile":
        yield Cure('compile with options={"emulate_precision_casts": True}', inductor_rounding_as_eager)
    # The emulations stand for other hardware, on which `enable()` does nothing.
    if (
        kind in _NUMERIC
        and not is_enabled()
        and mode not in ("bf32", "tf32")
        and not mode.startswith("cuda-")
    ):
        yield Cure("on a CPU, call hw.enable()", enable)
    if kind == "unsupported" and short in special.__all__:
        yield Cure(f"use hw.special.{short}", functools.partial(_Replaced, short, _special))
    if kind == "dtype-mismatch" and mode in ("float16", "bfloat16") and not job.half_default:
        advice = "set the default dtype too, with torch.set_default_dtype, and check with half_default=True"
        yield Cure(advice, half_default=True)
    if in_autocast and (kind, finding.phase) in (("autocast", "forward"), ("precision", "backward")):
        yield Cure("give torch.autocast cache_enabled=False", _without_weight_cache)
    if in_autocast and (function := session.functions.get(finding.location)):
        policy = None if kind in ("dtype-mismatch", "autocast") else torch.float32
        advice = (
            f"decorate {function.__name__} with hw.amp.autocast_function{f'({policy})' if policy else ''}"
        )
        yield Cure(advice, functools.partial(_decorated, function, policy))
    if in_autocast and finding.op.count(".") == 1 and finding.op.split(".")[0] not in ("aten", "torch"):
        for rule in ("active", torch.float32) if kind == "dtype-mismatch" else (torch.float32,):
            advice = f"call hw.amp.register_autocast({finding.op.replace('.', '::')!r}, {rule!r})"
            casting = functools.partial(_as_registered, None if rule == "active" else torch.float32)
            yield Cure(advice, functools.partial(_Replaced, finding.op, casting))


def _ours(name: str, factory: OptimizerFactory, parameters: list[Any]) -> torch.optim.Optimizer:
    return getattr(optim, name)(factory(parameters).param_groups)


@contextmanager
def _without_weight_cache() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextmanager
def _decorated(function: Any, policy: torch.dtype | None) -> Iterator[None]:
    """The class must stay the same object, since its `apply` may have been given another name."""
    members = {"forward": amp.custom_fwd(function.forward, cast_inputs=policy)}
    if function.setup_context is not torch.autograd.Function.setup_context:
        # There is no context in forward, but this style's `apply` is at least looked up on the class.
        twin = type(function.__name__, (function,), {"apply": vars(torch.autograd.Function)["apply"]})
        members = {"apply": amp.autocast_function(twin, cast_inputs=policy).apply}  # type: ignore[attr-defined]
    else:
        members["backward"] = amp.custom_bwd(function.backward)
    with mock.patch.multiple(function, **{name: staticmethod(each) for name, each in members.items()}):  # type: ignore[call-overload]
        yield


class _Replaced(torch.overrides.TorchFunctionMode):
    """Hands the calls of one function or operator to `stand_in`. A real registration could not be undone."""

    def __init__(self, name: str, stand_in: Callable[..., Any]) -> None:
        super().__init__()
        self._name, self._stand_in = name, stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = (
            str(getattr(func, "overloadpacket", func)),
            getattr(func, "__name__", "").removeprefix("special_"),
        )
        if self._name in names:
            return self._stand_in(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _special(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(special, function.__name__.removeprefix("special_"))(*args, **kwargs)


def _as_registered(dtype: torch.dtype | None, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(cast_argument(each, dtype) for each in args)
    kwargs = {name: cast_argument(each, dtype) for name, each in kwargs.items()}
    with torch.autocast("cpu", enabled=False):
        return op(*args, **kwargs)
