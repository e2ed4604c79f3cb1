"""A mode's run. Each operator is repeated on shadows, tested, and passes on the blame for its error."""

import contextlib
import dataclasses
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ... import precision
from ..._formats import HALF_DTYPES, name_of
from ..._internals import dispatch, operators
from ...precision._names import SETTINGS, Settings
from ..findings import Anomaly, Location, Phase, Site, percent
from ..measures import PIECE, all_finite, damaged_row, distance, holds_sentinel, largest
from ..running.calls import Call, is_real, wider
from ..running.observer import Observer
from ..running.reference import CONSTANT, REINTERPRET, Constants
from ..running.runs import AS_IS
from ..running.sites import Sites
from ..running.state import WorkingCopy
from ..thresholds import Thresholds
from . import causes, signals
from .causes import Absorptions, amplification, beyond_bound, extreme, overflow, underflow
from .monitors import AutocastMonitor, CacheMonitor, OverflowMonitor
from .shadows import History, Shadows
from .step import Result, Step, pick, redo_in_one_thread

# From this many elements, a matrix of the user's serves as a shadow itself, and is not copied.
_BORROWED = 1 << 16


class Tracer(Observer):
    def __init__(self, sites: Sites, mode: str, thresholds: Thresholds, constants: Constants) -> None:
        super().__init__(sites)
        if mode in (AS_IS, "ieee"):
            settings, eps = Settings(), torch.finfo(torch.float16).eps  # until bfloat16 is met
        else:
            settings, eps = SETTINGS[mode], precision.mode(mode).eps
        self.mode, self.shadows = mode, Shadows()
        self.thresholds, self.limits = thresholds, thresholds.limits(eps)
        self.anomalies: dict[Anomaly, None] = {}  # in order
        self.escaped: set[Anomaly] = set()  # those that reached a Python number or an integer
        self.misleading: set[Anomaly] = set()  # those that changed an index or a comparison
        self.has_flipped = False  # whether any index or comparison differs, if only at a near-tie
        self.errors: dict[tuple[str, Phase], float] = {}  # of each module's last result
        self.site_errors: dict[Site, float] = {}  # and of each site's
        self.in_half: dict[Site, bool] = {}  # whether a site had a half result
        self.first_severe: dict[Phase, Site] = {}
        self.last: dict[Phase, Site] = {}
        self.first_opaque: Site | None = None  # a custom function or operator that was given half values
        self.first_nan: Anomaly | None = None  # even one that float32 shares
        self.reinterpreted: Anomaly | None = None
        self._rounds_products = settings.products is not None
        self._autocast = AutocastMonitor(settings.autocast_dtype) if settings.autocast_dtype else None
        self._has_halves = False
        self._cache = CacheMonitor()
        self._originals = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]()  # of float32 copies
        self._absorptions = Absorptions()
        self._overflows = OverflowMonitor()
        self._constants = constants
        self._constants_made: Counter[Location] = Counter()

    def note_inputs(self, copies: list[WorkingCopy]) -> None:
        for name, tensor, given in copies:
            if is_real(tensor) and tensor.dtype in HALF_DTYPES and given.dtype is not tensor.dtype:
                self._add_cast(name, tensor.detach(), given.detach())
            elif (
                is_real(tensor)
                and _can_borrow(given)
                and given.untyped_storage() is not tensor.untyped_storage()
            ):
                self._originals[tensor.untyped_storage()] = given.detach()

    def _add_cast(self, name: str, tensor: Tensor, given: Tensor) -> None:
        if tensor.numel() and tensor.shape == given.shape:
            borrow = _can_borrow(given)
            self.shadows.write(
                tensor, given.to(torch.float32, copy=not borrow), History(untested_cast=name), borrow
            )

    def _original(self, call: Call) -> Tensor | None:
        """For a cast of a weight that is still as the user gave it, the user's own tensor."""
        if call.op is not operators.CAST or not call.reals or call.kwargs.get("dtype") not in HALF_DTYPES:
            return None
        original = self._originals.get((weight := call.reals[0]).untyped_storage())
        is_same = original is not None and not self.shadows.history(weight) and torch.equal(weight, original)
        return original if is_same else None

    def observe(self, call: Call, site: Site) -> Any:
        traits = call.traits
        if not traits.computes:
            self._look_at_view(call, site)
            return self.execute(call, site)
        call.keep_operands()
        for tensor in call.reals:
            self._test_cast(tensor, site)
        rng_state = torch.get_rng_state() if traits.custom else None
        returned = self.execute(call, site)
        drew = traits.random or (rng_state is not None and not torch.equal(rng_state, torch.get_rng_state()))
        step = Step(call, site, self.shadows, self._rounds_products)
        every = call.results(returned)
        results = {at: each for at, each in enumerate(every) if is_real(each) and each.numel()}
        explained = None
        if not results and call.op in (operators.ITEM, operators.CAST):
            self.escaped |= step.blame
            dtype = call.kwargs.get("dtype")
            is_integer = dtype and not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
            if step.histories and is_integer:
                self._record(explained := causes.lost_integers(step))
        repeat = traits.repeatable and not drew
        is_watched = bool(step.histories) and (site.phase == "forward" or bool(step.blame))
        flipped = repeat and is_watched and step.would_differ(every)
        self.has_flipped |= flipped
        misled = flipped and bool(step.blame)
        if flipped and not (misled or explained):
            self.misleading.update(filter(None, [signals.changed_decisions(step, every)]))
        if repeat and site.phase == "backward":
            redo_in_one_thread(step, results)
        elif misled:
            self.misleading |= step.blame
        self._overflows.follow(step, results, repeat and not misled)
        if results:
            halves = any(each.dtype in HALF_DTYPES for each in results.values())
            self.in_half[site] = halves or self.in_half.get(site, False)
        if site.phase == "forward" and any(each.dtype in HALF_DTYPES for each in call.reals):
            self.first_opaque = self.first_opaque or self.sites.function or (site if traits.custom else None)
        self.last[site.phase] = site
        if self._autocast and results:
            self._record(self._autocast.test(call, site, self.sites, list(results.values())))
        if results:
            self._record(self._cache.test(call, site, self.sites, list(results.values())))
        self._follow(step, results, repeat)
        return returned

    def _follow(self, step: Step, results: dict[int, Tensor], repeat: bool) -> None:
        halves = {each.dtype for each in (*step.call.reals, *results.values()) if each.dtype in HALF_DTYPES}
        for dtype in halves:  # code may pin a coarser format than the mode's
            if torch.finfo(dtype).eps > self.limits.eps:
                self.limits = self.thresholds.limits(torch.finfo(dtype).eps)
        self._has_halves |= bool(halves)
        inexact = bool(halves or step.histories or step.rounds_operands)
        judged, original = [], self._original(step.call)
        if original is not None:
            step.shadow = [original]
        for position, actual in results.items():
            if inexact or (step.site.op in signals.SQUASHING and self._has_halves):
                true = pick(step.shadow, position, actual) if repeat else None
            else:
                true = None if all_finite(actual) or not repeat else actual.clone()
            history = None
            if true is not None:
                history = self._judge(Result(step, position, actual, true, distance(actual, true)))
            elif step.blame and not step.call.traits.random:
                true, history = actual.to(wider(actual.dtype), copy=True), History(blame=step.blame)
            judged.append((actual, true, history))
        # Only now, since the tests read the shadows of operands that were overwritten.
        for actual, true, history in judged:
            if true is None or history is None:
                self.shadows.make_exact(actual)
            else:
                self.shadows.write(actual, true, history, borrow=true is original)

    def _judge(self, result: Result) -> History | None:
        step, gap, limits = result.step, result.gap, self.limits
        site, error = step.site, gap.error
        if error == 0 and gap.finite:
            self._record_error(result, frozenset())
            # Whole logits are exact, and so is their sigmoid in float32, until it is cast.
            squashed_at = signals.squashing(result, limits) if site.phase == "forward" else None
            return squashed_at and History(squashed_at=squashed_at)
        anomaly = None
        if not gap.finite:
            anomaly = causes.not_finite(result)
            if anomaly and (anomaly.kind, anomaly.severity) == ("overflow", "error"):
                self._overflows.add(anomaly, step)
            if self.first_nan is None and (nans := result.actual.isnan()).any():
                self.first_nan = causes.new_not_finite(step, result.actual, nans)
        if anomaly is None and not gap.broken and error > min(limits.operator, limits.visible):
            anomaly = (
                beyond_bound(result, limits)
                or amplification(result, limits, self.thresholds)
                or self._absorptions.test(result, limits, self.thresholds)
            )
        is_forward = site.phase == "forward"
        # In backward, rows cancel wherever a gradient is nearly zero, so only a sum's own error is sought.
        may_stall = result.actual.dim() > 1 and not (step.call.traits.product or step.call.traits.pointwise)
        by_row = step.blame or (anomaly is None and (is_forward or may_stall))
        row = damaged_row(result.actual, result.true, gap, limits.severe) if by_row else None
        in_row = dataclasses.replace(result, row=row) if row else None
        if in_row and anomaly is None and not step.blame:
            anomaly = beyond_bound(in_row, limits)
            if is_forward:
                anomaly = anomaly or amplification(in_row, limits, self.thresholds)
        if anomaly and anomaly.site is site and anomaly.kind != "unsupported" and step.call.traits.custom:
            self._look_inside(step.call, anomaly)
        self._record(anomaly)
        blame = self._inherited(result).union(self._inherited(in_row) if in_row else ())
        if gap.finite:
            blame -= self._overflows.harmless
        blame = blame.union(filter(None, [anomaly]))
        self._record_error(result, blame)
        history = History(error, blame, self._rounded_at(result), causes.new_zeros(result))
        if not blame and gap.finite:
            history.leap = causes.leap(result, limits, self.thresholds)
            history.lost_signal = signals.lost_signal(result, limits) if is_forward else None
        history.squashed_at = signals.squashing(result, limits) if is_forward else None
        return history

    def _record_error(self, result: Result, blame: frozenset[Anomaly]) -> None:
        """Record the growth of error, but not that of a gradient which cancels to nothing."""
        site, error = result.step.site, result.gap.error
        cancelled = error > 1 and any(each.amplifies and each.site.phase == "backward" for each in blame)
        if result.position == 0 and not cancelled:
            self.errors[site.module, site.phase] = self.site_errors[site] = error
            if error >= self.limits.severe:
                self.first_severe.setdefault(site.phase, site)

    def _look_inside(self, call: Call, anomaly: Anomaly) -> None:
        """Trace the PyTorch operators inside a faulty custom one, and report the first of them that fails."""
        if call.written or not all(tensor.is_cpu for tensor in call.tensors):
            return
        inner = Tracer(Sites({}, anomaly.site.location), self.mode, self.thresholds, {})
        inner.limits = self.limits
        with contextlib.suppress(Exception), inner:
            dispatch.cpu_kernel(call.op)(*call.args, **call.kwargs)
        faults = (each for each in inner.anomalies if each.kind != "autocast" and each.severity != "note")
        if cause := next(faults, None):
            anomaly.kind, anomaly.hint, anomaly.values = cause.kind, cause.hint, cause.values
            anomaly.message = f"inside it, in {cause.site}, {cause.message}"
            anomaly.severity = cause.severity

    def _rounded_at(self, result: Result) -> Site | None:
        step = result.step
        rounds = result.actual.dtype in HALF_DTYPES or (step.rounds_operands and step.call.traits.product)
        return step.site if rounds or step.worst is None else step.worst.rounded_at

    def _inherited(self, result: Result) -> frozenset[Anomaly]:
        """The blame of those operands whose errors would show in the result by themselves."""
        step, error = result.step, result.error
        if not step.blame:
            return step.blame
        if not result.gap.finite:
            return self._inherited_with_infinities(result)
        if error < self.limits.visible:
            return frozenset()
        blames = {history.blame for _, history in step.histories}
        kept = step.blame
        if len(blames) > 1 or len(step.histories) < len(step.call.reals):
            least = max(self.limits.visible, error / 4)
            kept = frozenset().union(*(each for each in blames if each and result.error_from(each) >= least))
        kept = frozenset(each for each in kept if error >= each.harmless_below)
        # An infinity that was no fault in itself has now gone, as a mask's does in a softmax.
        return frozenset(each for each in kept if each.kind != "overflow" or each.severity)

    def _inherited_with_infinities(self, result: Result) -> frozenset[Anomaly]:
        """The blame of the operands that are not finite, and of the others only if their own errors show."""
        step = result.step
        spoilt = (history.blame for x, history in step.histories if not all_finite(step.call.operand(x)))
        if not (kept := frozenset[Anomaly]().union(*spoilt)):
            return step.blame
        others = {history.blame for _, history in step.histories if not history.blame <= kept}
        return kept.union(*(each for each in others if result.error_from(each) >= self.limits.visible))

    def _record(self, anomaly: Anomaly | None) -> None:
        if anomaly:
            self.anomalies[anomaly] = None

    def _look_at_view(self, call: Call, site: Site) -> None:
        if not call.reals or (tensor := call.reals[0]).dtype not in HALF_DTYPES:
            return
        if call.op is CONSTANT:
            earlier, position = self._constants.get(site.location, []), self._constants_made[site.location]
            self._constants_made[site.location] += 1
            if position < len(earlier) and torch.equal(earlier[position].to(tensor.dtype), tensor):
                self._add_cast("the constant", tensor, earlier[position])
                self._test_cast(tensor, site._replace(op="torch.tensor"))
        elif call.op is REINTERPRET and call.args[1].itemsize == 4 and self.reinterpreted is None:
            narrow, wide = name_of(tensor.dtype), name_of(call.args[1])
            message = f"it reads {narrow} data as {wide}, which is twice as wide"
            hint = "this code assumes float32 data; call .float() first"
            self.reinterpreted = Anomaly("unsupported", site, message, hint)

    def _test_cast(self, tensor: Tensor, site: Site) -> None:
        """Test an input or weight for what its cast lost. That was before the run, so blame its first use."""
        history = self.shadows.history(tensor)
        if history is None or not history.untested_cast:
            return
        name, history.untested_cast = history.untested_cast, ""
        whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
        true = self.shadows.values(whole)
        assert true is not None
        gap = distance(whole, true)
        history.error, history.rounded_at, anomaly = gap.error, site, None
        if gap.broken:
            lost = true[whole.isinf() & true.isfinite()]
            anomaly = overflow(site, name, extreme(lost), tensor.dtype, not holds_sentinel(lost))
        elif gap.error >= self.limits.severe:
            anomaly = underflow(site, name, largest(true), tensor.dtype, f"is off by {percent(gap.error)}")
        elif whole.count_nonzero() < true.count_nonzero():
            value = largest(true[whole == 0])
            history.zeroed_by = underflow(site, name, value, tensor.dtype, "has values flushed to zero")
        if anomaly:
            self._record(anomaly)
            history.blame = frozenset({anomaly})
        elif drowned := signals.drowning(site, name, whole[:PIECE], true[:PIECE], self.limits):
            history.lost_signal = dataclasses.replace(drowned, hint="remove the offset before the cast")


def _can_borrow(given: Tensor) -> bool:
    """Batch norm writes its statistics without declaring it, but they are vectors."""
    return is_real(given) and given.dtype is torch.float32 and given.dim() > 1 and given.numel() >= _BORROWED
