"""The order of the runs for each input, and the report that they add up to."""

import dataclasses
import linecache
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

import torch

from .. import precision
from .._formats import HALF_DTYPES, name_of
from ..precision._names import SETTINGS, Settings
from .findings import PHASES, Anomaly, Finding, Location, Phase, Site
from .judging import failures
from .judging.updates import UpdateCheck
from .judging.verdict import Expected, Verdict, judge, prepare_reference
from .measures import distance
from .report import Excerpt, Layer, Operator, Outcome, OutOfRange, Report, Status
from .running.observer import Observer
from .running.reference import Baseline, Reference
from .running.runs import AS_IS, Job, Run, run
from .running.sites import Sites
from .running.state import tensors_in
from .tracing.tracer import Tracer

# Told, before each run, how many are done, how many there are, and the name of the next.
Progress = Callable[[int, int, str], object]

# An operator, its module, its line and its pass.
_Place = tuple[str, str, Location, Phase]

# A run can reveal a module that makes the next one get further.
_DISCOVERIES = 8
# float64 and float32 that differ by more than this did not compute the same thing.
_DISAGREEMENT = 0.1
# Lines of source kept on each side of a finding.
_CONTEXT = 2


class Session:
    def __init__(
        self,
        report: Report,
        modes: Sequence[str],
        caller: Location,
        is_ignored: Callable[[Finding], bool],
        progress: Progress | None = None,
        updates: UpdateCheck | None = None,
    ) -> None:
        self._report, self._modes, self._caller = report, modes, caller
        self._is_ignored, self._progress, self._updates = is_ignored, progress, updates
        self.order: dict[Site, None] = {}  # in which the reference first reached each site
        self._constants: list[Mapping[Location, list[torch.Tensor]]] = []  # for each input
        self._operators: dict[tuple[str, Location, Phase], Operator] = {}
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._layers: dict[tuple[str, Phase], Layer] = {}
        self._peaks: dict[_Place, float] = {}  # in the reference
        self._in_half: dict[_Place, bool] = {}  # in any mode that has half values
        self._done = self._total = 0
        report.outcomes = {mode: {phase: Outcome() for phase in PHASES} for mode in modes}

    def check(self, jobs: Sequence[Job]) -> Report:
        self._total = len(jobs) * (2 + len(self._modes))
        for position, job in enumerate(jobs):
            self._check_input(job, position)
            if self._report.failure is not None:
                break
        report = self._report
        for (*_, ignored), finding in sorted(self._findings.items(), key=lambda item: item[1].severity):
            (report.ignored if ignored else report.findings).append(finding)
        report.layers = list(self._layers.values())
        self._report_ranges()
        if not any(layer.module for layer in report.layers):
            report.operators = list(self._operators.values())
        places = [each.location for each in (*report.findings, *report.ignored)]
        report.sources = {
            place: excerpt
            for place in dict.fromkeys([*places, *(site.location for site in report.out_of_range)])
            if (excerpt := _excerpt(place))
        }
        return report

    def _report_ranges(self) -> None:
        wide = {place for place in self._peaks if not self._in_half.get(place, True)}
        for op, module, location, phase in wide:
            for row in (self._layers[module, phase], self._operators[op, location, phase]):
                row.largest_in_half = 0.0
        for place, peak in self._peaks.items():
            op, module, location, phase = place
            if formats := tuple(name_of(each) for each in HALF_DTYPES if peak > torch.finfo(each).max):
                self._report.out_of_range.append(OutOfRange(*place, peak, formats, place in wide))
            for row in (self._layers[module, phase], self._operators[op, location, phase]):
                if place not in wide and row.largest_in_half is not None:
                    row.largest_in_half = max(row.largest_in_half, peak)

    def overflows(self, job: Job, position: int, mode: str) -> list[Finding]:
        """A quick look at an input that was checked before: what overflows or raises, without a reference."""
        tracer = self._tracer(job, mode, self._constants[position])
        outcome = run(job, mode, tracer)
        tracer.shadows.clear()
        # An overflow that vanishes on one path may reach a result on another, as only a full check can tell.
        harmful = {(each.mode, each.op, each.location) for each in self._report.errors}
        anomalies = [
            each
            for each in tracer.anomalies
            if each.kind == "overflow"
            and (
                each.severity == "error"
                or (each.severity and (mode, each.site.op, each.site.location) in harmful)
            )
        ]
        if outcome.exception:
            anomalies.append(self._diagnose(job, mode, outcome, tracer))
        findings = (each.finding("error", mode, position) for each in anomalies)
        return [finding for finding in findings if not self._is_ignored(finding)]

    def _starting(self, name: str) -> None:
        if self._progress:
            self._progress(self._done, self._total, name)
        self._done += 1

    def _sites(self, job: Job) -> Sites:
        return Sites(job.state.paths, self._caller)

    def _remark(self, text: str) -> None:
        if text not in self._report.remarks:
            self._report.remarks.append(text)

    def _check_input(self, job: Job, position: int) -> None:
        self._starting("float32")
        expected, baseline = self._run_float32(job)
        if expected.exception and job.differentiates_all:
            # The target may not be differentiable in every input, such as a weight for each class.
            job = dataclasses.replace(job, differentiates_all=False)
            refusal = failures.summary(expected.exception)
            expected, baseline = self._run_float32(job)
            self._remark(f"The inputs' gradients are not checked, since asking for them raises {refusal}")
        if expected.exception:
            self._report.failure = "".join(traceback.format_exception(expected.exception))
            if expected.outputs is not None:
                self._report.failure += "Forward ran; backward=False checks it alone.\n"
            return
        if not expected.outputs:
            self._remark("No output is a floating-point value, so none is compared.")
        if job.backward and expected.gradients is None:
            self._remark("Backward is not checked, since no output has a gradient.")
        self._constants.append(baseline.constants)
        self._starting("float64")
        reference = self._choose_reference(job, expected, baseline)
        prepare_reference(reference.run.outputs or {})
        prepare_reference(reference.run.gradients or {})
        for mode in self._modes:
            self._starting(mode)
            self._check_mode(job, position, mode, reference, baseline)

    def _run_float32(self, job: Job) -> tuple[Run, Baseline]:
        for _ in range(_DISCOVERIES):
            # A model that is already cast may name its half dtype anywhere.
            lift = torch.float32 if _given_halves(job) else None
            baseline = Baseline(self._sites(job), lift, job.state)
            with baseline.discovering():
                outcome = run(job, "float32", baseline)
            if not baseline.add_discoveries():
                break
        return outcome, baseline

    def _choose_reference(self, job: Job, in_float32: Run, baseline: Baseline) -> Expected:
        had_gradients, in_float32.gradients = in_float32.gradients is not None, None  # to save their memory
        observer = Reference(self._sites(job), torch.float64)
        outcome = run(job, "float64", observer)
        if outcome.exception:
            reason = f"in float64 it raises {failures.summary(outcome.exception)}"
        elif baseline.may_read_bits and not _agree(outcome, in_float32):
            reason = "its results in float64 are unrelated to those in float32"
        else:
            self._add_ranges(observer)
            return Expected(outcome)
        self._report.reference = "float32"
        self._remark(f"The reference is float32, since {reason}")
        self._add_ranges(baseline)
        again = self._run_float32(job)[0] if had_gradients else in_float32
        return Expected(again, "float32", assumes_float32=outcome.exception is None)

    def _add_ranges(self, observer: Reference) -> None:
        for site, (least, greatest) in observer.extents.items():
            layer = self._layer(site.module, site.phase)
            if site not in self.order:  # a module's place is that of its last operator, as its error is
                self.order[site] = None
                self._layers[site.module, site.phase] = self._layers.pop((site.module, site.phase))
            key = site.op, site.location, site.phase
            for row in (layer, self._operators.setdefault(key, Operator(*key))):
                row.smallest, row.largest = min(row.smallest, least), max(row.largest, greatest)
            self._peaks[_place(site)] = max(greatest, self._peaks.get(_place(site), 0.0))

    def _layer(self, module: str, phase: Phase) -> Layer:
        return self._layers.setdefault((module, phase), Layer(module, phase))

    def _tracer(self, job: Job, mode: str, constants: Mapping[Location, list[torch.Tensor]]) -> Tracer:
        if mode in (AS_IS, "ieee"):
            # The tracer widens this if it meets bfloat16.
            settings, eps = Settings(), torch.finfo(torch.float16).eps
        else:
            settings, eps = SETTINGS[mode], precision.mode(mode).eps
        return Tracer(self._sites(job), settings, eps, self._report.thresholds, constants)

    def _diagnose(self, job: Job, mode: str, outcome: Run, tracer: Tracer) -> Anomaly:
        assert outcome.exception is not None
        anomaly = tracer.reinterpreted or failures.diagnose(
            outcome.exception, tracer, lambda watch: run(job, mode, Observer(self._sites(job)), watch)
        )
        outcome.exception = tracer.refused = None  # their frames hold the run's tensors in a cycle
        return anomaly

    def _check_mode(self, job: Job, position: int, mode: str, expected: Expected, baseline: Baseline) -> None:
        tracer = self._tracer(job, mode, baseline.constants)
        outcome = run(job, mode, tracer)
        verdict = judge(outcome, expected, tracer)
        tracer.shadows.clear()
        if outcome.exception:
            anomaly = self._diagnose(job, mode, outcome, tracer)
            verdict.anomalies[anomaly] = "error"
            verdict.harmed["forward" if outcome.outputs is None else "backward"] = {anomaly}
        updates, gradients = self._updates, outcome.gradients
        if updates and gradients is not None and (lost := updates.judge(job, mode, gradients, self._remark)):
            verdict.anomalies[lost] = lost.severity or "error"
        for (module, phase), error in tracer.errors.items():
            errors = self._layer(module, phase).errors
            errors[mode] = max(error, errors.get(mode, 0))
        for site, error in tracer.site_errors.items():
            if operator := self._operators.get((site.op, site.location, site.phase)):
                operator.errors[mode] = max(error, operator.errors.get(mode, 0))
        if any(tracer.in_half.values()):
            for site, in_half in tracer.in_half.items():
                self._in_half[_place(site)] = in_half or self._in_half.get(_place(site), False)
        self._record(verdict, mode, position)

    def _record(self, verdict: Verdict, mode: str, position: int) -> None:
        findings: dict[Anomaly, Finding] = {
            **{each: each.finding(severity, mode, position) for each, severity in verdict.anomalies.items()},
            **{each: each.finding("note", mode, position, drift=True) for each in verdict.drift},
        }
        statuses: dict[Phase, list[Status]] = {phase: ["ok"] for phase in verdict.harmed}
        for anomaly, finding in findings.items():
            ignored = self._is_ignored(finding)
            first = self._findings.setdefault(key := (mode, finding.cause, ignored), finding)
            if finding.module not in first.modules:
                self._findings[key] = dataclasses.replace(first, modules=(*first.modules, finding.module))
            for phase, harmed in verdict.harmed.items():
                if not ignored and (phase == finding.phase or anomaly in harmed):
                    statuses[phase].append(finding.severity)
        for phase, reached in statuses.items():
            outcome = self._report.outcomes[mode][phase]
            raised = phase not in verdict.errors or (outcome.status != "skipped" and outcome.error is None)
            outcome.error = None if raised else max(verdict.errors[phase], outcome.error or 0.0)
            outcome.status = max(outcome.status, *reached, key=get_args(Status).index)


def _place(site: Site) -> _Place:
    return site.op, site.module, site.location, site.phase


def _excerpt(place: Location) -> Excerpt | None:
    lines = linecache.getlines(place.file)
    if not 1 <= place.line <= len(lines):
        return None
    first = max(1, place.line - _CONTEXT)
    return Excerpt(first, tuple(line.rstrip() for line in lines[first - 1 : place.line + _CONTEXT]))


def _given_halves(job: Job) -> bool:
    dtypes = job.state.dtypes() | {tensor.dtype for tensor in tensors_in((job.args, job.kwargs)).values()}
    return not dtypes.isdisjoint(HALF_DTYPES)


def _agree(wide: Run, narrow: Run) -> bool:
    ours, theirs = wide.outputs or {}, narrow.outputs or {}
    return ours.keys() == theirs.keys() and all(
        ours[name].shape == each.shape
        and (not each.numel() or distance(ours[name], each).error < _DISAGREEMENT)
        for name, each in theirs.items()
    )
