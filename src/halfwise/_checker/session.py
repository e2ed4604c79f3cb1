"""The order of the runs for each input, and the report that they add up to."""

import dataclasses
import linecache
import traceback
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch

from .._formats import HALF_DTYPES, name_of
from .findings import PHASES, Finding, Location, Phase, Site
from .judging import failures
from .judging.comparing import Expected, as_reference
from .judging.modes import ModeJudge
from .judging.updates import UpdateCheck
from .judging.verdict import Sample, Verdict
from .measures import distance
from .report import Excerpt, Layer, Operator, Outcome, OutOfRange, Report, Status
from .running import memory
from .running.backward import Keep
from .running.observer import Observer
from .running.reference import Baseline, Constants, Reference
from .running.runs import Job, Run, run
from .running.state import copy_nested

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
        self.functions: dict[Location, Any] = {}  # the custom function that each line calls
        self._operators: dict[tuple[str, Location, Phase], Operator] = {}
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._layers: dict[tuple[str, Phase], Layer] = {}
        self._peaks: dict[_Place, float] = {}  # in the reference
        self._in_half: dict[_Place, bool] = {}  # in any mode that has half values
        self._done = self._total = 0
        self.report.outcomes = {mode: {phase: Outcome() for phase in PHASES} for mode in self.modes}

    def for_modes(self, modes: Sequence[str]) -> "Session":
        """A quiet session with the same options, for a re-check."""
        report = Report(self.report.target, self.report.thresholds)
        return dataclasses.replace(self, report=report, modes=modes, progress=None)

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
        if "leaf Variable" in str(expected.exception):  # the target writes an input that requires a gradient
            expected, baseline = self._run_float32(job := dataclasses.replace(job, keeps_leaves=False))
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
        if not (expected.outputs or expected.decisions):
            self._remark("No output is a number, so none is compared.")
        if job.backward and expected.gradients is None:
            self._remark("Backward is not checked, since no output has a gradient.")
        self.constants.append(baseline.constants)
        self.functions |= baseline.sites.functions
        memory.require(
            job.state, job.tensors(), baseline.activation_bytes, job.backward, self.updates is not None
        )
        self._starting("float64")
        reference = self._choose_reference(job, expected, baseline)
        reference.run.outputs = {
            name: as_reference(name, x) for name, x in (reference.run.outputs or {}).items()
        }
        judge = ModeJudge(reference, baseline, self.report.thresholds, self.updates, self._remark)
        damaged = {mode: self._check_mode(job, position, mode, judge) for mode in self.modes}
        del reference, judge
        for mode, sample in damaged.items():
            if sample and sample.batch > 1:
                self._check_alone(job, position, mode, sample)

    def _check_alone(self, job: Job, position: int, mode: str, sample: Sample) -> None:
        """Look for the cause in one sample by itself, where the rest of the batch cannot average it away."""

        def cut(path: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach()[sample.index][None] if tensor.shape[:1] == (sample.batch,) else tensor

        args, kwargs = copy_nested((job.args, job.kwargs), cut)
        alone = dataclasses.replace(job, args=args, kwargs=kwargs, backward=False, loss_fn=None)
        output = (run(alone, "float32", Observer(job.sites())).outputs or {}).get(sample.output)
        if output is None or output.shape != (1, *sample.true.shape):
            return
        if distance(output[0], sample.true).error > _DISAGREEMENT**3:  # the samples are not independent
            return
        errors = dataclasses.replace(self.for_modes([mode]), updates=None).check([alone]).errors
        for each in errors:
            finding = dataclasses.replace(
                each, message=f"for sample {sample.index}, {each.message}", input=position
            )
            self._findings.setdefault((mode, finding.cause, False), finding)
            self._findings.pop((mode, ("precision", "note", "forward"), False), None)  # which had no cause
            self.report.outcomes[mode]["forward"].status = "error"

    def _run_float32(self, job: Job, keep: Keep | None = None) -> tuple[Run, Baseline]:
        for _ in range(_DISCOVERIES):
            memory.require(job.state, job.tensors(), 0, job.backward, self.updates is not None)
            # A model that is already cast may name its half dtype anywhere.
            baseline = Baseline(job.sites(), torch.float32 if job.halves() else None, job.state)
            with baseline.discovering():
                outcome = run(job, "float32", baseline, keep)
            if not baseline.add_discoveries():
                break
        return outcome, baseline

    def _choose_reference(self, job: Job, in_float32: Run, baseline: Baseline) -> Expected:
        observer = Reference(job.sites(), torch.float64)
        outcome = run(job, "float64", observer, as_reference)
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
        again = in_float32 if in_float32.gradients is None else self._run_float32(job, as_reference)[0]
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

    def _check_mode(self, job: Job, position: int, mode: str, judge: ModeJudge) -> Sample | None:
        self._starting(mode)
        tracer, verdict = judge.check(job, mode)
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
        return verdict.damaged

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
