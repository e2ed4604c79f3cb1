"""What the attention kernels are told. Tensors are [batch, head, row, ...], and strides count elements."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...operands import address
from ..gemm.pack import Block
from ..jit import I8, Number, Pointer, Record, Value


class Inputs(NamedTuple):
    query: int
    key: int
    value: int
    mask: int
    kept: int  # dropout's choice, a byte for each score, contiguous
    out: int
    scale: float
    kept_scale: float


class Geometry(NamedTuple):
    """Each tensor but the mask is contiguous in its last dimension."""

    heads: int
    group: int  # query heads to each head of keys
    queries: int
    keys: int
    width: int
    causal: int
    query_batch: int
    query_head: int
    query_row: int
    key_batch: int
    key_head: int
    key_row: int
    value_batch: int
    value_head: int
    value_row: int
    out_batch: int
    out_head: int
    out_row: int
    mask_batch: int
    mask_head: int
    mask_row: int
    mask_column: int


class Statistics(NamedTuple):
    """The float32 log-sum-exp of each query's scores. In a wide pass it is two terms."""

    logsumexp: int
    logsumexp_batch: int
    logsumexp_head: int
    logsumexp_row: int


class Variant(NamedTuple):
    dtype: torch.dtype
    mask_dtype: torch.dtype | None
    mask_is_strided: bool
    has_dropout: bool
    # Whether forward leaves backward an unrounded output, and the log-sum-exp as the peak and the remainder.
    is_wide: bool


class Attention(NamedTuple):
    """A checked call. The mask is expanded to the shape of the scores, which `kept` has too."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    causal: bool
    scale: float
    kept: torch.Tensor | None = None
    kept_scale: float = 1.0
    is_wide: bool = False

    def variant(self) -> Variant:
        mask = self.mask
        strided = mask is not None and mask.stride(3) != 1 and mask.shape[3] > 1
        return Variant(
            self.query.dtype,
            None if mask is None else mask.dtype,
            strided,
            self.kept is not None,
            self.is_wide,
        )

    def inputs(self, out: torch.Tensor) -> Inputs:
        tensors = (self.query, self.key, self.value, self.mask, self.kept, out)
        query, key, value, mask, kept, out_at = (0 if x is None else address(x) for x in tensors)
        return Inputs(query, key, value, mask, kept, out_at, self.scale, self.kept_scale)

    def geometry(self, out_strides: Sequence[int]) -> Geometry:
        (_, heads, queries, width), (_, key_heads, keys, _) = self.query.shape, self.key.shape
        strides = [*row_strides(self.query, self.key, self.value), *out_strides[:3]]
        strides += (0, 0, 0, 0) if self.mask is None else self.mask.stride()
        return Geometry(heads, heads // key_heads, queries, keys, width, self.causal, *strides)


def row_strides(*tensors: torch.Tensor) -> list[int]:
    return [stride for tensor in tensors for stride in tensor.stride()[:3]]


class Head(NamedTuple):
    """One query head of one item, in generated code."""

    job: Record
    variant: Variant
    batch: Value
    number: Value

    def row(self, name: str, row: Number, dtype: torch.dtype | None = None) -> Pointer:
        """A row of a tensor whose address and three strides are among the kernel's arguments."""
        head = self.number // self.job.group if name.endswith(("key", "value")) else self.number
        by_batch, by_head, by_row = (getattr(self.job, f"{name}_{dim}") for dim in ("batch", "head", "row"))
        start = Pointer(getattr(self.job, name), dtype or self.variant.dtype)
        return start + (self.batch * by_batch + head * by_head + row * by_row)

    def rows(self, name: str, first: Number, count: Value) -> Block:
        """Some rows, as an operand of a product that sums over the head's width."""
        return Block(self.row(name, first), getattr(self.job, f"{name}_row"), 1, count, self.job.width)

    def columns(self, name: str, first: Number, count: Value) -> Block:
        """The same rows, in a product that sums over them."""
        return Block(self.row(name, first), 1, getattr(self.job, f"{name}_row"), self.job.width, count)

    def out(self, query: Value) -> Pointer:
        return self.row("out", query, torch.float32 if self.variant.is_wide else None)

    def scores(
        self, products: Pointer, query: Value, first_key: Value, seen: Value, shift: Value
    ) -> "Scores":
        mask = self.row("mask", query, self.variant.mask_dtype) + first_key * self.job.mask_column
        row = (self.batch * self.job.heads + self.number) * self.job.queries + query
        kept = Pointer(self.job.kept, I8) + (row * self.job.keys + first_key)
        return Scores(self.job, self.variant, products, mask, kept, seen, shift)


class Scores(NamedTuple):
    """One query's products with a block of keys, of which it sees the first `seen`, in generated code."""

    job: Record
    variant: Variant
    products: Pointer
    mask: Pointer
    kept: Pointer
    seen: Value
    shift: Value  # of the mask: see `softmax.mask_shift`
