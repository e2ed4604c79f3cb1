"""A mode's results against the reference's: which anomalies did harm, and what is only drift."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from ..findings import Anomaly, Phase, Severity, Site, grouped, percent
from ..measures import combined, share_unlike
from ..running.runs import Run
from ..tracing import signals
from ..tracing.causes import UNRELATED
from ..tracing.tracer import Tracer
from .comparing import Comparison, Expected, compare


class Sample(NamedTuple):
    """One place in a batch, at which an output is far off."""

    output: str
    index: int  # type: ignore[assignment]
    batch: int
    true: Tensor


class Verdict:
    """Which of the anomalies in a mode's run are reported, and how far its results are from the reference."""

    def __init__(self, expected: Expected, tracer: Tracer) -> None:
        self.anomalies: dict[Anomaly, Severity] = {}
        self.drift: list[Anomaly] = []
        self.errors: dict[Phase, float] = {}  # of the passes that finished
        self.harmed: dict[Phase, set[Anomaly]] = {}  # what harmed each pass
        self.compared: dict[Phase, dict[str, Comparison]] = {"forward": {}, "backward": {}}
        self.changed = 0.0  # the share of the integer outputs
        self.damaged: Sample | None = None  # for no known cause
        self._expected, self._tracer = expected, tracer

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        self._add("backward", name, gradient, (self._expected.run.gradients or {}).get(name))

    def _add(self, phase: Phase, name: str, result: Tensor, true: Tensor | None) -> None:
        if true is not None and result.numel():
            self.compared[phase][name] = compare(result, true, self._expected.dtype, self._tracer)

    def judge(self, run: Run) -> None:
        tracer, expected = self._tracer, self._expected.run
        if run.outputs is not None and expected.outputs is not None:
            for name, output in run.outputs.items():
                self._add("forward", name, output, expected.outputs.get(name))
            self._judge_pass("forward")
            self._judge_decisions(run)
            if not self.harmed["forward"]:
                self._judge_signals(run.outputs, expected.outputs)
        if expected.gradients is not None and not run.exception:
            self._judge_pass("backward")
            self._judge_missing(run.gradients or {}, expected.gradients)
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

    def _judge_pass(self, phase: Phase) -> None:
        tracer, limits = self._tracer, self._tracer.limits
        # Shapes can depend on the values, as after a threshold.
        reshaped = [
            (name, each) for name, each in self.compared[phase].items() if each.shape != each.true_shape
        ]
        judged = {name: each for name, each in self.compared[phase].items() if each.counts}
        harmed = self.harmed[phase] = _harmful(list(judged.values()), tracer)
        self.errors[phase] = error = overall_error(phase, list(judged.values()))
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
            harmed.add(tracer.first_nan or _unexplained_nan(last, judged))
        elif error >= limits.severe:
            if leap := _main_leap(phase, list(judged.values())):
                harmed.add(leap)
            else:
                self.drift.append(_drift(tracer, phase, error, last))
        elif reshaped:
            name, each = reshaped[0]
            shapes = f"{name} has the shape {each.shape} and the reference's has {each.true_shape}"
            hint = "none is needed if the shape depends on values near a threshold"
            self.drift.append(Anomaly("precision", last, f"{shapes}, so it is not compared", hint))

    def _judge_decisions(self, run: Run) -> None:
        """Integers that differ are an error only if some operator changed more than near-ties."""
        tracer, self.changed = self._tracer, share_changed(run, self._expected.run)
        # Any other cause has only been passed on to some decision, which may have been a near-tie.
        causes = {
            x for x in tracer.misleading if x not in tracer.anomalies or self.changed >= tracer.limits.severe
        }
        if causes and self.changed:
            self.harmed["forward"] |= causes
            self.errors["forward"] = max(self.changed, self.errors["forward"])

    def _judge_signals(self, outputs: dict[str, Tensor], true: dict[str, Tensor]) -> None:
        """What the outputs' norms hide."""
        limits = self._tracer.limits
        notes: list[Anomaly] = []
        for name, each in self.compared["forward"].items():
            history, output = each.history, outputs[name]
            if history is None or not each.counts or each.gap.broken:
                continue
            site = history.rounded_at or self._tracer.sites.last
            found = list(
                filter(None, (history.lost_signal, signals.ties(history, site, name, output, true[name])))
            )
            self.harmed["forward"].update([anomaly for anomaly in found if anomaly.severity is None][:1])
            notes += found
            if row := signals.damaged_at_its_own_scale(output, true[name], each.gap, limits):
                message = (
                    f"{name} is {percent(row.error)} off {row}, and {percent(each.gap.error)} as a whole"
                )
                hint = "look at that row's inputs; none is needed if a near-tie, as in a router, explains it"
                notes.append(Anomaly("precision", site, message, hint, {"error": row.error}))
                sample = Sample(name, row.position[0], len(output), true[name][row.position[0]].clone())
                self.damaged = self.damaged or sample
        if not self.drift and not self.harmed["forward"]:
            self.drift += notes[:1]

    def _judge_missing(self, found: dict[str, object], true: dict[str, Tensor]) -> None:
        """A branch that a near-tie turned off may take a gradient with it, so this needs a sound forward."""
        missing = [name for name in true if name not in found and true[name].count_nonzero()]
        if missing and not self.drift and not self._tracer.has_flipped:
            message = (
                f"{missing[0]} is missing, as are {len(missing) - 1} others, though the reference has it"
            )
            hint = "look for a cast through .data or under no_grad, and for code that depends on the dtype"
            site = self._tracer.last.get("forward", self._tracer.sites.last)._replace(phase="backward")
            self.harmed["backward"].add(Anomaly("precision", site, message, hint, {"count": len(missing)}))


def share_changed(run: Run, expected: Run) -> float:
    """Of the worst integer or boolean output."""
    pairs = (
        (value, expected.decisions[name])
        for name, value in run.decisions.items()
        if name in expected.decisions
    )
    return max((share_unlike(*map(torch.as_tensor, pair)) for pair in pairs), default=0.0)


def overall_error(phase: Phase, results: list[Comparison]) -> float:
    """Gradients are one vector to an optimizer. Outputs each have a scale of their own."""
    gaps = [each.gap for each in results]
    return combined(gaps).error if phase == "backward" else max((gap.error for gap in gaps), default=0.0)


def _main_leap(phase: Phase, results: list[Comparison]) -> Anomaly | None:
    """The one operator that accounts for most of the error, if there is one."""
    leaps = {each.history.leap for each in results if each.history and each.history.leap}
    for leap in leaps:
        others = [
            each._replace(gap=each.gap._replace(difference=0))
            if each.history and each.history.leap is leap
            else each
            for each in results
        ]
        if 2 * overall_error(phase, others) < overall_error(phase, results):
            return leap
    return None


def _place(anomaly: Anomaly) -> tuple[str, ...]:
    kind = "range" if anomaly.kind in ("overflow", "underflow") else anomaly.kind
    return kind, anomaly.site.module, anomaly.site.location


def _worst_first(anomalies: list[Anomaly]) -> list[Anomaly]:
    """Sort each line's anomalies by how far they exceed their bound, since only the first is reported."""
    lines = grouped(anomalies, lambda each: (each.kind, each.site.phase, each.site.op, each.site.location))

    def excess(anomaly: Anomaly) -> float:
        return anomaly.values.get("error", 0) / anomaly.values.get("bound", math.inf)

    return [each for line in lines for each in sorted(line, key=excess, reverse=True)]


def _harmful(results: list[Comparison], tracer: Tracer) -> set[Anomaly]:
    """The anomalies that are to blame for a visible error in some result."""
    sizes = [each.gap.size / math.sqrt(math.prod(each.shape)) for each in results]
    typical, limits = statistics.median(sizes or [0]), tracer.limits
    harmful = set()
    for each in results:
        gap = each.gap
        stands_out = gap.difference >= limits.severe * typical * math.sqrt(math.prod(each.shape))
        for anomaly in each.history.blame if each.history and each.shows_blame else ():
            # Any derivative cancels where it is nearly zero. In PyTorch's own formulas, that is only drift.
            cancels_in_backward = anomaly.amplifies and anomaly.site.phase == "backward"
            if gap.broken or not cancels_in_backward or (anomaly.site.inside and stands_out):
                harmful.add(anomaly)
    return harmful


def _unexplained_nan(last: Site, results: dict[str, Comparison]) -> Anomaly:
    name = next(name for name, each in results.items() if each.gap.broken)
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
