"""`optimizer=`: real steps on half weights, against the same steps on the same values in float32."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats import HALF_DTYPES, name_of
from ..._process import interruptible
from ..findings import Anomaly, Location, Site, percent
from ..running import sites
from ..running.runs import Job, input_dtype
from ..running.state import random_state_restored
from . import failures

OptimizerFactory = Callable[[list[Any]], torch.optim.Optimizer]

_HINT = "keep the parameters in float32, and run the forward pass under torch.autocast"
# Fewer lost updates than this may be chance, unless they are nearly all of a tensor's.
_FEW, _STALLED = 16, 0.9
# Unbiased rounding shows only over many updates, so a small model takes more steps.
_ENOUGH_UPDATES, _MOST_STEPS = 1 << 17, 256


class _Tally(NamedTuple):
    """One parameter's elements, by what the first step did to them."""

    name: str
    dtype: torch.dtype
    size: int
    due: int  # those with a gradient, which the step moves in float32
    lost: int
    not_finite: int


class _Sequel(NamedTuple):
    """What further steps did: with the same gradients, and then with none."""

    travel: float  # of the weights whose first update was too small to round up
    decay: dict[str, float]  # of each kind of state, as a share


def location_of(factory: OptimizerFactory, caller: Location) -> Location:
    code = getattr(factory, "__code__", None)
    return Location(f"{code.co_filename}:{code.co_firstlineno}") if code and sites.is_users(code) else caller


@dataclass
class UpdateCheck:
    factory: OptimizerFactory
    location: Location
    threshold: float
    made: type = object  # the class of the last optimizer

    def judge(
        self, job: Job, mode: str, gradients: Mapping[str, Tensor], remark: Callable[[str], None]
    ) -> Anomaly | None:
        with self._ready(job, mode, gradients, widened=True) as (optimizer, parameters, halves):
            if optimizer is None:
                remark("The optimizer takes no step, since no parameter has a gradient.")
                return None
            before = {name: parameters[name].detach().to(dtype) for name, dtype in halves.items()}
            with _rejection_explained(), interruptible():
                optimizer.step()
                if not halves:
                    return None
                wanted = {name: parameters[name].detach().clone() for name in halves}
                exact = _sequel(optimizer, parameters, before, wanted)
        self.made = type(optimizer)
        site = Site(f"{self.made.__name__}.step", "", self.location, "backward")
        del optimizer, parameters
        with self._ready(job, mode, gradients, widened=False) as (optimizer, parameters, _):
            assert optimizer is not None
            try:
                with interruptible():
                    optimizer.step()
                    tallies = [self._count(x, parameters[x], before[x], wanted[x], optimizer) for x in wanted]
                    actual = _sequel(optimizer, parameters, before, wanted)
            except Exception as error:
                message = f"with half parameters it raises {failures.summary(error)}"
                return Anomaly("unsupported", site, message, _HINT, severity="error")
        # Rounding that is right on average, as stochastic rounding is, loses nothing.
        if exact.travel and actual.travel > exact.travel / 2:
            tallies = [each._replace(lost=0) for each in tallies]
        stuck = [key for key, share in actual.decay.items() if share < exact.decay.get(key, 0) / 2 > 0]
        return self._verdict(tallies, stuck, site)

    @contextmanager
    def _ready(
        self, job: Job, mode: str, gradients: Mapping[str, Tensor], widened: bool
    ) -> Iterator[tuple[torch.optim.Optimizer | None, dict[str, Tensor], dict[str, torch.dtype]]]:
        """Set up a step on copies. Yields the optimizer, the copies, and the dtypes of the half ones."""
        dtype = input_dtype(mode)
        with random_state_restored(), torch.inference_mode(False), job.state.working_copies(dtype) as copies:
            parameters = {name: each for name, each, _ in copies if each.requires_grad and each.is_leaf}
            halves = {}
            for name, parameter in parameters.items():
                if (gradient := gradients.get(f"the gradient of {name}")) is None:
                    continue
                # A copy, since the optimizer may change it.
                gradient = (gradient.float() / job.loss_scale).to(parameter.dtype)
                if parameter.dtype in HALF_DTYPES:
                    halves[name] = parameter.dtype
                    parameter.data = parameter.data.float() if widened else parameter.data
                parameter.grad = gradient.to(parameter.dtype)
            if all(parameter.grad is None for parameter in parameters.values()):
                yield None, {}, {}
                return
            with _rejection_explained(), interruptible():
                optimizer = self.factory(list(parameters.values()))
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
            arrives = (moved * update.sign()).sum() > (1 - self.threshold) * update.abs().sum()
            stores = [each[at].float() for each in _stores(optimizer, parameter)]
            if arrives or any(_remembers(each, wanted[at], update - moved) for each in stores):
                lost = 0
        return _Tally(name, after.dtype, after.numel(), int(due.sum()), lost, int((sound & ~finite).sum()))

    def _verdict(self, tallies: list[_Tally], stuck: list[str], site: Site) -> Anomaly | None:
        size, due = sum(each.size for each in tallies), sum(each.due for each in tallies)
        broken, lost = sum(each.not_finite for each in tallies), sum(each.lost for each in tallies)
        values = {"unchanged": lost / max(1, due), "not_finite": broken / max(1, size)}
        stalled = [
            each
            for each in tallies
            if each.lost >= max(1, self.threshold * each.due, min(_FEW, _STALLED * each.due))
        ]
        worst, faults = tallies[0], []
        if broken:
            worst = max(tallies, key=lambda each: each.not_finite)
            faults.append(
                f"one step makes {percent(values['not_finite'])} of the {size:,} {name_of(worst.dtype)} "
                "weights infinite or NaN, where a float32 step leaves them finite"
            )
        elif values["unchanged"] >= self.threshold:
            worst = max(tallies, key=lambda each: each.lost)
            faults.append(
                f"after one step, {percent(values['unchanged'])} of the {due:,} {name_of(worst.dtype)} "
                "weights that have a gradient are unchanged, since their updates are rounded away"
            )
        elif stalled:
            worst = max(stalled, key=lambda each: each.lost / each.due)
            faults.append(
                f"the {name_of(worst.dtype)} parameter {worst.name} loses {percent(worst.lost / worst.due)} "
                f"of its {worst.due:,} updates; {len(stalled)} of {len(tallies)} parameters barely learn"
            )
        if stuck and not broken:
            faults.append(f"the optimizer's {' and '.join(stuck)} cannot decay in {name_of(worst.dtype)}")
        site = site._replace(module=worst.name.rpartition(".")[0])
        return Anomaly("lost-update", site, "; ".join(faults), _HINT, values, "error") if faults else None


def _sequel(
    optimizer: torch.optim.Optimizer,
    parameters: dict[str, Tensor],
    before: dict[str, Tensor],
    wanted: dict[str, Tensor],
) -> _Sequel:
    count = sum(each.numel() for each in wanted.values())
    steps, travel = min(_MOST_STEPS, 1 + _ENOUGH_UPDATES // max(1, count)), 0.0
    for _ in range(steps - 1):
        optimizer.step()
    for name, start in before.items():
        forwards = (wanted[name] - start).sign_() * (wanted[name].to(start.dtype) == start)
        travel += forwards.mul_(parameters[name].detach().float() - start).nansum().item()
    # A sample of each tensor of state is enough, and costs no memory.
    states = [
        (str(key), value, _sample(value))
        for name in wanted
        for key, value in getattr(optimizer, "state", {}).get(parameters[name], {}).items()
        if isinstance(value, Tensor) and value.shape == wanted[name].shape and value.is_floating_point()
    ]
    for parameter in parameters.values():
        parameter.grad = None if parameter.grad is None else torch.zeros_like(parameter.grad)
    for _ in range(steps):
        optimizer.step()
    ratios: dict[str, list[Tensor]] = defaultdict(list)
    for key, value, earlier in states:
        ratios[key].append((_sample(value) / earlier)[earlier.abs() >= torch.finfo(value.dtype).tiny])
    return _Sequel(travel, {key: 1 - torch.cat(each).nanmean().item() for key, each in ratios.items()})


def _sample(values: Tensor) -> Tensor:
    return (
        values.detach()
        .flatten()[:: 1 + values.numel() // _ENOUGH_UPDATES]
        .to("cpu", torch.float32, copy=True)
    )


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
