"""How the kernel learns where any number of tensors are, with no copy from the host.

Their addresses and strides travel as the launch's own arguments, which a CUDA graph captures by value.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..launch import kernel, launch

# An operand. Rows are the batch and columns the keys. `KIND` is its dtype's place among the inputs' dtypes.
ADDRESS, ROW_STRIDE, COLUMN_STRIDE, KIND, _FIELDS = map(tl.constexpr, range(5))

# A thread finds an operand by comparing with each. Beyond this many, they are looked up in memory.
_MAX_INLINE = 32
_MIN_INLINE = 4
# Triton types and specialises each integer in a tuple by its value. These bits make them all alike.
_MARK = (1 << 62) | 1


def as_argument(fields: Sequence[int], on: torch.Tensor) -> tuple[int, ...] | torch.Tensor:
    """From the operands' fields, end to end."""
    words = [_MARK | field << 1 for field in fields]
    most = _MAX_INLINE * _FIELDS.value
    if len(words) <= most:
        return _filled(words, max(_MIN_INLINE * _FIELDS.value, 1 << (len(words) - 1).bit_length()))
    table = on.new_empty(len(words) + -len(words) % most, dtype=torch.int64)
    for start in range(0, len(words), most):
        launch(write_words, 1, on, table[start:], _filled(words[start : start + most], most))
    return table


def _filled(words: list[int], length: int) -> tuple[int, ...]:
    return (*words, *[_MARK] * (length - len(words)))


@kernel
def write_words(first: tl.int64, table: tl.tensor, words: tl.tuple) -> None:
    for place in tl.static_range(len(words)):
        tl.store(table + place, words[place])


@triton.jit
def field_of(operands: tl.tuple | tl.tensor, number: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    if isinstance(operands, tl.tensor):
        word = tl.load(operands + number * _FIELDS + FIELD)
    else:
        word = tl.full(number.shape, 0, tl.int64)
        for candidate in tl.static_range(len(operands) // _FIELDS):
            word = tl.where(number == candidate, operands[candidate * _FIELDS + FIELD], word)
    return (word << 2) >> 3
