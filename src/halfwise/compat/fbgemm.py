"""FBGEMM's regroup operators, with the signatures and tables of `torch.ops.fbgemm`."""

from collections.abc import Sequence

import torch

from .._ops.regroup import check_list, regroup_by_table, run_plan
from .._regroup_plan import TABLE_COLUMNS, frozen, plan_text, table_for

__all__ = ["kt_regroup_arguments", "permute_multi_embedding", "regroup_keyed_tensor"]


def kt_regroup_arguments(
    embs: torch.Tensor,
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[int]]:
    """`permutes`, `in_shapes`, `out_shapes` and `out_lengths`, on the device of `embs`.

    A key that is defined twice means its first definition.
    """
    if not isinstance(embs, torch.Tensor):
        raise TypeError(f"regroup: embs must be a tensor, but is a {type(embs).__name__}")
    table = table_for(*frozen(keys, lengths, groups))
    rows, in_shapes, out_shapes = (torch.tensor(x, dtype=torch.int32, device=embs.device) for x in table)
    return rows.view(len(table[0]) // TABLE_COLUMNS, TABLE_COLUMNS), in_shapes, out_shapes, list(table[2])


def permute_multi_embedding(
    pooled_embs: Sequence[torch.Tensor],
    permutes: torch.Tensor,
    in_shapes: torch.Tensor,
    out_shapes: torch.Tensor,
    out_lengths: Sequence[int],
) -> list[torch.Tensor]:
    """Regroup by a table, which must stay inside the tensors and write each output column once."""
    check_list(pooled_embs)
    return regroup_by_table(pooled_embs, (permutes, in_shapes, out_shapes), out_lengths)


def regroup_keyed_tensor(
    pooled_embs: Sequence[torch.Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> list[torch.Tensor]:
    """`halfwise.regroup`, except that a key that is defined twice means its first definition."""
    return run_plan(pooled_embs, plan_text(*frozen(keys, lengths, groups), "first"))
