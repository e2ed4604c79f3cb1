"""Arithmetic on shapes and strides, which count elements."""

import functools
import math
from collections.abc import Iterable, Sequence

Sizes = tuple[int, ...]


@functools.lru_cache(maxsize=256)
def extent(shape: Sizes, strides: Sizes) -> int:
    """Elements from a tensor's first to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def dense_strides(shape: Sequence[int], innermost_first: Iterable[int]) -> Sizes:
    """Of a tensor without gaps, whose dimensions lie in memory in this order."""
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def contiguous_strides(shape: Sequence[int]) -> Sizes:
    return dense_strides(shape, reversed(range(len(shape))))


@functools.lru_cache(maxsize=256)
def contiguous_layout(shape: Sizes) -> tuple[Sizes, Sizes]:
    return tuple(shape), contiguous_strides(shape)


def channels_last_strides(shape: Sequence[int]) -> Sizes:
    return dense_strides(shape, (1, *range(len(shape) - 1, 1, -1), 0))


def lie_alike(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return all(size == 1 or one == other for size, one, other in zip(shape, first, second, strict=True))


@functools.lru_cache(maxsize=256)
def may_overlap_itself(shape: Sizes, strides: Sizes) -> bool:
    """False only if every element has an address of its own."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1:
            if stride < reach:
                return True
            reach += (size - 1) * stride
    return False


def is_dense(shape: Sizes, strides: Sizes) -> bool:
    """Whether the elements fill a stretch of memory, in any order of the dimensions."""
    return not may_overlap_itself(shape, strides) and extent(shape, strides) == math.prod(shape)


@functools.lru_cache(maxsize=256)
def elementwise_strides(shape: Sizes, *operands: Sizes) -> Sizes:
    """Those that PyTorch gives the result of an elementwise operator, from its operands' strides.

    Even the stride of a dimension of size 1 matters: it can make a later convolution channels-last.
    """
    formats = [contiguous_strides(shape), *([channels_last_strides(shape)] if len(shape) == 4 else [])]
    for strides in formats:
        if 0 in shape or all(lie_alike(shape, strides, operand) for operand in operands):
            return strides
    if len(set(operands)) == 1 and is_dense(shape, operands[0]):
        return operands[0]

    def is_outside(dim: int, other: int) -> bool | None:
        """By the first operand that tells them apart. None if none does."""
        for strides in operands:
            if (
                strides[dim]
                and strides[other]
                and (strides[dim] != strides[other] or shape[dim] > shape[other])
            ):
                return strides[dim] >= strides[other]
        return None

    # The comparison is not an order, so the result depends on this being PyTorch's insertion sort.
    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for place in reversed(range(moving)):
            outside = is_outside(order[place], order[moving])
            if outside:
                order[place], order[moving], moving = order[moving], order[place], place
            elif outside is not None:
                break
    return dense_strides(shape, order)
