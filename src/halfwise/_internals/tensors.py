"""What kind of tensor something is, and the counter by which autograd notices a write to it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .dispatch import key_set

# What tracing passes in place of an ordinary tensor.
TRACING_TENSOR_TYPES = (FakeTensor, FunctionalTensor)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
ORDINARY_TYPES = (*_PLAIN_TYPES, *TRACING_TENSOR_TYPES)

_ON_CPU = ("ADInplaceOrView", "CPU", "AutogradCPU", "AutocastCPU")
_PLAIN_CPU_BITS: int = key_set(*_ON_CPU).raw_repr()
_IN_MEMORY_BITS: int = key_set(
    *_ON_CPU, "CUDA", "AutogradCUDA", "AutocastCUDA", "Negative", "Conjugate"
).raw_repr()

# Where a tensor's storage starts. `data_ptr()` announces a write, at which a copy-on-write tensor is copied.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
# Takes a shape, strides and a dtype. It passes the dispatcher by, and takes a third of `torch.empty`'s time.
empty_on_cpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def is_ordinary(tensor: object) -> bool:
    """Whether it is dense and of no subclass, or traces such a one. Others do not know our operators."""
    return type(tensor) in ORDINARY_TYPES and tensor.layout is torch.strided and not tensor.is_nested  # type: ignore[attr-defined]


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply those in its storage, on any device."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
    )


def is_lazy_zero(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def is_plain_cpu(tensor: Tensor) -> bool:
    """Whether a CPU kernel may read it: it is plain, and not one of `torch.func`'s wrappers either."""
    return type(tensor) in _PLAIN_TYPES and tensor.is_cpu and _has_only(tensor, _PLAIN_CPU_BITS)


def is_in_memory(argument: object) -> bool:
    """Whether it is a dense CPU or GPU tensor with a storage of its own, of any class or sign."""
    return isinstance(argument, Tensor) and _has_only(argument, _IN_MEMORY_BITS)


def _has_only(tensor: Tensor, key_bits: int) -> bool:
    return not torch._C._dispatch_keys(tensor).raw_repr() & ~key_bits


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor's class defines `__torch_dispatch__`."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def takes_custom_operators(x: Tensor) -> bool:
    """Whether it is dense, and its class would pass on an operator that it does not know."""
    return is_ordinary(x) or (x.layout is torch.strided and not x.is_nested and not has_own_dispatch(x))


def suggested_format(x: Tensor) -> torch.memory_format:
    """What PyTorch's image operators take a tensor for. Its Python copy of this rule imports SymPy."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if x.dim() not in formats or not (x.numel() and x.stride(1)):
        return torch.contiguous_format
    reach = 0
    for dim in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.stride(dim) < reach or (dim == 0 and reach == x.stride(1)):  # items of one element are ambiguous
            return torch.contiguous_format
        reach = x.stride(dim) * x.shape[dim]
    return formats[x.dim()]


def times_changed(tensor: Tensor) -> int | None:
    """The tensor's version counter, or None if it was made in inference mode and has none."""
    return None if tensor.is_inference() else tensor._version


def version_restored(tensor: Tensor) -> AbstractContextManager[None]:
    """Writes in this context are not counted. Only for a tensor whose values are restored too."""
    if tensor.is_inference():
        return nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)
