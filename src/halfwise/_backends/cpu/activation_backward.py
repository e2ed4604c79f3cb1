"""An activation's backward and the bias gradient before it, in one pass."""

from typing import NamedTuple

import torch

from ..operands import address
from . import isa as isas
from .activations import times_slope
from .isa import Isa
from .jit import Pointer, Record, Scratch, Value, kernel, select, vectors
from .sums import bands


class _Tensors(NamedTuple):
    grad: int
    kept: int
    out: int


@kernel(_Tensors, bands.Bands)
def slope_and_sum(
    job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype, activation: str
) -> None:
    """out = grad · activation'(kept), and its sum over the rows."""
    step = isa.lanes * 4 // dtype.itemsize  # a whole register, before it is widened
    for row, sums in bands.each_row(job, task, 1):
        for column, count in vectors(job.columns, step):
            grad, kept, out = (
                Pointer(at, dtype) + (row * job.columns + column) for at in (job.grad, job.kept, job.out)
            )
            if activation == "relu":  # it passes bits on, and has nothing to round
                rounded = select(kept.load(step, count) <= 0.0, 0, grad.bits.load(step, count))
                result = grad.widen(rounded)
            else:
                result = times_slope(activation, grad.load(step, count), kept.load(step, count))
                rounded = out.narrow(result)
            out.bits.store(rounded, count)
            total = sums.at(0, column)
            total.store(total.load(step, count) + result, count)


def activation_backward(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    """The gradient of the activation's input and its sum, from checked half tensors that are not empty."""
    grad, kept, out = grad.contiguous(), kept.contiguous(), grad.new_empty(grad.shape)
    columns, variant = grad.shape[-1], (isas.current(), grad.dtype, activation)
    launch, count = bands.plan(
        slope_and_sum, grad.numel() // columns, columns, 1, torch.get_num_threads(), *variant
    )
    sums = bands.new_sums(1, count, grad.shape[-1])
    launch.run(*map(address, (grad, kept, out, sums)))
    return [out, bands.total(sums, 0, grad.shape[-1:], grad.dtype)]
