"""Tests that span several operators: of autocast's dtypes, and of what becomes of an overflow."""

import weakref

import torch
from torch import Tensor

from ..._formats import HALF_DTYPES, name_of
from ..._internals import operators
from ..findings import Anomaly, Location, Site, percent
from ..measures import all_finite, distance
from ..running.calls import Call
from ..running.sites import Sites
from .step import Step, pick


class AutocastMonitor:
    """Finds the operators that ignore autocast's dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._in_half: tuple[int, int] | None = None  # the last call from Python that touched half values
        self._pinned: set[tuple[str, Location]] = set()  # the forward calls that used the other half dtype

    def test(self, call: Call, site: Site, sites: Sites, results: list[Tensor]) -> Anomaly | None:
        given, made = {each.dtype for each in call.reals}, {each.dtype for each in results}
        if given.intersection(HALF_DTYPES) or self._dtype in made:
            self._in_half = sites.instruction
        wanted = name_of(self._dtype)
        other = next(iter(made.intersection(HALF_DTYPES) - {self._dtype}), None)
        if other and site.phase == "forward":
            self._pinned.add((site.module, (sites.function or site).location))
        if other and other not in given:
            if site.phase == "forward":
                message = f"it makes {name_of(other)} values under {wanted} autocast"
                hint = (
                    "unless that is meant, take the dtype from torch.get_autocast_dtype or from the input; "
                    "cuDNN's recurrent layers always run in float16 under autocast"
                )
                return Anomaly("autocast", site, message, hint, severity="note")
            if site.inside and (site.module, site.location) not in self._pinned:
                message = f"backward runs in {name_of(other)} after a forward in {wanted}"
                hint = "decorate the function with hw.amp.autocast_function, and name no dtype in backward"
                return Anomaly("autocast", site, message, hint, severity="error")
        matrices = [operand for operand in call.reals if operand.dim() > 1]
        heavy = (call.traits.product or call.traits.custom) and len(matrices) > 1
        # A function that takes half operands and widens them itself has followed autocast.
        heavy &= sites.instruction != self._in_half
        if heavy and site.phase == "forward" and made | {each.dtype for each in matrices} == {torch.float32}:
            message = f"it stays in float32 under {wanted} autocast"
            hint = "unless that is meant, cast its inputs with hw.amp.autocast_function or register_autocast"
            return Anomaly("autocast", site, message, hint, severity="note")
        return None


class CacheMonitor:
    """Finds the weights that autocast takes from its cache after they have changed."""

    def __init__(self) -> None:
        # By a cast's storage: the weight, and until the cast's first use, the call from Python that made it.
        self._casts = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, object]]()

    def test(self, call: Call, site: Site, sites: Sites, results: list[Tensor]) -> Anomaly | None:
        if site.phase == "backward":
            return None
        if call.op is operators.CAST and call.reals:
            (source,), (cast,) = call.reals, results
            if source.requires_grad and source.is_leaf and source.itemsize > cast.itemsize:
                self._casts[cast.untyped_storage()] = source, sites.instruction
            return None
        for operand in call.reals:
            weight, maker = self._casts.pop(storage := operand.untyped_storage(), (None, None))
            # Autocast uses its cast within the call that made it. Any other is the user's own.
            if weight is None or maker not in (None, sites.instruction):
                continue
            if maker is None and weight.numel() * operand.itemsize == storage.nbytes():
                fresh = weight.detach().to(operand.dtype)
                cached = fresh.new_empty(0).set_(storage, 0, fresh.shape, fresh.stride())
                if error := distance(cached, fresh).error:
                    message = (
                        f"autocast reuses its cast of a weight of shape {tuple(weight.shape)}, which has "
                        f"changed by {percent(error)} since"
                    )
                    hint = "change weights outside the block, or then call torch.clear_autocast_cache()"
                    return Anomaly("autocast", site, message, hint, {"error": error}, "error")
            self._casts[storage] = weight, None
        return None


class OverflowMonitor:
    """Makes an overflow a note if its infinities vanish and change nothing, as in a saturated tanh."""

    def __init__(self) -> None:
        self.harmless: set[Anomaly] = set()

    def add(self, anomaly: Anomaly, step: Step) -> None:
        limit = anomaly.values["limit"]
        # A constant that does not fit, such as a mask's -1e9, overflows whatever the inputs are.
        constant = any(isinstance(each, int | float) and abs(each) > limit for each in step.call.values)
        # So does such a mask, or a weight, that is kept in float32 and cast later.
        exact = step.call.op is operators.CAST and not step.histories
        if not (constant or exact):
            self.harmless.add(anomaly)

    def follow(self, step: Step, results: dict[int, Tensor], comparable: bool) -> None:
        anomalies = self.harmless & step.blame
        if not anomalies or all(all_finite(step.call.operand(each)) for each in step.call.reals):
            return
        # What is infinite in float32 too has no true value to compare with.
        comparable &= all(
            all_finite(step.true(each)) for each, history in step.histories if history.blame & anomalies
        )
        if not comparable or _changes_a_result(step, results):
            self.harmless -= anomalies
            for anomaly in anomalies:
                anomaly.severity = "error"
        elif results and all(map(all_finite, results.values())):
            for anomaly in anomalies:
                anomaly.severity = "note"


def _changes_a_result(step: Step, results: dict[int, Tensor]) -> bool:
    """Whether a finite result would be another, were the true values put in place of the infinities.

    The test is made element by element, since a small value that became zero may be scaled up later.
    """

    def mend(tensor: Tensor) -> Tensor:
        given = step.given(tensor)
        return torch.empty_like(given).copy_(given.where(given.isfinite(), step.true(tensor)))

    mended = step.repeat(mend)
    for position, actual in results.items():
        ours, theirs = pick(step.local, position, actual), pick(mended, position, actual)
        if ours is None or theirs is None:
            return True
        facts = torch.finfo(actual.dtype)
        alike = torch.isclose(ours, theirs, rtol=facts.eps / 2, atol=facts.tiny * facts.eps / 2)
        if (actual.isfinite() & ~alike).any():
            return True
    return False
