"""What every convolution kernel is told."""

from typing import NamedTuple

from ..jit import I16, Pointer, Record, Value, select
from .operand import described_at


class Call(NamedTuple):
    """What may differ between calls with one plan: the addresses of the tensors."""

    a: int
    b: int
    out: int
    bias: int  # 0 if there is none


class Operands(NamedTuple):
    """The addresses of each operand's words."""

    a_words: int
    b_words: int
    out_words: int


def tensor_of(job: Record, name: str, group: Value) -> tuple[Record, Pointer]:
    """In generated code, the operand "a", "b" or "out", and the start of one of its groups."""
    described = described_at(getattr(job, f"{name}_words"))
    return described, Pointer(getattr(job, name), I16) + (described.offset + group * described.group_stride)


def bias_of(job: Record, out: Record, group: Value) -> Value:
    """In generated code, the address of a group's biases, or 0."""
    return select(job.bias != 0, job.bias + group * out.channels * 2, 0)
