"""The insides of `nn.Module`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# The method through which `.to()`, `.half()` and their kin convert a module's tensors.
CONVERT = "_apply"
MODULE_CALL = torch.nn.Module._call_impl.__code__
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

Conversion = Callable[[torch.Tensor], torch.Tensor]


class OwnConversion(torch.nn.Module):
    """A module whose `_conversion` changes what `.to()`, `.half()` and their kin do to each tensor."""

    _conversion: Callable[[Conversion], Conversion]

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        return super()._apply(self._conversion(fn), recurse)


def attributes(module: torch.nn.Module, names: Sequence[str]) -> list[Any]:
    """`getattr` of each name. For a parameter, that fails once before it looks, and takes a microsecond."""
    parameters = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def has_hooks(module: torch.nn.Module) -> bool:
    return any(
        (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    )


def own_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """Parameters and buffers by name, with those that are None, and tied ones under each name."""
    return {**module._parameters, **module._buffers}


def tensor_tables(module: torch.nn.Module) -> list[Any]:
    """Where a module keeps its tensors. Writing there runs none of the hooks that `setattr` would."""
    return [module._parameters, module._buffers, vars(module)]
