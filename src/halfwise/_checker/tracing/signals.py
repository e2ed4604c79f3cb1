"""Tests for what a norm over the whole tensor hides: a small signal on a large value, ties, and indices."""

import math

import torch
from torch import Tensor

from ..._formats import HALF_DTYPES, name_of
from ..._internals.operators import CAST
from ..findings import Anomaly, Site, percent
from ..measures import PIECE, Distance, Row, damaged_row, largest
from ..running.calls import is_discrete
from ..thresholds import Limits
from .step import Result, Step

# The share of a signal, or of an operator's decisions, whose loss is no ordinary rounding.
_LOST = 0.25
# Of a row's pairs. Rounding normal values to bfloat16 ties a thousandth of them.
_TIED = 0.1
# Differences below this share of the largest value are float32's own noise.
_NOISE = 2.0**-18
# Fewer values than this can tie or swap by chance.
_FEW = 4
_ORDERING = ("sort", "topk", "argmax", "argmin", "max", "min", "kthvalue", "median", "nanmedian")
_SATURATING = ("aten.sigmoid", "aten.tanh", "aten.erf")
_KEEP_WIDE = "keep these values in float32 from this step on, or remove their offset first"
_RANK_EARLIER = "compute the scores in float32, or rank them before the step that squashes them"


def _rows(values: Tensor) -> Tensor:
    """As a matrix, of evenly spread rows if there are many. A column of scores is one row."""
    values = values.squeeze()
    while values.dim() > 1 and values.numel() > PIECE and len(values) > 1:
        values = values[:: min(len(values), math.ceil(values.numel() / PIECE))].squeeze(0)
    return values.reshape(-1, values.shape[-1] if values.dim() else 1)


def drowning(site: Site, subject: str, actual: Tensor, true: Tensor, limits: Limits) -> Anomaly | None:
    """Whether the values are close to the truth, and yet their differences from each other are not."""
    if actual.numel() < _FEW:
        return None
    true = _rows(true)
    if true.shape[1] < _FEW:
        return None
    spread, offset = (each.square().mean().sqrt().item() for each in torch.std_mean(true, 1))
    if not _NOISE * offset < spread < limits.eps * offset / _LOST:
        return None
    noise = (_rows(actual) - true).var(1).mean().sqrt().item()
    if not _LOST * spread <= noise < limits.severe * offset:
        return None
    message = (
        f"{subject} varies by {spread:.3g} around {offset:.4g}, "
        f"and rounding puts that variation off by {percent(noise / spread)}"
    )
    return Anomaly("precision", site, message, _KEEP_WIDE, {"error": noise / spread, "value": offset})


def lost_signal(result: Result, limits: Limits) -> Anomaly | None:
    """Where the result lost a small signal. That is harmless unless it goes on to be an output."""
    step = result.step
    earlier = next((history.lost_signal for _, history in step.histories if history.lost_signal), None)
    if earlier and step.call.op is CAST:
        return earlier
    if drowned := drowning(step.site, "the result", result.actual, result.true, limits):
        return earlier or drowned
    return _absorbed(result)


def _absorbed(result: Result) -> Anomaly | None:
    step, actual = result.step, result.actual
    if step.site.op.rstrip("_") not in ("aten.add", "aten.sub") or actual.dtype not in HALF_DTYPES:
        return None
    for large in step.call.reals if len(step.call.reals) == 2 and actual.numel() >= _FEW**2 else ():
        if large.shape != actual.shape:
            continue
        before = _rows(step.true(large))
        change = _rows(result.true) - before
        lost = (_rows(actual) == _rows(step.call.operand(large))) & (change.abs() > _NOISE * before.abs())
        if 2 * int(lost.sum()) >= lost.numel():
            value, expected = largest(before), largest(change)
            message = (
                f"{percent(int(lost.sum()) / lost.numel())} of its terms, of up to {expected:.3g}, are too "
                f"small to change {name_of(actual.dtype)} values of up to {value:.4g}"
            )
            hint = "keep the large values and this sum in float32, or return the small terms apart"
            return Anomaly("precision", step.site, message, hint, {"value": value, "expected": expected})
    return None


def damaged_at_its_own_scale(actual: Tensor, true: Tensor, gap: Distance, limits: Limits) -> Row | None:
    """An output's worst row. A long one is not small by chance, so a quiet one counts in full."""
    is_long = actual.dim() > 1 and actual.shape[-1] >= _FEW**2
    return damaged_row(actual, true, gap, limits.severe, _NOISE if is_long else 1)


def _runs(rows: Tensor, least_gap: Tensor | float) -> tuple[float, float]:
    """For an average row, the number of distinct values, and the share of its pairs that are tied."""
    starts = torch.nn.functional.pad(rows.sort(1).values.diff(dim=1) > least_gap, (1, 0), value=True)
    places = torch.arange(length := rows.shape[1], device=rows.device)
    ties = places - (places * starts).cummax(1).values
    return starts.sum().item() / len(rows), ties.sum().item() / len(rows) / math.comb(length, 2)


def collapse(site: Site, subject: str, actual: Tensor, true: Tensor) -> Anomaly | None:
    """Whether most of a row's distinct values have become ties, beyond those that any rounding makes."""
    actual, true = _rows(actual), _rows(true)
    if true.shape[1] < _FEW or not true.isfinite().all():
        return None
    wanted, tied = _runs(true, _NOISE * true.abs().amax(1, keepdim=True))
    left, now_tied = _runs(actual.float(), 0.0)
    if wanted - left < max(_FEW - 1, wanted / 2) or now_tied - tied < _TIED:
        return None
    message = (
        f"{subject} has {left:.0f} distinct values where it should have {wanted:.0f}, so their order is lost"
    )
    return Anomaly("precision", site, message, _RANK_EARLIER, {"value": left, "expected": wanted})


def changed_decisions(step: Step, results: list[object]) -> Anomaly | None:
    """Whether rounded operands changed an operator's indices or comparisons, other than at near-ties."""
    for position, actual in enumerate(results):
        if not (isinstance(actual, Tensor) and is_discrete(actual)) or step.shadow is None:
            continue
        true = step.shadow[position]
        if actual.shape != true.shape or not (changed := int((actual != true).sum())):
            continue
        worst = step.worst
        source = (worst and worst.rounded_at) or step.site
        effect = f"{changed} of the {actual.numel()} results of {step.site} change"
        if step.site.op.removeprefix("aten.") in _ORDERING:
            if not _misorders(step, source, actual, true):
                continue
            hint = _RANK_EARLIER
        elif changed >= max(_FEW - 1, _LOST * actual.numel()):
            hint = "compute these values, and what is decided from them, in float32"
        else:
            continue
        message = f"its {'operand' if source == step.site else 'result'} is rounded, so that {effect}"
        return Anomaly("precision", source, message, hint, {"count": changed})
    return None


def _misorders(step: Step, source: Site, actual: Tensor, true: Tensor) -> bool:
    scores, dim = step.call.reals[0], step.call.named("dim")
    given, wanted = (
        each.flatten()[None] if dim is None else each.movedim(dim, -1).reshape(-1, each.shape[dim])
        for each in (step.given(scores), step.true(scores))
    )
    chosen, right = (
        (each.movedim(dim, -1) if dim is not None and each.dim() == scores.dim() else each).reshape(
            len(given), -1
        )
        for each in (actual, true)
    )
    if wanted.numel() < _FEW:
        return False
    # What the wrong choices cost, against the spread of the candidates.
    regret = (wanted.gather(1, chosen) - wanted.gather(1, right)).square().mean()
    if regret >= _LOST**2 * wanted.var(1).mean() or collapse(source, "", given, wanted):
        return True
    # A few high scores among many low ones move neither of those measures.
    at_the_top = (given == given.amax(1, keepdim=True)) & (wanted != wanted.amax(1, keepdim=True))
    return source.op.rstrip("_") in _SATURATING and at_the_top.sum().item() >= (_FEW - 1) * len(given)
