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
from .shadows import History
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
SQUASHING = ("aten.sigmoid", "aten.tanh", "aten.erf", "aten._softmax", "aten.reciprocal")
_ADDING = ("aten.add", "aten.sub")
_COPYING = ("aten.cat", "aten.stack", "aten.index", "aten.gather", "aten.flip", "aten.masked_fill")
# From here on, a logit's steps in bfloat16 change its odds by more than 1%.
_LARGE_SCORE = 2
_UNTRAINED = "none is needed if the values are just alike, as a mean's or an untrained model's are"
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
    return Anomaly("precision", site, message, _UNTRAINED, {"error": noise / spread, "value": offset}, "note")


def lost_signal(result: Result, limits: Limits) -> Anomaly | None:
    """Where the result lost a small signal. That is harmless unless it goes on to be an output."""
    step = result.step
    earlier = next((history.lost_signal for _, history in step.histories if history.lost_signal), None)
    is_scaled = step.site.op.rstrip("_") in ("aten.mul", "aten.div") and len(step.call.reals) == 1
    if earlier and (is_scaled or step.call.op is CAST or step.site.op in _COPYING):
        return earlier
    drowned = drowning(step.site, "the result", result.actual, result.true, limits)
    if drowned and not earlier and step.site.op.rstrip("_") in _ADDING:  # the code added the offset
        drowned.severity, drowned.hint = None, _KEEP_WIDE
    return (drowned and (earlier or drowned)) or _absorbed(result)


def squashing(result: Result, limits: Limits) -> Site | None:
    """Where some of these values were pressed so near to a limit of ±1 that they cannot be told from it."""
    step = result.step
    if step.site.op.rstrip("_") in SQUASHING:
        gaps = 1 - _rows(result.true).abs()
        if ((gaps >= 0) & (gaps < limits.eps / 4)).sum() >= _FEW - 1:
            return step.site
    if step.call.traits.pointwise or step.call.op is CAST or step.site.op in _COPYING:
        return next((history.squashed_at for _, history in step.histories if history.squashed_at), None)
    return None


def _absorbed(result: Result) -> Anomaly | None:
    step, actual = result.step, result.actual
    if step.site.op.rstrip("_") not in _ADDING or actual.dtype not in HALF_DTYPES:
        return None
    for large in step.call.reals if len(step.call.reals) == 2 and actual.numel() >= _FEW**2 else ():
        before, given = (
            _rows(each.expand(actual.shape)) for each in (step.true(large), step.call.operand(large))
        )
        change = _rows(result.true) - before
        lost = (_rows(actual) == given) & (change.abs() > _NOISE * before.abs())
        # A constant, such as an epsilon, is no signal.
        if 2 * int(lost.sum()) >= lost.numel() and change.std() > _LOST * change.abs().mean():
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


def _collapse(actual: Tensor, true: Tensor) -> tuple[float, float] | None:
    """The numbers of distinct values, actual and true, if there are more ties than any rounding makes."""
    if true.shape[1] < _FEW:
        return None
    wanted, tied = _runs(true, _NOISE * true.abs().amax(1, keepdim=True))
    left, now_tied = _runs(actual.float(), 0.0)
    return (left, wanted) if wanted - left >= max(_FEW - 1, wanted / 2) and now_tied - tied >= _TIED else None


def _unmasked(actual: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    """With the mean of the finite values in place of a mask's infinities."""
    is_finite = true.isfinite()
    mean = true.where(is_finite, torch.nan).nanmean()
    return actual.where(is_finite, mean), true.where(is_finite, mean)


def ties(history: History, site: Site, name: str, output: Tensor, true: Tensor) -> Anomaly | None:
    """Whether an output's distinct values have become equal."""
    actual, true = _unmasked(_rows(output), _rows(true))
    site = history.squashed_at or site
    if counts := _collapse(actual, true):
        message = (
            f"{name} has {counts[0]:.0f} distinct values where it should have {counts[1]:.0f}, so they tie"
        )
        anomaly = Anomaly(
            "precision", site, message, _RANK_EARLIER, {"value": counts[0], "expected": counts[1]}
        )
        is_head = site.op.endswith(("mm", "mv", *_ADDING)) and true.abs().median() >= _LARGE_SCORE
        if not (is_head or history.squashed_at):
            anomaly.severity, anomaly.hint = "note", _UNTRAINED
        return anomaly
    at_the_top = true[actual == actual.amax()]
    if history.squashed_at and (count := len(at_the_top.float().unique())) >= _FEW:
        message = f"the {count} highest values of {name} are equal, and should not be"
        hint = f"none is needed unless they are ranked; if so, {_RANK_EARLIER}"
        return Anomaly("precision", site, message, hint, {"count": count}, "note")
    return None


def changed_decisions(step: Step, results: list[object]) -> Anomaly | None:
    """Whether rounded operands changed an operator's indices or comparisons, other than at near-ties."""
    for position, actual in enumerate(results):
        if not (isinstance(actual, Tensor) and is_discrete(actual)) or step.shadow is None:
            continue
        true = step.shadow[position]
        if actual.shape != true.shape or not (changed := int((actual != true).sum())):
            continue
        worst, wrong = step.worst or History(), actual != true
        source = worst.rounded_at or step.site
        effect = f"{step.site} gives {actual[wrong][0].item()} in place of {true[wrong][0].item()}"
        effect += f", and differs in {changed} of its {actual.numel()} results" * (changed > 1)
        if step.site.op.removeprefix("aten.") in _ORDERING:
            source = worst.squashed_at or source
            if not _misorders(step, worst.squashed_at is not None, actual, true):
                continue
            hint = _RANK_EARLIER
        elif changed >= max(_FEW - 1, _LOST * actual.numel()):
            hint = "compute these values, and what is decided from them, in float32"
        else:
            continue
        message = f"its {'operand' if source == step.site else 'result'} is rounded, so that {effect}"
        return Anomaly("precision", source, message, hint, {"count": changed})
    return None


def _misorders(step: Step, is_squashed: bool, actual: Tensor, true: Tensor) -> bool:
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
    # A few high scores among many low ones move neither of the measures below.
    at_the_limit = (given == given.amax()) & (wanted != wanted.amax(1, keepdim=True))
    if is_squashed and ((at_the_limit.sum(1) >= _FEW - 2) & (chosen != right).any(1)).any():
        return True
    if wanted.numel() < _FEW:
        return False
    given, wanted = _unmasked(given, wanted)
    # What the wrong choices cost, against the spread of the candidates.
    regret = (wanted.gather(1, chosen) - wanted.gather(1, right)).square().mean()
    return bool(regret >= _LOST**2 * wanted.var(1).mean() or _collapse(_rows(given), _rows(wanted)))
