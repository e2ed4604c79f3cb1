"""What `keep_fp32` can do about each mode's overflow. Whatever is suggested here has been run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..._formats import FORMATS, HALF_DTYPES
from ..._keep_fp32 import extra_bytes, keep_fp32
from ..._keep_fp32.handle import select
from ..findings import Finding, Location
from ..judging.updates import UpdateCheck
from ..report import Report, Suggestion
from ..running.runs import AS_IS, Job, input_dtype
from ..running.state import copied
from ..session import Progress, Session
from .search import Patterns, Search, is_in


class Adviser:
    def __init__(
        self,
        report: Report,
        session: Session,
        jobs: Sequence[Job],
        caller: Location,
        is_ignored: Callable[[Finding], bool],
        progress: Progress | None,
        updates: UpdateCheck | None,
    ) -> None:
        self._report, self._session, self._jobs, self._updates = report, session, jobs, updates
        self._caller, self._is_ignored, self._progress = caller, is_ignored, progress
        self._state = jobs[0].state

    def suggest(self) -> list[Suggestion]:
        suggestions: list[Suggestion] = []
        for mode in self._report.outcomes:
            faults = [each for each in self._report.errors if (each.mode, each.kind) == (mode, "overflow")]
            if not faults:
                continue
            found = self._for_mode(mode, faults, suggestions)
            for earlier in suggestions:
                if dataclasses.replace(earlier, modes=found.modes) == found:
                    earlier.modes += found.modes
                    break
            else:
                suggestions.append(found)
        return suggestions

    def _for_mode(self, mode: str, faults: list[Finding], earlier: list[Suggestion]) -> Suggestion:
        roots = self._state.roots
        if not roots:
            return Suggestion((mode,), remaining=("the target runs no module",))
        # Of several models, the one that holds the first fault, or else the last to run before it.
        ran = [faults[0].module, *self._ran_before(faults[0])]
        innermost_first = sorted(roots, key=len, reverse=True)
        path = next(
            (path for name in ran for path in innermost_first if is_in(name, path)), next(iter(roots))
        )
        model = roots[path]
        backward = any(fault.phase == "backward" for fault in faults)
        search = Search(
            model,
            path,
            functools.cache(functools.partial(self._look, model, mode, backward)),
            functools.cache(functools.partial(self._recheck, model, mode)),
            self._ran_before,
        )
        with torch.inference_mode(False), self._state.working_copies(None):  # only copies are ever kept
            known = [each.patterns for each in earlier if each.patterns and each.model == path]
            patterns, left = search.run(faults, known)
        if stubborn := [fault for fault in left if fault.kind == "overflow"]:
            reason = f"{stubborn[0].op} at {stubborn[0].location} overflows"
            if search.widest:
                reason += f" even with every module of {path or 'the target'} in float32"
            else:
                reason += ", and there is no submodule that can be kept"
            return Suggestion((mode,), remaining=(reason,))
        cost = extra_bytes(model, patterns, once_cast=_cast_of(mode) is not None)
        remaining = dict.fromkeys(f"{each.kind} in {each.op} at {each.location}" for each in left)
        return Suggestion((mode,), patterns, path, len(select(model, patterns)), cost, tuple(remaining))

    def _ran_before(self, fault: Finding) -> list[str]:
        """The modules that ran before the fault's line, the latest first."""
        names = []
        for site in self._session.order:
            if (site.module, site.location) == (fault.module, fault.location):
                break
            names.append(site.module)
        return list(dict.fromkeys(reversed(names)))

    def _announce(self, text: str) -> None:
        if self._progress:
            self._progress(0, 0, text)

    def _look(self, model: nn.Module, mode: str, backward: bool, patterns: Patterns) -> list[Finding]:
        self._announce(f"{mode}, keeping {', '.join(patterns)}")
        with keep_fp32(model, patterns):
            return [
                fault
                for position, job in enumerate(self._jobs)
                for fault in self._session.overflows(
                    dataclasses.replace(job, backward=backward), position, mode
                )
            ]

    def _recheck(self, model: nn.Module, mode: str, patterns: Patterns) -> list[Finding]:
        """What the user would do: keep, cast the model and the inputs, and check that as it is."""
        self._announce(f"{mode}, re-checking {', '.join(patterns)}")
        jobs, dtype = self._jobs, _cast_of(mode)
        with ExitStack() as undo:
            undo.enter_context(keep_fp32(model, patterns))
            if dtype is not None:
                undo.enter_context(self._state.working_copies(dtype))
                jobs = [_with_inputs_in(dtype, job) for job in jobs]
            report = Session(
                Report(self._report.target, self._report.thresholds),
                [mode if dtype is None else AS_IS],
                self._caller,
                lambda finding: self._is_ignored(dataclasses.replace(finding, mode=mode)),
                updates=self._updates,
            ).check(jobs)
        if report.failure is not None:
            return [Finding("unsupported", "error", mode, "forward", "the target", "", self._caller, "", "")]
        return report.errors


def _cast_of(mode: str) -> torch.dtype | None:
    dtype = input_dtype(mode)
    return dtype if dtype in HALF_DTYPES else None


def _with_inputs_in(dtype: torch.dtype, job: Job) -> Job:
    def cast(path: str, tensor: Tensor) -> Tensor:
        if tensor.dtype not in FORMATS or tensor.dtype is dtype:
            return tensor
        return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)

    args, kwargs = copied((job.args, job.kwargs), cast)
    return dataclasses.replace(job, args=args, kwargs=kwargs)
