"""One output or gradient against the reference's, as a few numbers, so that the tensor can be freed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..measures import Distance, damaged_row, distance, is_sentinel
from ..running.runs import Run
from ..tracing.causes import UNRELATED
from ..tracing.shadows import History
from ..tracing.tracer import Tracer

# A true value this far below its error is the reference's own rounding noise, so the value is really zero.
_NOISE = {"float64": 2.0**-23, "float32": 2.0**-9}


class Expected(NamedTuple):
    run: Run
    dtype: str = "float64"
    assumes_float32: bool = False  # whether the target's results in float64 were unrelated


class Comparison(NamedTuple):
    shape: tuple[int, ...]
    true_shape: tuple[int, ...]
    counts: bool = False  # not if the shapes differ, or the true values are zero
    gap: Distance = Distance(0, 0)
    history: History | None = None
    shows_blame: bool = False  # whether there is blame, and an error that is visible in the whole or in a row


def compare(result: Tensor, true: Tensor, reference: str, tracer: Tracer) -> Comparison:
    shapes, limits = (tuple(result.shape), tuple(true.shape)), tracer.limits
    if result.shape != true.shape or _is_zero(gap := distance(result, true), result, true, reference, tracer):
        return Comparison(*shapes)
    history = tracer.shadows.history(result)
    shows = (
        history
        and history.blame
        and (gap.error >= limits.visible or damaged_row(result, true, gap, limits.severe))
    )
    return Comparison(*shapes, True, gap, history, bool(shows))


def _is_zero(gap: Distance, result: Tensor, true: Tensor, reference: str, tracer: Tracer) -> bool:
    """Whether the true values are zero but for rounding, so that a relative error means nothing."""
    if gap.broken or gap.error < UNRELATED:
        return False
    if reference == "float32":  # whose noise is large, so a very wrong result could pass
        history = tracer.shadows.history(result)
        cancelled = history is not None and any(anomaly.amplifies for anomaly in history.blame)
        return cancelled and gap.size <= _NOISE["float32"] * gap.difference
    # A half result may be exactly zero, and then only its shadow shows the size of the noise.
    shadow = tracer.shadows.values(result)
    noise = gap if shadow is None else distance(shadow, true)
    if gap.size and noise.error < UNRELATED:
        return False
    return gap.size <= _NOISE["float64"] * max(gap.difference, noise.difference)


def as_reference(name: str, values: Tensor) -> Tensor:
    """Make a mask's `finfo.min` the infinity that it stands for, and keep a large tensor in float32.

    That is exact enough to measure a half result by, where it has the range.
    """
    peak = max(abs(end.item()) for end in values.aminmax()) if values.numel() else 0
    if not peak < torch.finfo(torch.float16).max:
        return values.where(~is_sentinel(values.double().abs()), values * math.inf)
    return (
        values.float() if values.numel() > 1024 and peak > torch.finfo(torch.float32).tiny ** 0.5 else values
    )
