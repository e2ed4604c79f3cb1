"""The private operators whose half kernels keep a sum in half."""

import torch

from .dispatch import KeySet, OpOverload

_aten = torch.ops.aten

BAG_BACKWARD = _aten._embedding_bag_dense_backward.default
# Every form of `index_put` calls it, as does the backward of indexing.
INDEX_PUT = _aten._index_put_impl_.default
ADAPTIVE_AVG_POOL2D_BACKWARD = _aten._adaptive_avg_pool2d_backward
ADAPTIVE_AVG_POOL3D = _aten._adaptive_avg_pool3d
ADAPTIVE_AVG_POOL3D_BACKWARD = _aten._adaptive_avg_pool3d_backward
# `bilinear` and its backward.
TRILINEAR = _aten._trilinear
COALESCE = _aten._coalesce.default
TO_DENSE = _aten._to_dense.default

# `raw_repr()` of the keys that a BackendSelect kernel gets for a COO tensor on the CPU.
SPARSE_CPU_KEYS: int = (
    KeySet(torch._C.DispatchKey.SparseCPU).add(torch._C.DispatchKey.BackendSelect).raw_repr()
)


def stored_entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor that need not be coalesced."""
    return sparse._indices(), sparse._values()


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]
