"""One mode's runs: the traced ones, the compiled one and the optimizer's."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from ..findings import Anomaly
from ..running.reference import Baseline
from ..running.runs import Job, Run, run
from ..thresholds import Thresholds
from ..tracing.tracer import Tracer
from . import compiled, failures
from .comparing import Expected
from .updates import UpdateCheck
from .verdict import Verdict

# Each call that refuses half takes one more run to get past.
_DETOURS = 32
# No compiler follows their emulation.
_REDUCED_PRODUCTS = ("bf32", "tf32")


@dataclasses.dataclass
class ModeJudge:
    expected: Expected
    baseline: Baseline
    thresholds: Thresholds
    updates: UpdateCheck | None
    remark: Callable[[str], None]

    def check(self, job: Job, mode: str) -> tuple[Tracer, Verdict]:
        outcome, tracer, verdict = self._trace_past_refusals(job, mode)
        site = self.baseline.sites.compiled
        if site and mode not in _REDUCED_PRODUCTS and "error" not in verdict.anomalies.values():
            fault = compiled.judge(job, mode, site, self.expected.run, verdict, tracer.limits, self.remark)
            if fault:
                verdict.anomalies[fault] = "error"
                verdict.errors.pop(fault.site.phase, None)
                if "error" in fault.values:
                    verdict.errors[fault.site.phase] = fault.values["error"]
        if self.updates and outcome.gradients is not None:
            with job.change():
                if lost := self.updates.judge(job, mode, outcome.gradients, self.remark):
                    verdict.anomalies[lost] = "error"
        return tracer, verdict

    def _trace(self, job: Job, mode: str) -> tuple[Run, Tracer, Verdict]:
        tracer = Tracer(job.sites(), mode, self.thresholds, self.baseline.constants)
        verdict = Verdict(self.expected, tracer)

        def keep(name: str, gradient: Tensor) -> object:
            verdict.add_gradient(name, gradient)
            return gradient.clone() if self.updates else True  # without its shadow

        verdict.judge(outcome := run(job, mode, tracer, keep))
        tracer.shadows.clear()
        return outcome, tracer, verdict

    def _trace_past_refusals(self, job: Job, mode: str) -> tuple[Run, Tracer, Verdict]:
        """Each run gets past the calls that ended earlier ones. Those that the target catches still raise."""
        refusals: list[Anomaly] = []
        while True:
            outcome, tracer, verdict = self._trace(job, mode)
            if not outcome.exception:
                break
            anomaly = failures.diagnose(job, outcome, tracer)
            detour = anomaly.site.op, anomaly.site.location
            # A detour's complex result, which stays wide, may be what causes a mismatch.
            if detour in job.detours or (refusals and anomaly.kind == "dtype-mismatch"):
                break
            # A line that is run in float32 has its derivative in float32 too.
            if anomaly.site.phase == "forward" or all(each.site.location != detour[1] for each in refusals):
                refusals.append(anomaly)
            if anomaly.kind != "unsupported" or len(job.detours) == _DETOURS:
                break
            job = dataclasses.replace(job, detours=job.detours | {detour})
        for anomaly in refusals:
            verdict.anomalies[anomaly] = "error"
            verdict.harmed.setdefault(anomaly.site.phase, set()).add(anomaly)
        if refusals:  # the real run ends at the first
            verdict.errors.pop(refusals[0].site.phase, None)
            if refusals[0].site.phase == "forward" and not verdict.harmed.get("backward"):
                verdict.harmed.pop("backward", None)
        return outcome, tracer, verdict
