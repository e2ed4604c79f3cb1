"""The local tests. Each asks whether one operator, rather than its operands, made a result go wrong."""

import math
from collections import Counter

import torch
from torch import Tensor

from ..._formats import HALF_DTYPES, name_of
from ..findings import Anomaly, Site, percent
from ..measures import all_finite, distance, holds_sentinel, largest, share_beyond
from ..thresholds import Limits, Thresholds
from .step import Result, Step

# A custom operator is a chain of roundings whose length is unknown.
_CUSTOM_ALLOWANCE = 4
# An amplifier at least multiplies its operands' error by this. Below it, conditioning is not measured.
_JUMP = 4
# A leap puts at least this share of the elements far off, and this number.
_WIDESPREAD, _FEW_FLIPS = 0.05, 16
# Results with an error above this are unrelated to the true ones.
UNRELATED = 0.5

_SCALE_LOSS = "raise loss_scale, as a GradScaler would, or use bfloat16"
_IN_FLOAT32 = "compute this step in float32 and cast its result back"


def overflow(site: Site, subject: str, value: float, dtype: torch.dtype, certain: bool = True) -> Anomaly:
    limit, name = torch.finfo(dtype).max, name_of(dtype)
    if abs(value) > limit:
        message = f"{subject} reaches {value:.4g}, and {name} ends at {limit:.5g}"
    else:
        message = f"{subject} is infinite, though its true value, {value:.4g}, fits in {name}"
    if abs(value) <= limit or dtype is not torch.float16:
        hint = "use a scaled or logarithmic form of this step, or compute it in float64"
    elif site.phase == "backward":
        hint = "lower loss_scale, keep this step in float32, or use bfloat16"
    elif value <= -1e6:
        hint = "for a mask, use torch.finfo(dtype).min or -inf; otherwise keep these values in float32"
    else:
        hint = "keep these values in float32 until they are small again, or use bfloat16"
    values = {"value": value, "limit": limit}
    return Anomaly("overflow", site, message, hint, values, "error" if certain else None)


def underflow(site: Site, subject: str, value: float, dtype: torch.dtype, loss: str) -> Anomaly:
    facts = torch.finfo(dtype)
    least = facts.tiny * facts.eps
    message = (
        f"{subject} {loss}: the true values are at most {value:.3g}, and {name_of(dtype)} "
        f"loses bits below {facts.tiny:.2g} and ends at {least:.2g}"
    )
    hint = f"{_IN_FLOAT32}; an epsilon must be at least {facts.tiny:.2g}"
    values = {"value": value, "limit": least}
    return Anomaly("underflow", site, message, _SCALE_LOSS if site.phase == "backward" else hint, values)


def extreme(values: Tensor) -> float:
    return values[values.abs().argmax()].item()


def not_finite(result: Result) -> Anomaly | None:
    """Why a result holds an infinity or a NaN, unless its operands already account for that."""
    step, actual = result.step, result.actual
    operands = [step.call.operand(tensor) for tensor in step.call.reals]
    if not result.gap.broken and not all(map(all_finite, operands)):
        return None
    if any(anomaly.kind in ("overflow", "nan") for anomaly in step.blame):
        return None
    bad = ~actual.isfinite()
    exact = result.local if (exact := result.exact) is None else exact
    if exact is not None and (own := bad & exact.isfinite()).any():
        if step.blame and (result.true[own].abs() <= torch.finfo(actual.dtype).max).all():
            return None
        if anomaly := _reads_raw_data(result):
            return anomaly
        value = extreme(exact[own])
        if actual[own].isinf().any() or abs(value) > torch.finfo(actual.dtype).max:
            # Past a mask's finfo.min lies the -inf that it stands for. Later results may be scratch.
            certain = actual.dtype in HALF_DTYPES and not (
                result.position or any(map(holds_sentinel, operands))
            )
            return overflow(step.site, "the result", value, actual.dtype, certain)
    elif step.blame:
        return None
    if not result.gap.broken:
        return None
    for tensor, history in step.histories:
        if history.zeroed_by and _zeros_meet(step, tensor, bad):
            return history.zeroed_by
    return new_not_finite(step, actual, bad & result.true.isfinite())


def _zeros_meet(step: Step, operand: Tensor, bad: Tensor) -> bool:
    zeroed = (step.call.operand(operand) == 0) & (step.true(operand) != 0)
    return bool((zeroed & bad if step.call.traits.pointwise else zeroed).any())


def new_not_finite(step: Step, actual: Tensor, bad: Tensor) -> Anomaly:
    what = "NaN" if actual[bad].isnan().any() else "infinite"
    message = f"{int(bad.sum())} of {actual.numel()} results are {what}"
    if step.call.traits.pointwise and step.call.reals:
        given, true = (
            ", ".join(f"{value_of(each).expand(bad.shape)[bad][0].item():.7g}" for each in step.call.reals)
            for value_of in (step.given, step.true)
        )
        message += f"; one has the operands ({given})" + (f" in place of ({true})" if given != true else "")
    hint = f"clamp the operand to the inside of the operator's domain, or {_IN_FLOAT32}"
    return Anomaly("nan", step.site, message, hint, {"count": int(bad.sum())})


def new_zeros(result: Result) -> Anomaly | None:
    """Why some values are zero and their shadows are not. That is harmless unless they become divisors."""
    actual, true, step = result.actual, result.true, result.step
    if actual.count_nonzero() >= true.count_nonzero():
        return None
    inherited = next((history.zeroed_by for _, history in step.histories if history.zeroed_by), None)
    lost = (actual == 0).logical_and_(true != 0)
    wanted = true[lost].abs()
    if actual.dtype in HALF_DTYPES and wanted.min() < torch.finfo(actual.dtype).tiny:
        local = result.local_at(lost)
        if local is not None and (flushed := 2 * local.abs() >= wanted).any():
            loss = f"has {int(flushed.sum())} of its {actual.numel()} values flushed to zero"
            return underflow(step.site, "the result", largest(wanted[flushed]), actual.dtype, loss)
    if inherited := inherited or next((each for each in step.blame if each.kind == "nan"), None):
        return inherited
    value = largest(wanted)
    message = f"rounded operands cancel to exactly zero, where the true values are up to {value:.3g}"
    hint = "use a form without the subtraction, such as log1p, expm1 or logsigmoid, or compute it in float32"
    return Anomaly("precision", step.site, message, hint, {"value": value})


def beyond_bound(result: Result, limits: Limits) -> Anomaly | None:
    """Whether the result is further from float32's, on the same operands, than rounding explains."""
    step, actual = result.step, result.actual
    local = result.local
    if local is None or (error := result.error_of(actual, local)) <= limits.operator:
        return None
    if actual.dtype in HALF_DTYPES and 2 * result.error_of(local.to(actual.dtype), local) > error:
        # Even a correctly rounded result would be as far off.
        if error < limits.severe or step.blame:
            return None
        return underflow(step.site, "the result", largest(local), actual.dtype, f"is off by {percent(error)}")
    if any(anomaly.kind != "precision" for anomaly in step.blame):
        return None
    if anomaly := _reads_raw_data(result):
        return anomaly
    # Rounding inside an operator is magnified as rounding of its operands would be.
    bound = limits.operator * max(1, result.condition(all_operands=True) / 2, _short_sum(result, limits))
    bound *= _CUSTOM_ALLOWANCE if step.call.traits.custom else 1
    if error <= bound:
        return None
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in step.call.reals[:2])
    message = (
        f"the result of shape {tuple(actual.shape)} is {percent(error)} from what float32 gives for the same "
        f"operands{shapes and f', of shape {shapes}'}, and rounding explains {percent(bound)}"
    )
    if result.row:
        message = f"{result.row}, {message}"
    hint = "the operator keeps sums or other intermediate values in low precision; run it in float32"
    if step.rounds_operands:
        hint = "run this step without reduced products, or remove its operands' offset"
    return Anomaly("precision", step.site, message, hint, {"error": error, "bound": bound})


def _short_sum(result: Result, limits: Limits) -> float:
    """The bound's factor for a sum. Under 2 / eps terms it cannot stall, and errs as a random walk."""
    terms = max((tensor.numel() for tensor in result.step.call.reals), default=0) / result.actual.numel()
    return math.sqrt(terms) / 4 if terms < 2 / limits.eps else 1


def _reads_raw_data(result: Result) -> Anomaly | None:
    """Detect a custom kernel that reads any dtype as float32, by its being wrong in float64 too."""
    step = result.step
    if not step.call.traits.custom or (local := result.local) is None:
        return None
    if (exact := result.exact) is None or distance(exact, local).error < UNRELATED:
        return None
    message = (
        f"its results in {name_of(result.actual.dtype)} and in float64 are unrelated to those in float32"
    )
    hint = "it assumes float32 data; cast its inputs, as hw.amp.register_autocast(op, torch.float32) does"
    return Anomaly("unsupported", step.site, message, hint)


def amplification(result: Result, limits: Limits, thresholds: Thresholds) -> Anomaly | None:
    """Whether an ill-conditioned operator, such as a subtraction that cancels, magnified rounding errors."""
    step, error, row, worst = result.step, result.error, result.row, result.step.worst
    site_is_forward = step.site.phase == "forward"
    before = worst.error if worst else 0.0
    if step.blame or error < max(limits.severe, _JUMP * before):
        return None
    factor = result.condition(all_operands=step.rounds_operands)
    # A few sums of random terms can all be small by chance, and many cannot. Nor can a row's yardstick.
    if factor < thresholds.amplification * (1 if row else 16 ** (1 / result.actual.numel())):
        return None
    if row and error > factor * limits.eps:
        return None  # more than rounding would make it, so an earlier step has flipped
    if worst and worst.amplified_by and site_is_forward:
        return worst.amplified_by  # as for the sine and cosine of one angle
    size, value = max(largest(step.true(tensor)) for tensor in step.call.reals), largest(result.true)
    site, subject = step.site, "it"
    message = (
        f"magnifies rounding {factor:.3g} times: operands of up to {size:.4g} give results of up to "
        f"{value:.4g}, which are off by {percent(error)}{f' {row}' if row else ''}"
    )
    source = worst.rounded_at if worst else None
    if source and site_is_forward and result.actual.dtype not in HALF_DTYPES and not step.rounds_operands:
        site, subject = source, f"its result is rounded, and then {step.site}"  # which is itself in float32
    hint = "compute the operands and this step in float32, without reduced products, or remove their offset"
    values = {"error": error, "amplification": factor, "operand": size}
    anomaly = Anomaly("precision", site, f"{subject} {message}", hint, values, amplifies=True)
    anomaly.harmless_below = 2 * before  # as when a straight-through estimator adds back what it subtracted
    if worst and site_is_forward:
        worst.amplified_by = anomaly
    return anomaly


def leap(result: Result, limits: Limits, thresholds: Thresholds) -> Anomaly | None:
    """The operator at which this severe error arose in one go. Without one, it is drift."""
    step, error, worst = result.step, result.error, result.step.worst
    if not limits.severe <= error < math.inf or worst is None:
        return None
    if error < thresholds.amplification / _JUMP * worst.error:
        return worst.leap
    # A ReLU or a maximum flips a few elements at near-ties, whatever the rounding.
    far = limits.severe * result.gap.size / math.sqrt(result.actual.numel())
    if share_beyond(result.actual, result.true, far) < max(_WIDESPREAD, _FEW_FLIPS / result.actual.numel()):
        return None
    message = (
        f"operands that are off by {percent(worst.error)} give a result of shape "
        f"{tuple(result.actual.shape)} that is off by {percent(error)}"
    )
    hint = "it is sensitive to the rounding of its operands; compute them, and this step, in float32"
    return Anomaly("precision", step.site, message, hint, {"error": error})


def lost_integers(step: Step) -> Anomaly | None:
    """Detect whole numbers, such as positions, that were rounded in half before a cast to integers."""
    operand = step.call.reals[0]
    given, true = step.given(operand), step.true(operand)
    wrong = given != true
    if operand.dtype not in HALF_DTYPES or step.blame or not wrong.any() or true.frac().any():
        return None
    value, expected = given[wrong][0].item(), true[wrong][0].item()
    message = (
        f"{int(wrong.sum())} whole numbers were rounded in {name_of(operand.dtype)} before they became "
        f"integers, as {expected:.0f} was to {value:.0f}"
    )
    hint = "keep counts and positions in an integer dtype, or in float32"
    return Anomaly("precision", step.site, message, hint, {"value": value, "expected": expected}, "error")


class Absorptions:
    """Counts, for each site, the updates that left a value as it was while its shadow moved."""

    def __init__(self) -> None:
        self._visits: Counter[Site] = Counter()
        self._lost: Counter[Site] = Counter()

    def test(self, result: Result, limits: Limits, thresholds: Thresholds) -> Anomaly | None:
        step, actual, site = result.step, result.actual, result.step.site
        if step.blame or not step.call.traits.pointwise or actual.dtype not in HALF_DTYPES:
            return None
        self._visits[site] += 1
        if self._visits[site] < thresholds.absorptions:
            return None
        stalled = (
            (actual == step.call.operand(each)) & (result.true != step.true(each)) & (actual != 0)
            for each in step.call.reals
            if each.shape == actual.shape
        )
        # Any sum loses the odd small term. One that stalls loses most.
        if not any(2 * int(each.sum()) >= actual.numel() for each in stalled):
            return None
        self._lost[site] = count = self._lost[site] + 1
        if count < thresholds.absorptions or result.gap.error < limits.severe:
            return None
        value, true = largest(actual), largest(result.true)
        message = (
            f"{count} updates so far were too small to change a {name_of(actual.dtype)} value, "
            f"which stalls at {value:.4g} when it should be {true:.4g}"
        )
        hint = "keep the running value in float32, or use one reduction such as sum or cumsum"
        return Anomaly("precision", site, message, hint, {"value": value, "expected": true, "count": count})
