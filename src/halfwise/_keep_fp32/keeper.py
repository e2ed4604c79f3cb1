"""What `keep_fp32` attaches to each module of a model."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._containers import tensors_in
from .._formats import HALF_DTYPES
from .._internals.modules import CONVERT, own_tensors
from .casts import ArgumentCasts, MixedDtypes, is_autocast

_ATTRIBUTE = "_halfwise_keeper"


class Keeper:
    """Stands in for one module's `forward` and conversions, for as long as any call of `keep_fp32` needs it.

    Hooks would not do: they cannot hold a context open across a Ctrl-C or in compiled code. A keeper refers
    to nothing but its module, so any part of a model can be copied or pickled.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.users = 0
        self.matches = 0  # how many of the users run this module in float32
        self.held: Counter[str] = Counter()  # how many hold each of its tensors in float32
        self.dtypes: dict[str, torch.dtype] = {}  # what each held tensor would otherwise be
        self._replaced = {name: vars(module).get(name) for name in ("forward", CONVERT)}
        self._load_hook = module.register_load_state_dict_post_hook(_after_load)
        vars(module).update({_ATTRIBUTE: self, "forward": self, CONVERT: self._convert})

    @classmethod
    def attach(cls, module: nn.Module) -> "Keeper":
        keeper = vars(module).get(_ATTRIBUTE) or cls(module)
        keeper.users += 1
        return keeper

    def detach(self) -> None:
        self.users -= 1
        if self.users:
            return
        attributes = vars(self.module)
        del attributes[_ATTRIBUTE]
        self._load_hook.remove()
        for name, ours in (("forward", self), (CONVERT, self._convert)):
            if attributes.get(name) == ours:  # else another library has wrapped it, and it stays there, idle
                del attributes[name]
                if self._replaced[name] is not None:
                    attributes[name] = self._replaced[name]

    @property
    def __wrapped__(self) -> Any:
        """The original `forward`. Transformers chooses the arguments to pass by its signature."""
        return self._replaced["forward"] or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        """The original `forward`'s code, which `torch.export` reads."""
        return self.__wrapped__.__code__

    @property
    def __name__(self) -> str:
        return "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.users:
            return self._forward(args, kwargs)
        if MixedDtypes.is_active():
            return self._run(args, kwargs)
        # Any module may be the outermost: generation calls an encoder, and checkpointing calls a block.
        with MixedDtypes(self._find_kept):
            return self._run(args, kwargs)

    def _forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._replaced["forward"] is not None:
            return self._replaced["forward"](*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.matches:
            tensors = tensors_in((args, kwargs)) or [*self.module.parameters(), *self.module.buffers()]
            device = tensors[0].device.type if tensors else "cpu"
            if not is_autocast(device):
                return self._run_in(torch.float32, args, kwargs)
            with torch.autocast(device, enabled=False):
                return self._run_in(torch.float32, args, kwargs)
        if isinstance(self.module, nn.RNNBase):  # it checks its input's dtype before it calls anything
            dtype = next(self.module.parameters()).dtype
            if dtype in HALF_DTYPES or (self.held and dtype is torch.float32):
                return self._run_in(dtype, args, kwargs)
        return self._forward(args, kwargs)

    def _run_in(self, dtype: torch.dtype, args: Any, kwargs: dict[str, Any]) -> Any:
        casts = ArgumentCasts(dtype)
        result = self._forward(
            [casts.cast(x) for x in args], {name: casts.cast(x) for name, x in kwargs.items()}
        )
        casts.write_back()
        return result

    def _find_kept(self) -> list[Tensor]:
        keepers = [getattr(module, _ATTRIBUTE, None) for module in self.module.modules()]
        return [tensor for keeper in keepers if keeper for tensor in keeper.held_tensors().values()]

    def held_tensors(self) -> dict[str, Tensor]:
        if not self.held:
            return {}
        return {
            name: x for name, x in own_tensors(self.module).items() if name in self.held and x is not None
        }

    def _convert(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Let a held tensor change in every way but to half, and note the dtype that it would have taken."""
        held = {name: tensor for name, tensor in self.held_tensors().items() if tensor.is_floating_point()}
        grads = [tensor.grad for tensor in held.values() if isinstance(tensor, nn.Parameter)]
        spared = {id(tensor) for tensor in (*held.values(), *grads)}
        dtypes = {}
        for name, tensor in held.items():
            shape = (1,) if nn.parameter.is_lazy(tensor) else (1,) * tensor.dim()
            probe = torch.empty(shape, dtype=self.dtypes.get(name, tensor.dtype), device=tensor.device)
            dtypes[name] = convert(probe).dtype

        def sparing(tensor: Tensor) -> Tensor:
            converted = convert(tensor)
            if id(tensor) not in spared or converted.dtype not in HALF_DTYPES:
                return converted
            if nn.parameter.is_lazy(tensor):
                return converted.float()
            if (converted.device, converted.stride()) == (tensor.device, tensor.stride()):
                return tensor.float()
            return torch.empty_like(converted, dtype=torch.float32).copy_(tensor)

        stock = self._replaced[CONVERT] or functools.partial(getattr(type(self.module), CONVERT), self.module)
        result = stock(sparing if held else convert, *args, **kwargs)
        self.dtypes.update(dtypes)
        return result


def _after_load(module: nn.Module, incompatible_keys: object) -> None:
    """Replace held tensors that were loaded in half. With `assign=True` they are the checkpoint's own."""
    keeper: Keeper = vars(module)[_ATTRIBUTE]
    for name, tensor in keeper.held_tensors().items():
        if tensor.dtype in HALF_DTYPES:
            keeper.dtypes[name] = tensor.dtype
            wide, is_parameter = tensor.detach().float(), isinstance(tensor, nn.Parameter)
            setattr(module, name, nn.Parameter(wide, tensor.requires_grad) if is_parameter else wide)
