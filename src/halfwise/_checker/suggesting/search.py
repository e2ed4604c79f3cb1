"""The search for `keep_fp32` patterns that cure an overflow.

It takes the first fault, and keeps the cheapest module that removes it, with that module's counterparts in
the other layers. When no fault is left it drops the patterns that later ones made needless, and checks the
rest in full. So whatever is suggested has been run.
"""

import dataclasses
import functools
import glob
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..._keep_fp32 import extra_bytes
from ..._keep_fp32.handle import select
from ..findings import Finding
from ..report import Suggestion
from ..running.runs import Job
from ..session import Session
from .trials import Patterns, Trials, is_in

_Faults = Callable[[Patterns], list[Finding]]

# How many sets of patterns are tried by a quick run, and how many by a full check, before the widest is.
_QUICK_TRIALS, _FULL_TRIALS = 32, 6
# A kept module's result stays float32, so one of the last few to run can cure its parent's own arithmetic.
_FEEDERS = 4


def suggestions_for(session: Session, jobs: Sequence[Job]) -> list[Suggestion]:
    """One for each mode that overflowed in the session. Modes that need the same patterns share it."""
    suggestions: list[Suggestion] = []
    for mode in session.modes:
        if faults := [each for each in session.report.errors if (each.mode, each.kind) == (mode, "overflow")]:
            found = _suggestion(session, jobs, faults, suggestions)
            for earlier in suggestions:
                if dataclasses.replace(earlier, modes=found.modes) == found:
                    earlier.modes += found.modes
                    break
            else:
                suggestions.append(found)
    return suggestions


def _suggestion(
    session: Session, jobs: Sequence[Job], faults: list[Finding], earlier: list[Suggestion]
) -> Suggestion:
    modes, state = (faults[0].mode,), jobs[0].state
    if not state.roots:
        return Suggestion(modes, remaining=("the target runs no module",))
    trials = Trials(session, jobs, faults)
    search, model, path = _Search(trials), trials.model, trials.path
    with torch.inference_mode(False), state.working_copies(None):  # only copies are ever kept
        known = [each.patterns for each in earlier if each.patterns and each.model == path]
        patterns, left = search.run(faults, known)
    if stubborn := _overflows(left):
        reason = f"{stubborn[0].op} at {stubborn[0].location} overflows"
        if search.widest:
            reason += f" even with every module of {path or 'the target'} in float32"
        else:
            reason += ", and there is no submodule that can be kept"
        return Suggestion(modes, remaining=(reason,))
    cost = extra_bytes(model, patterns, once_cast=trials.cast is not None)
    remaining = dict.fromkeys(f"{each.kind} in {each.op} at {each.location}" for each in left)
    return Suggestion(modes, patterns, path, len(select(model, patterns)), cost, tuple(remaining))


class _Search:
    def __init__(self, trials: Trials) -> None:
        self._trials, model = trials, trials.model
        self._quick, self._full = functools.cache(trials.quick), functools.cache(trials.full)
        self._all = dict(model.named_modules(remove_duplicate=False))
        self._modules = {
            name: module
            for name, module in model.named_modules()
            if not any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
        }
        self._inner = self._modules.keys() - {""}
        # Keeping the target itself would be no choice at all. A module that it calls can be kept whole.
        outermost = [name for name in self._modules if name and name.rpartition(".")[0] not in self._inner]
        whole = trials.path and "" in self._modules
        self.widest = ("*",) if whole else tuple(dict.fromkeys(map(self._pattern, outermost)))
        if len(self.widest) > _QUICK_TRIALS and "" in self._modules:
            self.widest = ("?*",)

    def run(self, faults: list[Finding], known: list[Patterns]) -> tuple[Patterns, list[Finding]]:
        """The patterns, and the errors that are left with them."""
        if not self.widest:
            return (), faults
        for patterns in known:
            if not self._quick(patterns) and not self._full(patterns):
                return patterns, []
        patterns, left = self._grow((), faults, self._quick, _QUICK_TRIALS)
        if _overflows(left) and _overflows(left := self._quick(patterns := self.widest)):
            return patterns, left
        for pattern in patterns[:_QUICK_TRIALS]:
            fewer = tuple(other for other in patterns if other != pattern)
            if fewer and len(self._quick(fewer)) <= len(left) and not _overflows(self._quick(fewer)):
                patterns = fewer
        grown, left = self._grow(patterns, self._full(patterns), self._full, _FULL_TRIALS)
        if _overflows(left) or _overflows(self._quick(grown)):
            return self.widest, _overflows(self._quick(self.widest)) or self._full(self.widest)
        return grown, left

    def _grow(
        self, patterns: Patterns, faults: list[Finding], faults_with: _Faults, budget: int
    ) -> tuple[Patterns, list[Finding]]:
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
            before = (self._relative(name) for name in self._trials.ran_before(fault))
            names += [name for name in before if name and not is_in(own or "", name)][:_FEEDERS]
        names = [name for name in names if name in self._modules]
        names.sort(key=lambda name: extra_bytes(self._modules[name], "*", once_cast=True))
        return list(dict.fromkeys(map(self._pattern, names)))

    def _pattern(self, name: str) -> str:
        return general(name, self._all)

    def _relative(self, name: str) -> str | None:
        """A finding's module by its name in the model, if it is there."""
        if not is_in(name, self._trials.path):
            return None
        return name.removeprefix(self._trials.path).removeprefix(".")


def _identity(fault: Finding) -> tuple[str, ...]:
    return fault.kind, fault.phase, fault.module, fault.location


def _overflows(faults: list[Finding]) -> list[Finding]:
    return [fault for fault in faults if fault.kind == "overflow"]


def general(name: str, modules: dict[str, nn.Module]) -> str:
    """The shortest glob for just the modules of this type whose names differ from `name` in their indices.

    If no glob can tell them from their neighbours, the last indices stay as they are, one by one.
    """
    parts = name.split(".")
    indices = [at for at, part in enumerate(parts) if part.isdecimal()]
    for count in range(len(indices), 0, -1):
        free = indices[:count]
        shape = re.compile(r"\.".join(r"\d+" if at in free else re.escape(x) for at, x in enumerate(parts)))
        peers = {
            other
            for other, module in modules.items()
            if shape.fullmatch(other) and type(module) is type(modules[name])
        }
        template = ["*" if at in free else glob.escape(part) for at, part in enumerate(parts)]
        shorter = [
            [*template[:start], "*", *template[end:]]
            for start in range(len(parts))
            for end in range(start + 1, len(parts))
        ]
        inside = tuple(f"{peer}." for peer in peers)
        for pattern in sorted(map(".".join, [template, *shorter]), key=len) if len(peers) > 1 else ():
            matches = {other for other in modules if fnmatchcase(other, pattern)}
            if peers <= matches and all(other.startswith(inside) for other in matches - peers):
                return pattern
    return glob.escape(name)
