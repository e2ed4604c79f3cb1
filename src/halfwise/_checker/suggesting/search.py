"""The search for `keep_fp32` patterns that cure an overflow.

It takes the first fault, and keeps the cheapest module that removes it, with that module's counterparts in
the other layers. When no fault is left it drops the patterns that later ones made needless, and checks the
rest in full.
"""

import glob
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..._keep_fp32 import extra_bytes
from ..findings import Finding

Patterns = tuple[str, ...]
_Faults = Callable[[Patterns], list[Finding]]

# How many sets of patterns are tried by a quick look, and how many by a full check, before the widest is.
_LOOKS, _RECHECKS = 32, 6
# A kept module's result stays float32, so one of the last few to run can cure its parent's own arithmetic.
_FEEDERS = 4


class Search:
    def __init__(
        self,
        model: nn.Module,
        path: str,
        look: _Faults,
        recheck: _Faults,
        ran_before: Callable[[Finding], list[str]],
    ) -> None:
        self._path = path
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

    def run(self, faults: list[Finding], known: list[Patterns]) -> tuple[Patterns, list[Finding]]:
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
            before = (self._relative(name) for name in self._ran_before(fault))
            names += [name for name in before if name and not is_in(own or "", name)][:_FEEDERS]
        names = [name for name in names if name in self._modules]
        names.sort(key=lambda name: extra_bytes(self._modules[name], "*", once_cast=True))
        return list(dict.fromkeys(map(self._pattern, names)))

    def _pattern(self, name: str) -> str:
        return general(name, self._all)

    def _relative(self, name: str) -> str | None:
        """A finding's module by its name in the model, if it is there."""
        if not is_in(name, self._path):
            return None
        return name.removeprefix(self._path).removeprefix(".")


def is_in(name: str, path: str) -> bool:
    return not path or f"{name}.".startswith(f"{path}.")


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
