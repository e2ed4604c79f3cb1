"""The search for `keep_fp32` patterns that cure an overflow. Whatever it suggests, it has run.

It takes the first fault, and keeps the cheapest module that removes it, with that module's counterparts in
the other layers. When no fault is left it drops the patterns that later ones made needless, and checks the
rest in full.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from .. import precision
from .._formats import FORMATS, HALF_DTYPES
from .._keep_fp32 import extra_bytes, keep_fp32
from .._keep_fp32.selection import select
from .findings import Finding, Location
from .nested import copied
from .patterns import general
from .report import Report, Suggestion
from .runs import AS_IS, Job
from .session import Progress, Session
from .updates import Stepper

_Patterns = tuple[str, ...]
_Faults = Callable[[_Patterns], list[Finding]]

# How many sets of patterns are tried by a quick look, and how many by a full check, before the widest is.
_LOOKS, _RECHECKS = 32, 6
# A kept module's result stays float32, so one of the last few to run can cure its parent's own arithmetic.
_FEEDERS = 4


class Adviser:
    def __init__(
        self,
        report: Report,
        session: Session,
        jobs: Sequence[Job],
        caller: Location,
        is_ignored: Callable[[Finding], bool],
        progress: Progress | None,
        stepper: Stepper | None,
    ) -> None:
        self._report, self._session, self._jobs, self._stepper = report, session, jobs, stepper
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
            (path for name in ran for path in innermost_first if _is_in(name, path)), next(iter(roots))
        )
        model = roots[path]
        backward = any(fault.phase == "backward" for fault in faults)
        search = _Search(
            model,
            path,
            functools.cache(functools.partial(self._look, model, mode, backward)),
            functools.cache(functools.partial(self._recheck, model, mode)),
            self._ran_before,
        )
        with torch.inference_mode(False), self._state.lent(None):  # only copies are ever kept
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

    def _look(self, model: nn.Module, mode: str, backward: bool, patterns: _Patterns) -> list[Finding]:
        self._announce(f"{mode}, keeping {', '.join(patterns)}")
        with keep_fp32(model, patterns):
            return [
                fault
                for position, job in enumerate(self._jobs)
                for fault in self._session.overflows(
                    dataclasses.replace(job, backward=backward), position, mode
                )
            ]

    def _recheck(self, model: nn.Module, mode: str, patterns: _Patterns) -> list[Finding]:
        """What the user would do: keep, cast the model and the inputs, and check that as it is."""
        self._announce(f"{mode}, re-checking {', '.join(patterns)}")
        jobs, dtype = self._jobs, _cast_of(mode)
        with ExitStack() as undo:
            undo.enter_context(keep_fp32(model, patterns))
            if dtype is not None:
                undo.enter_context(self._state.lent(dtype))
                jobs = [_with_inputs_in(dtype, job) for job in jobs]
            report = Session(
                Report(self._report.target, self._report.thresholds),
                [mode if dtype is None else AS_IS],
                self._caller,
                lambda finding: self._is_ignored(dataclasses.replace(finding, mode=mode)),
                stepper=self._stepper,
            ).check(jobs)
        if report.failure is not None:
            return [Finding("unsupported", "error", mode, "forward", "the target", "", self._caller, "", "")]
        return report.errors


class _Search:
    def __init__(
        self,
        model: nn.Module,
        path: str,
        look: _Faults,
        recheck: _Faults,
        ran_before: Callable[[Finding], list[str]],
    ) -> None:
        self._model, self._path = model, path
        self._look, self._recheck, self._ran_before = look, recheck, ran_before
        self._all = dict(model.named_modules(remove_duplicate=False))
        self._modules = {
            name: module
            for name, module in model.named_modules()
            if not any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
        }
        self._inner = self._modules.keys() - {""}
        # Keeping the target itself would be no choice at all. A module that it calls can be kept whole.
        outermost = [name for name in self._modules if name and name.rpartition(".")[0] not in self._inner]
        whole = path and "" in self._modules
        self.widest = ("*",) if whole else tuple(dict.fromkeys(map(self._pattern, outermost)))
        if len(self.widest) > _LOOKS and "" in self._modules:
            self.widest = ("?*",)

    def run(self, faults: list[Finding], known: list[_Patterns]) -> tuple[_Patterns, list[Finding]]:
        """The patterns, and the errors that are left with them."""
        if not self.widest:
            return (), faults
        for patterns in known:
            if not self._look(patterns) and not self._recheck(patterns):
                return patterns, []
        patterns, left = self._grow((), faults, self._look, _LOOKS)
        if _overflows(left) and _overflows(left := self._look(patterns := self.widest)):
            return patterns, left
        for pattern in patterns[:_LOOKS]:
            fewer = tuple(other for other in patterns if other != pattern)
            if fewer and len(self._look(fewer)) <= len(left) and not _overflows(self._look(fewer)):
                patterns = fewer
        grown, left = self._grow(patterns, self._recheck(patterns), self._recheck, _RECHECKS)
        if _overflows(left) or _overflows(self._look(grown)):
            return self.widest, _overflows(self._look(self.widest)) or self._recheck(self.widest)
        return grown, left

    def _grow(
        self, patterns: _Patterns, faults: list[Finding], faults_with: _Faults, budget: int
    ) -> tuple[_Patterns, list[Finding]]:
        hopeless: set[tuple[str, ...]] = set()
        # Lost updates would take every module, and have a better cure.
        while first := next(
            (each for each in faults if each.kind != "lost-update" and _identity(each) not in hopeless), None
        ):
            for candidate in self._candidates(first):
                if candidate in patterns:
                    continue
                if (budget := budget - 1) < 0:
                    return patterns, faults
                left = faults_with(tried := (*patterns, candidate))
                if _identity(first) not in map(_identity, left):
                    patterns, faults = tried, left
                    break
            else:
                if first.kind == "overflow":
                    break
                hopeless.add(_identity(first))
        return patterns, faults

    def _candidates(self, fault: Finding) -> list[str]:
        """Cheapest first: modules that feed the fault, its own module, and those around that."""
        own = self._relative(fault.module)
        parts = own.split(".") if own else []
        names = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        if own not in self._inner or any(self._modules[own].children()):
            before = (self._relative(name) for name in self._ran_before(fault))
            names += [name for name in before if name and not _is_in(own or "", name)][:_FEEDERS]
        names = [name for name in names if name in self._modules]
        names.sort(key=lambda name: extra_bytes(self._modules[name], "*", once_cast=True))
        return list(dict.fromkeys(map(self._pattern, names)))

    def _pattern(self, name: str) -> str:
        return general(name, self._all)

    def _relative(self, name: str) -> str | None:
        """A finding's module by its name in the model, if it is there."""
        if not _is_in(name, self._path):
            return None
        return name.removeprefix(self._path).removeprefix(".")


def _is_in(name: str, path: str) -> bool:
    return not path or f"{name}.".startswith(f"{path}.")


def _identity(fault: Finding) -> tuple[str, ...]:
    return fault.kind, fault.phase, fault.module, fault.location


def _overflows(faults: list[Finding]) -> list[Finding]:
    return [fault for fault in faults if fault.kind == "overflow"]


def _cast_of(mode: str) -> torch.dtype | None:
    dtype = None if mode == AS_IS else precision.mode(mode).input_dtype
    return dtype if dtype in HALF_DTYPES else None


def _with_inputs_in(dtype: torch.dtype, job: Job) -> Job:
    def cast(path: str, tensor: Tensor) -> Tensor:
        if tensor.dtype not in FORMATS or tensor.dtype is dtype:
            return tensor
        return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)

    args, kwargs = copied((job.args, job.kwargs), cast)
    return dataclasses.replace(job, args=args, kwargs=kwargs)
