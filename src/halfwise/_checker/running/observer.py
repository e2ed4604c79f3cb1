"""The dispatch mode under every run. It locates each call, and draws alike in every dtype."""

from typing import Any

import torch
from torch import Tensor

from ..._accelerate import hooks, table
from ..._formats import HALF_DTYPES
from ..._internals import convolution, dispatch, interception, operators
from ..._internals.operators import OpOverload
from ..._internals.tensors import is_plain
from ..findings import Site
from .calls import Call, is_real, wider
from .detours import Detour, in_float32
from .sites import Sites
from .state import WorkingCopy

_UNIFORM = ("aten.rand", "aten.rand_like", "aten.uniform_")
# The stock kernel keeps its sum in half, which is to be found.
_LEFT_TO_PYTORCH = "addbmm"


class Observer(interception.DispatchMode):
    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self.sites = sites
        self.refused: tuple[Call, Site, str] | None = None  # the last call that raised, and its message
        self.detours: frozenset[Detour] = frozenset()
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def note_inputs(self, copies: list[WorkingCopy]) -> None:
        """Take note of the inputs and weights. It is called before the run."""

    def observe(self, call: Call, site: Site) -> Any:
        return self.execute(call, site)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(op, args, kwargs or {})
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
        return self.observe(call, self.sites.of_call(call.traits.name, differentiable))

    def execute(self, call: Call, site: Site) -> Any:
        try:
            if call.traits.random:
                return self._draw(call)
            if call.traits.custom:
                with interception.callers_autocast():
                    return call.op(*call.args, **call.kwargs)
            fast = _fast_product(call) if call.traits.product else None
            return call.run(call.args, call.kwargs) if fast is None else fast
        except Exception as error:
            if (site.op, site.location) in self.detours:
                return in_float32(call.op, call.args, call.kwargs)
            self.refused = call, site, str(error)
            raise

    def rewind_generators(self) -> None:
        while self._generators:
            generator, state = self._generators.pop()
            generator.set_state(state)

    def _draw(self, call: Call) -> Any:
        """Draw in float32 and cast, since a generator gives each dtype different numbers."""
        self._generators += [
            (each, each.get_state()) for each in call.values if isinstance(each, torch.Generator)
        ]
        dtype = call.kwargs.get("dtype") or (call.reals[0].dtype if call.reals else torch.get_default_dtype())
        writes_elsewhere = any(tensor is not call.args[0] for tensor in call.written)
        if dtype not in (*HALF_DTYPES, torch.float64) or writes_elsewhere:
            return call.op(*call.args, **call.kwargs)
        args, kwargs = call.converted(Tensor.float, torch.float32)
        if "dtype" in operators.argument_names(call.op) and (call.reals or "int" not in call.traits.name):
            kwargs["dtype"] = torch.float32
        drawn = call.op(*args, **kwargs)

        def cast(values: Any) -> Any:
            if not is_real(values):
                return values
            rounded = values.to(dtype)
            if call.traits.name in _UNIFORM and wider(dtype) is not dtype:  # the upper end stays excluded
                return rounded.where(rounded <= values, rounded.nextafter(rounded.new_tensor(-torch.inf)))
            return rounded

        if call.written:
            return call.written[0].copy_(cast(drawn))
        return tuple(map(cast, drawn)) if isinstance(drawn, tuple) else cast(drawn)


class Absent(Observer):
    """For a run that nothing watches, since Dynamo compiles nothing under a dispatch mode."""

    def __enter__(self) -> "Absent":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def _fast_product(call: Call) -> Any:
    """A half product by halfwise's kernel, or None if it has none. PyTorch's can be 100 times slower."""
    op = convolution.FORWARD if call.op is torch.ops.aten.convolution.default else call.op
    if hooks.active or op not in table.served():
        return None
    override, form = table.served()[op]
    if override.name == _LEFT_TO_PYTORCH or not form.function or call.args[0].dtype not in override.dtypes:
        return None
    if not all(tensor.is_cpu and is_plain(tensor) for tensor in call.tensors):
        return None
    return form.function(*call.args, **call.kwargs)


dispatch.hide_from_dynamo(Observer.__torch_dispatch__)
