"""A function's float64 definition and its tables, and the names by which operators find it."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from ..._formats import round_once
from ..tables import in_fresh_thread, upload

# From a float64 vector to one of the same length.
Formula = Callable[[torch.Tensor], torch.Tensor]

PATTERNS = 1 << 16

_CPU = torch.device("cpu")

# A formula makes many passes. At this length its temporaries stay in the L2 cache.
_CHUNK = PATTERNS

# Weak, so that a function and its tables go when its last user does.
_by_name: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()

# A traced graph holds only the name, and its backward pass may run after the function was dropped.
_recently_traced: "deque[Definition]" = deque(maxlen=32)


class Definition:
    """A function and its first derivatives, in order, as formulas that run on any device."""

    def __init__(self, name: str, *formulas: Formula) -> None:
        self.name, self.formulas = name, formulas
        self._tables: dict[tuple[int, torch.dtype, torch.device], torch.Tensor] = {}
        self._building = threading.RLock()
        _by_name[name] = self

    def evaluate(self, x: torch.Tensor, order: int) -> torch.Tensor:
        """The derivative of that order (0 is the function) at a float64 vector."""
        if order >= len(self.formulas):
            raise NotImplementedError(
                f"halfwise: {self.name} has derivatives up to order {len(self.formulas) - 1}, not {order}"
            )
        formula = self.formulas[order]
        if not x.is_cpu or len(x) <= _CHUNK:
            return formula(x)
        return torch.cat([formula(chunk) for chunk in x.split(_CHUNK)])

    def table(self, order: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """By bit pattern: the function's values in `dtype`, or a derivative in float64.

        In float32 a derivative could overflow or vanish where its product with a bfloat16 gradient does not.
        """
        key = (order, dtype, device)
        if key not in self._tables:
            with self._building:
                if key not in self._tables:
                    self._tables[key] = self._build(order, dtype, device)
        return self._tables[key]

    def _build(self, order: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device == _CPU:
            return in_fresh_thread(lambda: self._fill(order, dtype))
        table = self.table(order, dtype, _CPU)
        return upload(table if order == 0 or has_float64(device) else table.float(), device)

    def _fill(self, order: int, dtype: torch.dtype) -> torch.Tensor:
        every_value = torch.arange(PATTERNS, device=_CPU).to(torch.int16).view(dtype).double()
        exact = self._evaluate_for_table(every_value, order)
        return (exact if order else round_once(exact, dtype)).clone(memory_format=torch.contiguous_format)

    def _evaluate_for_table(self, x: torch.Tensor, order: int) -> torch.Tensor:
        return self.evaluate(x, order)


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def find(name: str) -> Definition:
    definition = _by_name.get(name)
    if definition is None:
        raise LookupError(
            f"halfwise: there is no tabulated function {name!r} in this process. Compiled and exported code "
            "refers to one by name, so keep what hw.tabulate returned for as long as that code runs."
        )
    return definition


def keep_for_traced_code(definition: Definition) -> None:
    if definition not in _recently_traced.copy():
        _recently_traced.append(definition)


def _release_locks() -> None:
    """The thread that was building a table does not exist in a forked child."""
    for definition in list(_by_name.values()):
        definition._building = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks)
