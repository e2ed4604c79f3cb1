"""Why a call was left to PyTorch."""

import enum
import functools

import torch

from .._backends.cpu import native
from .._backends.cpu.lines import walk
from .._internals import operators
from .._internals.operators import OpOverload
from .._internals.tensors import is_plain
from . import hooks, table
from .override import Override

_NATIVE = {"mm": native.Work.PRODUCT, "conv": native.Work.CONVOLUTION, "attention": native.Work.ATTENTION}


class Reason(enum.Enum):
    NO_KERNEL = "halfwise does not replace this operator"
    OFF = "halfwise was switched off"
    DTYPE = "halfwise does not replace it in this dtype"
    LAYOUT = "a tensor is sparse or of a subclass"
    SMALL = f"PyTorch's own kernel is quicker under {walk.MIN_ELEMENTS:,} elements"
    NATIVE = "this CPU has instructions for the dtype, which PyTorch uses"
    DECLINED = "halfwise's kernel does not take these shapes, strides or options"


@functools.cache
def _override(op: OpOverload) -> Override | None:
    """That of the operator, or of the one that does its work."""
    stem = operators.stem_of(op)
    return next(
        (each for other, (each, _) in table.served().items() if operators.stem_of(other) == stem), None
    )


def why_left(op: OpOverload, dtype: torch.dtype, tensors: list[torch.Tensor]) -> Reason:
    override = _override(op)
    # Some are replaced only for sparse tensors, or only while they are traced or differentiated.
    if override is None or not override.function or override.backend:
        return Reason.NO_KERNEL
    if dtype not in override.dtypes:
        return Reason.DTYPE
    if not hooks.active:
        return Reason.OFF
    if not all(map(is_plain, tensors)):
        return Reason.LAYOUT
    work = next((work for word, work in _NATIVE.items() if word in override.name), None)
    if work and native.is_tuned(work, dtype):
        return Reason.NATIVE
    is_small = not work and all(each.numel() < walk.MIN_ELEMENTS for each in tensors)
    return Reason.SMALL if is_small else Reason.DECLINED
