"""The operators that `enable()` serves by halfwise's kernels because PyTorch would sum in half, and stall."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._backends.cpu.sums import embedding, indexing, layer_norm, losses, sparse
from .._backends.storage import check_storages, overlap_in_part
from .._formats import HALF_DTYPES
from .._internals import dispatch
from .._internals import sums as private
from .out_forms import into, take_over_with_out
from .overrides import Server, take_over

aten = torch.ops.aten


def _in_place(serve: Server, x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    return serve(x, *arguments, out=x, **keywords)


def _unfold_backward(grad: torch.Tensor, sizes: Sequence[int], dim: int, size: int, step: int) -> Any:
    """The sum of overlapping windows is an `index_add`, which needs no float32 copy of them."""
    if grad.dtype not in HALF_DTYPES or not (0 < 2 * step < size and -len(sizes) <= dim < len(sizes)):
        return None  # with two terms at most, PyTorch rounds once too
    dim %= len(sizes)
    windows = (sizes[dim] - size) // step + 1
    if not grad.numel() or grad.shape != (*sizes[:dim], windows, *sizes[dim + 1 :], size):
        return None
    check_storages(grad)
    index = torch.arange(sizes[dim], device="cpu").unfold(0, size, step).flatten()
    result = grad.new_zeros(sizes)
    return indexing.index_add(result, dim, index, grad.movedim(-1, dim + 1).flatten(dim, dim + 1), out=result)


def _addbmm(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> torch.Tensor | None:
    """One product, with the batch as part of K. PyTorch rounds after each matrix."""
    if a.dtype not in HALF_DTYPES or not (addend.dtype is a.dtype is b.dtype and a.dim() == b.dim() == 3):
        return None
    if (len(a), a.shape[2]) != b.shape[:2] or not (a.numel() and b.numel()):
        return None
    check_storages(addend, a, b)
    try:
        with dispatch.without_autocast():
            return torch.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)
    except RuntimeError:
        return None  # for PyTorch to raise, in addbmm's words


def _addbmm_into(addend: torch.Tensor, *factors: torch.Tensor, out: torch.Tensor, **scales: Any) -> Any:
    return (
        None if overlap_in_part(out, addend) else into(_addbmm, ["out"], addend, *factors, out=out, **scales)
    )


def _addbmm_in_place(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> Any:
    return into(_addbmm, ["out"], addend, a, b, out=addend, **scales) if addend.numel() else None


take_over(aten.native_layer_norm_backward.default, layer_norm.layer_norm_backward)
take_over(aten.embedding_dense_backward.default, embedding.embedding_backward)
take_over(private.BAG_BACKWARD, embedding.bag_backward)
take_over(private.INDEX_PUT, indexing.index_put_)
take_over(aten.put_.default, indexing.put_)
take_over(aten.unfold_backward.default, _unfold_backward)
for _name, _serve in (("index_add", indexing.index_add), ("index_reduce", indexing.index_reduce)):
    take_over(getattr(aten, _name).default, _serve)
    take_over(getattr(aten, _name).out, _serve)
    take_over(getattr(aten, f"{_name}_").default, functools.partial(_in_place, _serve))
for _loss in (aten.nll_loss_forward, aten.nll_loss2d_forward):
    take_over_with_out(_loss.default, _loss.output, functools.partial(losses.nll_loss, _loss.default))
take_over(aten.addbmm.default, _addbmm)
take_over(aten.addbmm.out, _addbmm_into)
take_over(aten.addbmm_.default, _addbmm_in_place)
take_over(private.COALESCE, sparse.coalesce, dispatch.SPARSE_CPU_KEYS)
take_over(private.TO_DENSE, sparse.to_dense, dispatch.SPARSE_CPU_KEYS)
