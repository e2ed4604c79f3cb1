"""The order of the runs for each input, and the report that they add up to."""

import dataclasses
import linecache
import traceback
from collections.abc import Callable, Sequence
from typing import get_args

import torch

from .._formats import HALF_DTYPES, name_of
from .findings import PHASES, Finding, Location, Phase, Site
from .judging import failures
from .judging.updates import UpdateCheck
from .judging.verdict import Expected, Verdict, prepare_reference
from .measures import distance
from .report import Excerpt, Layer, Operator, Outcome, OutOfRange, Report, Status
from .running.reference import Baseline, Constants, Reference
from .running.runs import Job, Run, run
from .tracing.tracer import Tracer

# Told, before each run, how many are done, how many there are, and the name of the next.
Progress = Callable[[int, int, str], object]

# The first four fields of a `Site`: an operator, its module, its line and its pass.
_Place = tuple[str, str, Location, Phase]

# A run can reveal a module that makes the next one get further.
_DISCOVERIES = 8
# float64 and float32 that differ by more than this did not compute the same thing.
_DISAGREEMENT = 0.1
# Lines of source kept on each side of a finding.
_CONTEXT = 2


@dataclasses.dataclass
class Session:
    """Fills in `report`. For each input, it runs the target in float32, in float64 and then in each mode."""

    report: Report
    modes: Sequence[str]
    is_ignored: Callable[[Finding], bool]
    progress: Progress | None
    updates: UpdateCheck | None

    def __post_init__(self) -> None:
        self.order: dict[Site, None] = {}  # in which the reference first reached each site
        self.constants: list[Constants] = []  # for each input
        self._operators: dict[tuple[str, Location, Phase], Operator] = {}
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._layers: dict[tuple[str, Phase], Layer] = {}
        self._peaks: dict[_Place, float] = {}  # in the reference
        self._in_half: dict[_Place, bool] = {}  # in any mode that has half values
        self._done = self._total = 0
        self.report.outcomes = {mode: {phase: Outcome() for phase in PHASES} for mode in self.modes}

    def check(self, jobs: Sequence[Job]) -> Report:
        self._total = len(jobs) * (2 + len(self.modes))
        for position, job in enumerate(jobs):
            self._check_input(job, position)
            if self.report.failure is not None:
                break
        report = self.report
        for (*_, ignored), finding in sorted(self._findings.items(), key=lambda item: item[1].severity):
            (report.ignored if ignored else report.findings).append(finding)
        report.layers = list(self._layers.values())
        self._report_ranges()
        if not any(layer.module for layer in report.layers):
            report.operators = list(self._operators.values())
        located: list[Finding | OutOfRange] = [*report.findings, *report.ignored, *report.out_of_range]
        report.sources = {each.location: found for each in located if (found := _excerpt(each.location))}
        return report

    def _report_ranges(self) -> None:
        wide = {place for place in self._peaks if not self._in_half.get(place, True)}
        for op, module, location, phase in wide:
            for row in (self._layers[module, phase], self._operators[op, location, phase]):
                row.largest_in_half = 0.0
        for place, peak in self._peaks.items():
            op, module, location, phase = place
            if formats := tuple(name_of(each) for each in HALF_DTYPES if peak > torch.finfo(each).max):
                self.report.out_of_range.append(OutOfRange(*place, peak, formats, place in wide))
            for row in (self._layers[module, phase], self._operators[op, location, phase]):
                if place not in wide and row.largest_in_half is not None:
                    row.largest_in_half = max(row.largest_in_half, peak)

    def _starting(self, name: str) -> None:
        if self.progress:
            self.progress(self._done, self._total, name)
        self._done += 1

    def _remark(self, text: str) -> None:
        if text not in self.report.remarks:
            self.report.remarks.append(text)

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
            self.report.failure = "".join(traceback.format_exception(expected.exception))
            if expected.outputs is not None:
                self.report.failure += "Forward ran; backward=False checks it alone.\n"
            return
        if not expected.outputs:
            self._remark("No output is a floating-point value, so none is compared.")
        if job.backward and expected.gradients is None:
            self._remark("Backward is not checked, since no output has a gradient.")
        self.constants.append(baseline.constants)
        self._starting("float64")
        reference = self._choose_reference(job, expected, baseline)
        prepare_reference(reference.run.outputs or {})
        prepare_reference(reference.run.gradients or {})
        for mode in self.modes:
            self._starting(mode)
            self._check_mode(job, position, mode, reference, baseline)

    def _run_float32(self, job: Job) -> tuple[Run, Baseline]:
        for _ in range(_DISCOVERIES):
            # A model that is already cast may name its half dtype anywhere.
            dtypes = job.state.dtypes() | {tensor.dtype for tensor in job.tensors()}
            lift = None if dtypes.isdisjoint(HALF_DTYPES) else torch.float32
            baseline = Baseline(job.sites(), lift, job.state)
            with baseline.discovering():
                outcome = run(job, "float32", baseline)
            if not baseline.add_discoveries():
                break
        return outcome, baseline

    def _choose_reference(self, job: Job, in_float32: Run, baseline: Baseline) -> Expected:
        had_gradients, in_float32.gradients = in_float32.gradients is not None, None  # to save their memory
        observer = Reference(job.sites(), torch.float64)
        outcome = run(job, "float64", observer)
        if outcome.exception:
            reason = f"in float64 it raises {failures.summary(outcome.exception)}"
        elif baseline.may_read_bits and not _agree(outcome, in_float32):
            reason = "its results in float64 are unrelated to those in float32"
        else:
            self._add_ranges(observer)
            return Expected(outcome)
        self.report.reference = "float32"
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
            self._peaks[site[:4]] = max(greatest, self._peaks.get(site[:4], 0.0))

    def _layer(self, module: str, phase: Phase) -> Layer:
        return self._layers.setdefault((module, phase), Layer(module, phase))

    def _check_mode(self, job: Job, position: int, mode: str, expected: Expected, baseline: Baseline) -> None:
        tracer = Tracer(job.sites(), mode, self.report.thresholds, baseline.constants)
        outcome = run(job, mode, tracer)
        verdict = Verdict(outcome, expected, tracer)
        tracer.shadows.clear()
        if outcome.exception:
            anomaly = failures.diagnose(job, outcome, tracer)
            verdict.anomalies[anomaly] = "error"
            verdict.harmed["forward" if outcome.outputs is None else "backward"] = {anomaly}
        updates, gradients = self.updates, outcome.gradients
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
                self._in_half[site[:4]] = in_half or self._in_half.get(site[:4], False)
        self._record(verdict, mode, position)

    def _record(self, verdict: Verdict, mode: str, position: int) -> None:
        findings = {each: each.finding(level, mode, position) for each, level in verdict.anomalies.items()}
        findings |= {each: each.finding("note", mode, position, drift=True) for each in verdict.drift}
        statuses: dict[Phase, list[Status]] = {phase: ["ok"] for phase in verdict.harmed}
        for anomaly, finding in findings.items():
            ignored = self.is_ignored(finding)
            first = self._findings.setdefault(key := (mode, finding.cause, ignored), finding)
            if finding.module not in first.modules:
                self._findings[key] = dataclasses.replace(first, modules=(*first.modules, finding.module))
            for phase, harmed in verdict.harmed.items():
                if not ignored and (phase == finding.phase or anomaly in harmed):
                    statuses[phase].append(finding.severity)
        for phase, reached in statuses.items():
            outcome = self.report.outcomes[mode][phase]
            raised = phase not in verdict.errors or (outcome.status != "skipped" and outcome.error is None)
            outcome.error = None if raised else max(verdict.errors[phase], outcome.error or 0.0)
            outcome.status = max(outcome.status, *reached, key=get_args(Status).index)


def _excerpt(place: Location) -> Excerpt | None:
    lines = linecache.getlines(place.file)
    if not 1 <= place.line <= len(lines):
        return None
    first = max(1, place.line - _CONTEXT)
    return Excerpt(first, tuple(line.rstrip() for line in lines[first - 1 : place.line + _CONTEXT]))


def _agree(wide: Run, narrow: Run) -> bool:
    ours, theirs = wide.outputs or {}, narrow.outputs or {}
    return ours.keys() == theirs.keys() and all(
        ours[name].shape == each.shape
        and (not each.numel() or distance(ours[name], each).error < _DISAGREEMENT)
        for name, each in theirs.items()
    )
