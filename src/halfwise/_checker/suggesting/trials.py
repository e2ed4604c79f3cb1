"""Trial runs of one mode, with some modules kept in float32."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from ..._formats import FORMATS, HALF_DTYPES
from ..._keep_fp32 import keep_fp32
from ..findings import Finding
from ..judging.failures import diagnose
from ..running.runs import AS_IS, Job, input_dtype, run
from ..running.state import copy_nested
from ..session import Session
from ..tracing.tracer import Tracer

Patterns = tuple[str, ...]


class Trials:
    """Tries patterns on `model`: of the models that the target runs, the one to blame for `faults`."""

    def __init__(self, session: Session, jobs: Sequence[Job], faults: list[Finding]) -> None:
        self._session, self._jobs, self._mode = session, jobs, faults[0].mode
        self._backward = any(fault.phase == "backward" for fault in faults)
        self.cast = dtype if (dtype := input_dtype(self._mode)) in HALF_DTYPES else None
        # Of several models, the one that holds the first fault, or else the last to run before it.
        roots, ran = jobs[0].state.roots, [faults[0].module, *self.ran_before(faults[0])]
        innermost_first = sorted(roots, key=len, reverse=True)
        holders = (path for name in ran for path in innermost_first if is_in(name, path))
        self.path = next(holders, next(iter(roots)))
        self.model = roots[self.path]

    def ran_before(self, fault: Finding) -> list[str]:
        """The modules that ran before the fault's line, the latest first."""
        names = []
        for site in self._session.order:
            if (site.module, site.location) == (fault.module, fault.location):
                break
            names.append(site.module)
        return list(dict.fromkeys(reversed(names)))

    def _announce(self, action: str, patterns: Patterns) -> None:
        if self._session.progress:
            self._session.progress(0, 0, f"{self._mode}, {action} {', '.join(patterns)}")

    def quick(self, patterns: Patterns) -> list[Finding]:
        """What overflows or raises with these patterns. It takes one run an input, without a reference."""
        self._announce("keeping", patterns)
        session, mode, findings = self._session, self._mode, []
        # An overflow that vanishes on one path may reach a result on another, as only a full check can tell.
        harmful = {(each.op, each.location) for each in session.report.errors if each.mode == mode}
        with keep_fp32(self.model, patterns):
            for position, given in enumerate(self._jobs):
                job = dataclasses.replace(given, backward=self._backward)
                tracer = Tracer(job.sites(), mode, session.report.thresholds, session.constants[position])
                outcome = run(job, mode, tracer)
                tracer.shadows.clear()
                anomalies = [
                    each
                    for each in tracer.anomalies
                    if each.kind == "overflow" and each.severity
                    if each.severity == "error" or (each.site.op, each.site.location) in harmful
                ]
                if outcome.exception:
                    anomalies.append(diagnose(job, outcome, tracer))
                findings += [each.finding("error", mode, position) for each in anomalies]
                del outcome  # or its tensors would last through the next run
        return [finding for finding in findings if not session.is_ignored(finding)]

    def full(self, patterns: Patterns) -> list[Finding]:
        """The errors after what the user would do: keep, cast the model and the inputs, and check as is."""
        self._announce("re-checking", patterns)
        session, jobs, mode = self._session, self._jobs, self._mode
        with keep_fp32(self.model, patterns), ExitStack() as undo:
            if self.cast is not None:
                undo.enter_context(jobs[0].state.working_copies(self.cast))
                jobs = [_with_inputs_in(self.cast, job) for job in jobs]
            again = session.for_modes([mode if self.cast is None else AS_IS])
            again.is_ignored = lambda finding: session.is_ignored(dataclasses.replace(finding, mode=mode))
            report = again.check(jobs)
        if report.failure is None:
            return report.errors
        return [Finding("unsupported", "error", mode, "forward", "the target", "", jobs[0].caller, "", "")]


def is_in(name: str, path: str) -> bool:
    """Whether the module `name` is the module `path`, or inside it."""
    return not path or f"{name}.".startswith(f"{path}.")


def _with_inputs_in(dtype: torch.dtype, job: Job) -> Job:
    def cast(path: str, tensor: Tensor) -> Tensor:
        if tensor.dtype not in FORMATS or tensor.dtype is dtype:
            return tensor
        return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)

    args, kwargs = copy_nested((job.args, job.kwargs), cast)
    return dataclasses.replace(job, args=args, kwargs=kwargs)
