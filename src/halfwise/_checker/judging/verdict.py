"""A mode's results against the reference's: which anomalies did harm, and what is only drift."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from ..findings import Anomaly, Phase, Severity, Site, grouped, percent
from ..measures import Distance, combined, damaged_row, distance, is_sentinel, share_unlike
from ..running.runs import Run
from ..tracing.causes import UNRELATED
from ..tracing.tracer import Tracer

# A true value this far below its error is the reference's own rounding noise, so the value is really zero.
_NOISE = {"float64": 2.0**-23, "float32": 2.0**-9}


class Expected(NamedTuple):
    run: Run
    dtype: str = "float64"
    assumes_float32: bool = False  # whether the target's results in float64 were unrelated


class Verdict:
    """Which of the anomalies in a mode's run are reported, and how far its results are from the reference."""

    def __init__(self, run: Run, expected: Expected, tracer: Tracer) -> None:
        self.anomalies: dict[Anomaly, Severity] = {}
        self.drift: list[Anomaly] = []
        self.errors: dict[Phase, float] = {}  # of the passes that finished
        self.harmed: dict[Phase, set[Anomaly]] = {}  # what harmed each pass
        self._expected, self._tracer = expected, tracer
        if run.outputs is not None and expected.run.outputs is not None:
            self._judge_pass("forward", run.outputs, expected.run.outputs)
            ours, theirs = run.decisions, expected.run.decisions
            if any(share_unlike(ours[x], theirs[x]) >= tracer.limits.severe for x in ours if x in theirs):
                self.harmed["forward"] |= tracer.misleading
        if run.gradients is not None and expected.run.gradients is not None:
            self._judge_pass("backward", run.gradients, expected.run.gradients)
        harmful = tracer.escaped.union(*self.harmed.values())
        for each in _worst_first([*tracer.anomalies, *sorted(harmful - tracer.anomalies.keys(), key=_place)]):
            if severity := "error" if each in harmful else each.severity:
                self.anomalies[each] = severity
        # A line that fails in forward usually fails the same way in its derivative, and one fix cures both.
        errors = [anomaly for anomaly, severity in self.anomalies.items() if severity == "error"]
        in_forward = {_place(anomaly): anomaly for anomaly in errors if anomaly.site.phase == "forward"}
        for anomaly in errors:
            if anomaly.site.phase == "backward" and (earlier := in_forward.get(_place(anomaly))):
                del self.anomalies[anomaly]
                self.harmed.get("backward", set()).add(earlier)

    def _judge_pass(self, phase: Phase, results: dict[str, Tensor], true: dict[str, Tensor]) -> None:
        tracer, limits = self._tracer, self._tracer.limits
        shared = [name for name in results if name in true and results[name].numel()]
        # Shapes can depend on the values, as after a threshold.
        reshaped = [name for name in shared if results[name].shape != true[name].shape]
        gaps = {name: distance(results[name], true[name]) for name in shared if name not in reshaped}
        gaps = {name: gap for name, gap in gaps.items() if not self._is_zero(gap, results[name], true[name])}
        harmed = self.harmed[phase] = _harmful(results, true, gaps, tracer)
        # Gradients are one vector to an optimizer. Outputs each have a scale of their own.
        worst = max((gap.error for gap in gaps.values()), default=0.0)
        self.errors[phase] = error = combined(list(gaps.values())).error if phase == "backward" else worst
        if phase == "forward" and not harmed and (error >= limits.severe or reshaped):
            harmed |= tracer.misleading
        errors = {each for each in tracer.anomalies if each.severity == "error"}.union(*self.harmed.values())
        last = tracer.last.get(phase, tracer.sites.last)
        if tracer.reinterpreted and (reshaped or error >= UNRELATED):
            self.harmed[phase] = {tracer.reinterpreted}
        elif errors:
            if error >= limits.severe and not harmed:
                harmed |= errors
        elif error >= limits.severe and self._expected.assumes_float32 and tracer.first_opaque:
            message = "the results in this mode and in float64 are unrelated to those in float32"
            hint = "it assumes float32 data; cast its inputs, as hw.amp.autocast_function(torch.float32) does"
            harmed.add(Anomaly("unsupported", tracer.first_opaque, message, hint))
        elif error == math.inf:
            harmed.add(tracer.first_nan or _unexplained_nan(last, gaps))
        elif error >= limits.severe:
            self.drift.append(_drift(tracer, phase, error, last))
        elif reshaped:
            ours, theirs = (tuple(each[reshaped[0]].shape) for each in (results, true))
            shapes = f"{reshaped[0]} has the shape {ours} and the reference's has {theirs}"
            hint = "none is needed if the shape depends on values near a threshold"
            self.drift.append(Anomaly("precision", last, f"{shapes}, so it is not compared", hint))

    def _is_zero(self, gap: Distance, result: Tensor, true: Tensor) -> bool:
        """Whether the true values are zero but for rounding, so that a relative error means nothing."""
        if gap.broken or gap.error < UNRELATED:
            return False
        if self._expected.dtype == "float32":  # whose noise is large, so a very wrong result could pass
            history = self._tracer.shadows.history(result)
            cancelled = history is not None and any(anomaly.amplifies for anomaly in history.blame)
            return cancelled and gap.size <= _NOISE["float32"] * gap.difference
        # A half result may be exactly zero, and then only its shadow shows the size of the noise.
        shadow = self._tracer.shadows.values(result)
        noise = gap if shadow is None else distance(shadow, true)
        if gap.size and noise.error < UNRELATED:
            return False
        return gap.size <= _NOISE["float64"] * max(gap.difference, noise.difference)


def _place(anomaly: Anomaly) -> tuple[str, ...]:
    kind = "range" if anomaly.kind in ("overflow", "underflow") else anomaly.kind
    return kind, anomaly.site.module, anomaly.site.location


def _worst_first(anomalies: list[Anomaly]) -> list[Anomaly]:
    """Sort each line's anomalies by how far they exceed their bound, since only the first is reported."""
    lines = grouped(anomalies, lambda each: (each.kind, each.site.phase, each.site.op, each.site.location))

    def excess(anomaly: Anomaly) -> float:
        return anomaly.values.get("error", 0) / anomaly.values.get("bound", math.inf)

    return [each for line in lines for each in sorted(line, key=excess, reverse=True)]


def _harmful(
    results: dict[str, Tensor], true: dict[str, Tensor], gaps: dict[str, Distance], tracer: Tracer
) -> set[Anomaly]:
    """The anomalies that are to blame for a visible error in some result."""
    sizes = [gap.size / math.sqrt(results[name].numel()) for name, gap in gaps.items()]
    typical, limits = statistics.median(sizes or [0]), tracer.limits
    harmful = set()
    for name, gap in gaps.items():
        history = tracer.shadows.history(result := results[name])
        if history is None or not history.blame:
            continue
        if gap.error < limits.visible and not damaged_row(result, true[name], gap, limits.severe):
            continue
        stands_out = gap.difference >= limits.severe * typical * math.sqrt(result.numel())
        for anomaly in history.blame:
            # Any derivative cancels where it is nearly zero. In PyTorch's own formulas, that is only drift.
            cancels_in_backward = anomaly.amplifies and anomaly.site.phase == "backward"
            if gap.broken or not cancels_in_backward or (anomaly.site.inside and stands_out):
                harmful.add(anomaly)
    return harmful


def _unexplained_nan(last: Site, gaps: dict[str, Distance]) -> Anomaly:
    name = next(name for name, gap in gaps.items() if gap.broken)
    message = f"{name} is not finite where the reference's is, and no operator is seen to cause that"
    hint = "look for code that depends on the dtype, or that computes outside PyTorch"
    return Anomaly("nan", last, message, hint)


def _drift(tracer: Tracer, phase: Phase, error: float, last: Site) -> Anomaly:
    what = "outputs" if phase == "forward" else "gradients"
    message = f"the {what} are {percent(error)} from the reference, with no single cause"
    if site := tracer.first_severe.get(phase):
        message += f"; the error first passes {percent(tracer.limits.severe)} here"
    hint = "none is needed if the task's own metric holds; rounding accumulates, and flips ReLUs and maxima"
    return Anomaly("precision", site or last, message, hint, {"error": error})


def prepare_reference(results: dict[str, Tensor]) -> None:
    """Make a mask's `finfo.min` the infinity that it stands for, and keep large tensors in float32.

    That is exact enough to measure a half result by, where it has the range.
    """
    facts = torch.finfo(torch.float32)
    for name, values in results.items():
        peak = max(abs(end.item()) for end in values.aminmax()) if values.numel() else 0
        if not peak < torch.finfo(torch.float16).max:
            results[name] = values.where(~is_sentinel(values.double().abs()), values * math.inf)
        elif values.numel() > 1024 and peak > facts.tiny**0.5:
            results[name] = values.float()
