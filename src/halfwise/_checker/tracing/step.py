"""An operator that has just run, and its repeats on other values or at another precision."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._formats import HALF_DTYPES
from ..._internals import flags
from ..findings import Anomaly, Site
from ..measures import Distance, Row, distance, share_unlike, trimmed_difference
from ..running.calls import Call, ValueOf, is_discrete, is_real, wider
from .shadows import History, Shadows

# The relative change by which conditioning is measured. It is far above float32's rounding, and too small
# to carry more than a few values over a step.
_DELTA = 2.0**-14
# Unlike the seed of the upstream gradients, or any that a user picks: noise that matches an operand adds up.
_SEED = 0x6E75_6467
# A half sum of fewer terms than this stays within an operator's bound.
_TERMS = 128


class Step:
    def __init__(self, call: Call, site: Site, shadows: Shadows, rounds_products: bool) -> None:
        self.call, self.site, self._shadows = call, site, shadows
        # Whether the flags may make this operator round its float32 operands.
        self.rounds_operands = rounds_products and not call.traits.pointwise
        self.histories: list[tuple[Tensor, History]] = [
            (tensor, history) for tensor in call.reals if (history := shadows.history(tensor))
        ]
        self.blame: frozenset[Anomaly] = frozenset().union(*(history.blame for _, history in self.histories))
        self.worst = max((history for _, history in self.histories), key=lambda x: x.error, default=None)

    def given(self, tensor: Tensor) -> Tensor:
        return self.call.operand(tensor).to(wider(tensor.dtype))

    def true(self, tensor: Tensor) -> Tensor:
        values = self._shadows.values(tensor)
        if values is None:
            return self.given(tensor)
        # A custom operator may write an argument without declaring it.
        return values.clone() if self.call.traits.custom and self._shadows.is_borrowed(tensor) else values

    def repeat(self, value_of: ValueOf, dtype: torch.dtype = torch.float32) -> list[Any] | None:
        if not self.rounds_operands:
            return self.call.repeat(value_of, dtype)
        with flags.requested("ieee"):
            return self.call.repeat(value_of, dtype)

    @functools.cached_property
    def shadow(self) -> list[Any] | None:
        """The results for the true operands."""
        return self.repeat(self.true)

    @functools.cached_property
    def local(self) -> list[Any] | None:
        """The results in float32 for the actual operands."""
        return self.repeat(self.given) if self.histories else self.shadow

    @functools.cached_property
    def exact(self) -> list[Any] | None:
        """The results in float64 for the actual operands."""
        return self.repeat(lambda tensor: self.call.operand(tensor).double(), torch.float64)

    def would_differ(self, results: list[Any]) -> bool:
        """Whether an integer or boolean result would be another for the true operands.

        Such results have no shadows, so blame would otherwise end at an argmin or a comparison.
        """
        positions = [at for at, result in enumerate(results) if is_discrete(result)]
        if not positions or (true := self.shadow) is None:
            return False
        return any(share_unlike(results[at], true[at]) for at in positions)


@dataclass
class Result:
    """One result of a step, beside its shadow."""

    step: Step
    position: int
    actual: Tensor
    true: Tensor
    gap: Distance
    row: Row | None = None  # the one row to judge, in place of the whole

    @property
    def error(self) -> float:
        return (self.row or self.gap).error

    def error_of(self, values: Tensor, true: Tensor) -> float:
        return self.row.error_of(values, true) if self.row else distance(values, true).error

    @property
    def local(self) -> Tensor | None:
        return pick(self.step.local, self.position, self.actual)

    def local_at(self, mask: Tensor) -> Tensor | None:
        """`local[mask]`. An elementwise operator computes no more than that."""
        call = self.step.call
        if not call.traits.pointwise or len(call.reals) < len(call.tensors):
            return None if self.local is None else self.local[mask]
        results = self.step.repeat(lambda x: call.operand(x).expand(mask.shape)[mask].to(wider(x.dtype)))
        return results[self.position] if results else None

    @property
    def exact(self) -> Tensor | None:
        return pick(self.step.exact, self.position, self.actual)

    def error_from(self, blame: frozenset[Anomaly]) -> float:
        """The error if no operands were wrong but those that have this blame. Infinite if it is unknown."""
        step = self.step
        wrong = {id(tensor) for tensor, history in step.histories if history.blame == blame}
        results = step.repeat(lambda tensor: step.given(tensor) if id(tensor) in wrong else step.true(tensor))
        alone = pick(results, self.position, self.true)
        return math.inf if alone is None else self.error_of(alone, self.true)

    def condition(self, *, all_operands: bool) -> float:
        """By what factor the result magnifies random relative changes in all operands, or inexact ones."""
        step, true, row = self.step, self.true, self.row
        at, size = (row.position, row.size) if row else ((), distance(true, true).size)
        generator = torch.Generator().manual_seed(_SEED)

        def perturbed(by: float, tensor: Tensor) -> Tensor:
            values = step.true(tensor)
            noise = torch.randn(values.shape, generator=generator, dtype=torch.float32, device="cpu")
            change = noise.to(values) * (True if all_operands else values != step.given(tensor))
            return torch.empty_like(values).copy_(values * (1 + by * change))

        def response(by: float) -> float:
            # The cache changes an operand that is given twice alike.
            results = step.repeat(functools.cache(functools.partial(perturbed, by)))
            if (changed := pick(results, self.position, true)) is None:
                return _DELTA
            return trimmed_difference(changed[at], true[at]) / size if size else math.inf

        def trial() -> float:
            if row is None:
                return response(_DELTA)
            # A row has too few elements to trim, but a step function flips on one side only.
            state, upwards = generator.get_state(), response(_DELTA)
            generator.set_state(state)
            return min(upwards, response(-_DELTA))

        # Where few elements decide, one trial's changes may cancel by chance.
        trials = 4 if row or true.numel() < 4096 else 1
        return math.hypot(*(trial() for _ in range(trials))) / math.sqrt(trials) / _DELTA


def pick(results: list[Any] | None, position: int, like: Tensor) -> Tensor | None:
    """One result of a repeated call, if it has a counterpart."""
    result = results[position] if results and position < len(results) else None
    return result if result is not None and is_real(result) and result.shape == like.shape else None


def redo_in_one_thread(step: Step, results: dict[int, Tensor]) -> None:
    """If a long sum is not correctly rounded, overwrite the results with those of a single thread.

    A kernel that sums in half keeps one partial sum for each thread, so many cores would hide a stall that a
    smaller machine, or a larger batch, will meet.
    """
    call, threads = step.call, torch.get_num_threads()
    if threads == 1 or call.written or call.traits.custom or call.traits.product:
        return
    terms = max((tensor.numel() for tensor in call.reals), default=0)
    sums = {at: each for at, each in results.items() if each.numel() * _TERMS <= terms}
    halves = ((x, pick(step.local, at, x)) for at, x in sums.items() if x.dtype in HALF_DTYPES)
    # Another order of a float32 sum changes only the odd rounding.
    if not any(local is not None and 4 * (x != local.to(x.dtype)).sum() > x.numel() for x, local in halves):
        return
    torch.set_num_threads(1)
    try:
        alone = call.results(call.op(*call.args, **call.kwargs))
    finally:
        torch.set_num_threads(threads)
    for at, each in sums.items():
        each.copy_(alone[at])
