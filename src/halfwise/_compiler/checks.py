"""Checking the tensors that a native run is given. A wrong stride or a freed storage would corrupt memory."""

import collections
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.operands import address, check_storages
from .._backends.strides import extent, lie_alike, may_overlap_itself
from .._internals.compiler import assert_layout, without_torch_function
from .._internals.tensors import empty_on_cpu, is_lazy_zero, storage_address

_dtype, _is_cpu = operator.attrgetter("dtype"), operator.attrgetter("is_cpu")


class Expected(NamedTuple):
    """A list for each property, with an item for each tensor."""

    dtypes: list[torch.dtype]
    itemsizes: list[int]
    shapes: Sequence[tuple[int, ...]]
    strides: Sequence[tuple[int, ...]]
    extents: Sequence[int]  # in elements
    written: list[int]  # the places of those that the run changes


def addresses_of(tensors: list[Tensor], expected: Expected) -> list[int]:
    """Where each tensor starts. One that is not as traced is replaced in the list, by a copy that is."""
    with without_torch_function():
        for place in expected.written:
            tensors[place].data_ptr()  # a copy-on-write storage moves here
        if (addresses := _if_as_expected(tensors, expected)) is None:
            for place, tensor in enumerate(tensors):
                layout = expected.shapes[place], expected.strides[place], expected.dtypes[place]
                tensors[place] = _conforming(tensor, *layout, is_written=place in expected.written)
            addresses = list(map(address, tensors))
    return addresses


def _if_as_expected(tensors: list[Tensor], expected: Expected) -> list[int] | None:
    """A model has hundreds of weights and this runs for every token, so each loop is one of Python's own."""
    try:
        collections.deque(map(assert_layout, tensors, expected.shapes, expected.strides), maxlen=0)
        starts = list(map(storage_address, tensors))
    except (AssertionError, RuntimeError):
        return None
    if list(map(_dtype, tensors)) != expected.dtypes or not all(map(_is_cpu, tensors)):
        return None
    offsets: list[Any] = list(map(Tensor.storage_offset, tensors))
    needed = map(operator.mul, map(operator.add, offsets, expected.extents), expected.itemsizes)
    held = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    if not all(starts) or any(map(operator.gt, needed, held)) or any(map(Tensor.is_neg, tensors)):
        return None
    return list(map(operator.add, starts, map(operator.mul, offsets, expected.itemsizes)))


def _conforming(
    x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, is_written: bool
) -> Tensor:
    """PyTorch's kernels now and then give other strides, or another dtype, than they were traced with."""
    found = f"a {x.dtype} tensor of shape {list(x.shape)} on {x.device}"
    if x.shape != shape or not x.is_cpu or x.layout is not torch.strided:
        raise RuntimeError(
            f"halfwise: a graph that was compiled for shape {list(shape)} on the CPU got {found}"
        )
    is_lazy = x.is_neg() or is_lazy_zero(x)
    if not is_lazy_zero(x):
        check_storages(x)
    if not x.numel() or (x.dtype is dtype and lie_alike(shape, strides, x.stride()) and not is_lazy):
        return x
    if is_written or may_overlap_itself(shape, strides):
        raise RuntimeError(
            f"halfwise: a graph that was compiled for a {dtype} tensor with strides {list(strides)} got "
            f"{found}, with strides {list(x.stride())}"
        )
    return empty_on_cpu(shape, strides, dtype).copy_(x.detach())


def overlap(inputs: list[Any], written: Sequence[int], others: Sequence[int]) -> bool:
    """Whether an input that a graph writes may share memory with another. No guard of Dynamo's asks that."""
    starts = [storage_address(inputs[place]) for place in written]
    other_starts = map(storage_address, map(inputs.__getitem__, others))
    if len(set(starts)) == len(starts) and set(starts).isdisjoint(other_starts):
        return False
    reach = {False: 0, True: 0}  # the furthest end so far, of those that are read and those that are written
    spans = (
        (*_span(inputs[place]), place in written) for place in (*written, *others) if inputs[place].numel()
    )
    for start, end, is_written in sorted(spans):
        if start < (max(reach.values()) if is_written else reach[True]):
            return True
        reach[is_written] = max(reach[is_written], end)
    return False


def _span(x: Tensor) -> tuple[int, int]:
    return address(x), address(x) + x.itemsize * extent(x.shape, x.stride())
