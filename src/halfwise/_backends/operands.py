"""Checking a tensor before a kernel reads it, whether ours or PyTorch's, and finding its address."""

import torch

from .._internals.subclasses import plain
from .._internals.tensors import empty_on_cpu, is_in_memory, storage_address
from .strides import contiguous_layout, extent, is_dense


def address(tensor: torch.Tensor, extent_bytes: int = 0) -> int:
    """The address at which to read a dense tensor, whose storage must still hold its `extent_bytes`.

    A storage can be shrunk or freed under its tensors, as FSDP does to parameters.
    """
    start = storage_address(tensor)
    offset: int = tensor.storage_offset() * tensor.itemsize  # type: ignore[assignment]
    if extent_bytes and offset + extent_bytes > (held := start and tensor.untyped_storage().nbytes()):
        raise RuntimeError(
            f"halfwise: a tensor of shape {list(tensor.shape)} needs {extent_bytes} bytes from offset "
            f"{tensor.storage_offset()}, but its storage holds {held}. Was the storage freed or resized?"
        )
    return start + offset


def address_to_write(tensor: torch.Tensor, extent_bytes: int) -> int:
    """As `address`. A copy-on-write storage moves here, so take this before any address to read."""
    address(tensor, extent_bytes)
    return tensor.data_ptr()


def check_storages(*tensors: torch.Tensor | None) -> None:
    """Raise if a dense tensor's storage has been freed or shrunk. PyTorch's kernels would crash on it."""
    for tensor in tensors:
        if tensor is not None:
            elements = tensor.numel() if tensor.is_contiguous() else extent(tensor.shape, tensor.stride())
            address(tensor, tensor.element_size() * elements)


def in_order(*tensors: torch.Tensor | None) -> tuple[list[torch.Tensor], list[int]]:
    """Any contiguous copies, for the caller to hold, and each checked address. That of None is 0."""
    copies, addresses = [], []
    for tensor in tensors:
        if tensor is not None and not tensor.is_contiguous():
            check_storages(tensor)
            copies.append(tensor := tensor.contiguous())
        addresses.append(0 if tensor is None else address(tensor, tensor.nbytes))
    return copies, addresses


def new_like(x: torch.Tensor) -> torch.Tensor:
    """A contiguous CPU tensor for a kernel to fill."""
    return empty_on_cpu(*contiguous_layout(x.shape), x.dtype)


def overlap_in_part(out: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether PyTorch's elementwise operators refuse to write `out` while they read `x`.

    They judge only tensors without gaps, and allow two that lie on each other exactly.
    """
    if out.untyped_storage() is not x.untyped_storage():
        return False
    spans = []
    for tensor in (out, x):
        if not is_dense(tensor.shape, tensor.stride()) or not tensor.numel():
            return False
        spans.append((address(tensor), address(tensor) + tensor.nbytes))
    if spans[0] == spans[1]:
        return out.stride() != x.stride()
    return spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1]


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view with one element of each dimension that only repeats it."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def check_memory(*tensors: object) -> None:
    """`check_storages` for arguments of any kind. On a GPU, a freed storage leaves the device unusable."""
    if not torch.compiler.is_compiling():
        check_storages(*map(plain, filter(is_in_memory, tensors)))


def check_meta(caller: str, *tensors: torch.Tensor | None) -> None:
    """Raise if only some operands are meta tensors. PyTorch would return uninitialised memory."""
    given = [tensor for tensor in tensors if tensor is not None]
    if len({tensor.is_meta for tensor in given}) > 1:
        devices = ", ".join(str(tensor.device) for tensor in given)
        raise RuntimeError(f"{caller}: expected all tensors to be on one device, but they are on {devices}")
