"""The two runs at full precision: float32 shows that the target works, and float64 is the reference."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..._containers import tensors_in
from ..._formats import FORMATS
from ..._internals.tensors import is_plain
from ..findings import Location, Site
from ..measures import extent
from .calls import Call, is_real
from .observer import Observer
from .sites import Sites, module_calls
from .state import State, WorkingCopy, attributes_restored, autograd_state_restored, members

CONSTANT = torch.ops.aten.lift_fresh.default  # what `torch.tensor` ends in
REINTERPRET = torch.ops.aten.view.dtype
_LARGEST_CONSTANT = 1 << 16

Constants = dict[Location, list[Tensor]]  # what each line gave to `torch.tensor`


class Reference(Observer):
    """Records the range at each site. With `lift`, it overrules code that pins a narrower dtype."""

    def __init__(self, sites: Sites, lift: torch.dtype | None) -> None:
        super().__init__(sites)
        self._lift = lift
        self.extents: dict[Site, tuple[float, float]] = {}
        self.may_read_bits = False  # whether some code could depend on the size of an element

    def observe(self, call: Call, site: Site) -> Any:
        self.may_read_bits |= call.traits.custom or call.op is REINTERPRET or self.sites.function is not None
        if not call.traits.computes and call.reals and "dtype" not in call.kwargs:
            return self.execute(call, site)
        call = self._lifted(call)
        returned = self.execute(call, site)
        for result in call.results(returned) if call.traits.computes else ():
            if is_real(result) and result.numel():
                least, greatest = extent(result)
                before = self.extents.get(site, (least, greatest))
                self.extents[site] = min(least, before[0]), max(greatest, before[1])
        return returned

    def _lifted(self, call: Call) -> Call:
        dtype = self._lift
        if dtype is None:
            return call
        dtypes = {each.dtype for each in call.tensors} | {x for x in call.values if type(x) is torch.dtype}
        if call.written or not any(each in FORMATS and each.itemsize < dtype.itemsize for each in dtypes):
            return call
        args, kwargs = call.converted(lambda x: x.to(torch.promote_types(x.dtype, dtype)), dtype)
        return Call(call.op, tuple(args), kwargs)


class Baseline(Reference):
    """The float32 run. It also finds the modules and tensors that the target uses but is not given."""

    def __init__(self, sites: Sites, lift: torch.dtype | None, state: State) -> None:
        super().__init__(sites, lift)
        self._state = state
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._tensors: list[weakref.ref[Tensor]] = []
        self._modules: list[nn.Module] = []
        self._inner: set[int] = set()  # those that were reached from inside a module
        self._undo = ExitStack()
        # `torch.tensor` rounds before any operator runs, so only this run can tell what the values were.
        self.constants: Constants = defaultdict(list)
        self.activation_bytes = 0  # the most that forward's results took at once
        self._live_bytes = 0

    def note_inputs(self, copies: list[WorkingCopy]) -> None:
        self._known.update(tensor.untyped_storage() for _, tensor, _ in copies if is_plain(tensor))

    def observe(self, call: Call, site: Site) -> Any:
        if call.op is CONSTANT:
            if call.reals and call.reals[0].numel() <= _LARGEST_CONSTANT:
                self.constants[site.location].append(call.reals[0].clone())
        else:
            for tensor in filter(is_plain, call.tensors):
                if tensor.untyped_storage() not in self._known:
                    self._capture(tensor)
        returned = super().observe(call, site)
        if call.op is CONSTANT or not call.tensors or call.traits.computes or "empty" in call.traits.name:
            fresh = (each for each in call.results(returned) if isinstance(each, Tensor) and is_plain(each))
            for storage in {
                each.untyped_storage() for each in fresh if each.untyped_storage() not in self._known
            }:
                self._known.add(storage)
                if site.phase == "forward" and storage.device.type == "cpu":
                    self._count(storage.nbytes())
                    weakref.finalize(storage, self._count, -storage.nbytes())
        return returned

    def _count(self, size: int) -> None:
        self._live_bytes += size
        self.activation_bytes = max(self.activation_bytes, self._live_bytes)

    def _capture(self, tensor: Tensor) -> None:
        self._tensors.append(weakref.ref(tensor))
        if calls := module_calls():
            passed = tensors_in((calls[-1]["args"], calls[-1]["kwargs"]), (), members)
            if not any(each is tensor for each in passed):
                self._inner.add(id(tensor))
        self._undo.enter_context(autograd_state_restored(tensor))
        storage = tensor.untyped_storage()
        self._known.add(storage)
        self._undo.callback(_restore_bytes, storage, storage.clone())

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """Note each unknown module that runs, and undo the run's changes to it, since it holds no copies."""
        thread, seen = threading.get_ident(), set(self._state.paths)

        def notice(module: nn.Module, inputs: Any) -> None:
            if threading.get_ident() == thread and id(module) not in seen:
                self._modules.append(module)
                if len(module_calls()) > 1:
                    self._inner.add(id(module))
                for each in module.modules():
                    seen.add(id(each))
                    self._undo.enter_context(attributes_restored(each))

        with self._undo, nn.modules.module.register_module_forward_pre_hook(notice):
            yield

    def add_discoveries(self) -> bool:
        """Add the discoveries to the state. Returns whether there were any."""
        modules = [weakref.ref(module) for module in self._modules]
        self._modules.clear()  # a module that the target made for one call ends here
        self.refused = None
        references: list[weakref.ref[Any]] = [*modules, *self._tensors]
        found = [each for reference in references if (each := reference()) is not None]
        for each in found:
            self._state.add(each)
        self._state.out_of_reach |= self._inner & set(map(id, found))
        return bool(found)


def _restore_bytes(storage: torch.UntypedStorage, before: torch.UntypedStorage) -> None:
    now, then = (
        torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in (storage, before)
    )
    if len(now) >= len(then) and not torch.equal(now[: len(then)], then):  # the memory may be read-only
        now[: len(then)] = then
