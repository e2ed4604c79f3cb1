"""`optimizer=`: one real step on half weights, against the same step on the same values in float32."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats import HALF_DTYPES, name_of
from ..._process import interruptible
from ..findings import Anomaly, Location, Severity, Site, percent
from ..running import sites
from ..running.runs import Job, input_dtype
from ..running.state import random_state_restored
from . import failures

OptimizerFactory = Callable[[list[Any]], torch.optim.Optimizer]

_HINT = "keep the parameters in float32, and run the forward pass under torch.autocast"
# A tensor that loses this share of its updates does not learn, however small a part of the model it is.
_STALLED = 0.9


class _Tally(NamedTuple):
    """One parameter's elements, by what the step did to them."""

    name: str
    dtype: torch.dtype
    size: int
    due: int  # those with a gradient, which the step moves in float32
    lost: int
    not_finite: int


class UpdateCheck:
    def __init__(self, factory: OptimizerFactory, caller: Location, threshold: float) -> None:
        self._factory, self._threshold = factory, threshold
        code = getattr(factory, "__code__", None)
        self._location = caller
        if code is not None and sites.is_users(code):
            self._location = Location(f"{code.co_filename}:{code.co_firstlineno}")

    def judge(
        self, job: Job, mode: str, gradients: Mapping[str, Tensor], remark: Callable[[str], None]
    ) -> Anomaly | None:
        with self._ready(job, mode, gradients, widened=True) as (optimizer, parameters, halves):
            if optimizer is None:
                remark("The optimizer takes no step, since no parameter has a gradient.")
                return None
            with _rejection_explained(), interruptible():
                optimizer.step()
            wanted = {name: parameters[name].detach() for name in halves}
        site = Site(f"{type(optimizer).__name__}.step", "", self._location, "backward")
        if not wanted:
            return None
        with self._ready(job, mode, gradients, widened=False) as (optimizer, parameters, _):
            assert optimizer is not None
            before = {name: parameters[name].detach().clone() for name in wanted}
            try:
                with interruptible():
                    optimizer.step()
            except Exception as error:
                message = f"with half parameters it raises {failures.summary(error)}"
                return Anomaly("unsupported", site, message, _HINT, severity="error")
            tallies = [self._count(x, parameters[x], before[x], wanted[x], optimizer) for x in wanted]
        return self._verdict(tallies, site)

    @contextmanager
    def _ready(
        self, job: Job, mode: str, gradients: Mapping[str, Tensor], widened: bool
    ) -> Iterator[tuple[torch.optim.Optimizer | None, dict[str, Tensor], list[str]]]:
        """Set up a step on copies. Yields the optimizer, the copies, and the names of the half ones."""
        dtype = input_dtype(mode)
        with random_state_restored(), torch.inference_mode(False), job.state.working_copies(dtype) as copies:
            parameters = {name: each for name, each, _ in copies if each.requires_grad and each.is_leaf}
            halves = []
            for name, parameter in parameters.items():
                if (gradient := gradients.get(f"the gradient of {name}")) is None:
                    continue
                # A copy, since the optimizer may change it.
                gradient = (gradient.float() / job.loss_scale).to(parameter.dtype)
                if parameter.dtype in HALF_DTYPES:
                    halves.append(name)
                    parameter.data = parameter.data.float() if widened else parameter.data
                parameter.grad = gradient.to(parameter.dtype)
            if all(parameter.grad is None for parameter in parameters.values()):
                yield None, {}, []
                return
            with _rejection_explained(), interruptible():
                optimizer = self._factory(list(parameters.values()))
            _validate(optimizer, [given for *_, given in copies])
            yield optimizer, parameters, halves

    def _count(
        self, name: str, parameter: Tensor, before: Tensor, wanted: Tensor, optimizer: torch.optim.Optimizer
    ) -> _Tally:
        assert parameter.grad is not None
        after = parameter.detach()
        sound, finite = wanted.isfinite(), after.isfinite()
        due = sound & (wanted != before) & (parameter.grad != 0)
        lost = int((due & (after == before)).sum())
        if lost:
            at = due & finite
            update, moved = wanted[at] - before[at].float(), after[at].float() - before[at].float()
            # Rounding that is right on average, as stochastic rounding is, loses nothing.
            arrives = (moved * update.sign()).sum() > (1 - self._threshold) * update.abs().sum()
            stores = [each[at].float() for each in _stores(optimizer, parameter)]
            if arrives or any(_remembers(each, wanted[at], update - moved) for each in stores):
                lost = 0
        return _Tally(name, after.dtype, after.numel(), int(due.sum()), lost, int((sound & ~finite).sum()))

    def _verdict(self, tallies: list[_Tally], site: Site) -> Anomaly | None:
        size, due = sum(each.size for each in tallies), sum(each.due for each in tallies)
        broken, lost = sum(each.not_finite for each in tallies), sum(each.lost for each in tallies)
        values = {"unchanged": lost / max(1, due), "not_finite": broken / max(1, size)}
        stalled = [each for each in tallies if each.lost and each.lost >= _STALLED * each.due]
        severity: Severity = "error"
        if broken:
            worst = max(tallies, key=lambda each: each.not_finite)
            message = (
                f"after one step, {percent(values['not_finite'])} of the {size:,} {name_of(worst.dtype)} "
                "weights are not finite, and in float32 they are"
            )
        elif values["unchanged"] >= self._threshold:
            worst = max(tallies, key=lambda each: each.lost)
            message = (
                f"after one step, {percent(values['unchanged'])} of the {due:,} {name_of(worst.dtype)} "
                "weights that have a gradient are unchanged, since their updates are rounded away"
            )
        elif stalled and self._threshold <= _STALLED:
            worst, severity = max(stalled, key=lambda each: each.lost), "note"
            message = (
                f"{worst.name} loses {percent(worst.lost / worst.due)} of its updates in "
                f"{name_of(worst.dtype)}; {len(stalled)} of {len(tallies)} parameters barely learn"
            )
        else:
            return None
        site = site._replace(module=worst.name.rpartition(".")[0])
        return Anomaly("lost-update", site, message, _HINT, values, severity)


@contextmanager
def _rejection_explained() -> Iterator[None]:
    """Report an optimizer's exception as a wrong argument of `check`, since it is no finding."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"check: optimizer cannot step on this model: {failures.summary(error)}") from error


def _held(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _validate(optimizer: Any, originals: list[Tensor]) -> None:
    if not (hasattr(optimizer, "step") and hasattr(optimizer, "param_groups")):
        raise TypeError(f"check: optimizer must return an optimizer, but returned {type(optimizer).__name__}")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"check: optimizer must step on given gradients, but {type(optimizer).__name__} needs a closure "
            "that evaluates the model again"
        )
    addresses = {tensor.data_ptr() for tensor in originals if tensor.layout is torch.strided} - {0}
    if any(tensor.data_ptr() in addresses for tensor in _held(optimizer)):
        raise ValueError(
            "check: optimizer must make a new optimizer of the parameters that it is given, "
            "but returned one that would change the model's own"
        )


def _stores(optimizer: torch.optim.Optimizer, parameter: Tensor) -> list[Tensor]:
    """The optimizer's tensors that could keep the part of an update that a half weight cannot hold."""
    state = getattr(optimizer, "state", {}).get(parameter, {})
    masters = [each.detach() for each in _held(optimizer) if each.dtype is torch.float32]
    return [each for each in (*state.values(), *masters) if getattr(each, "shape", None) == parameter.shape]


def _remembers(store: Tensor, wanted: Tensor, missing: Tensor) -> bool:
    """Whether this is a master copy of the weight, or a Kahan sum's remainder of either sign."""
    gaps = (store - wanted, store - missing, store + missing)
    return any(gap.abs().sum() < missing.abs().sum() / 16 for gap in gaps)
