"""FBGEMM's regroup operators, with the signatures and tables of `torch.ops.fbgemm`.

Dtypes and gradients are as in `halfwise.regroup`. As in FBGEMM, a key that is defined twice means its first
definition.
"""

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
    """Build the tables that `permute_multi_embedding` takes.

    Args:
        embs: Any tensor. The tables are made on its device.
        keys: `keys[i]` names the features in input `i`, from left to right.
        lengths: `lengths[i]` has their widths.
        groups: `groups[j]` names the features of output `j`.

    Returns:
        The int32 tensors `permutes`, `in_shapes` and `out_shapes`, and the list `out_lengths`.

    Raises:
        TypeError: `embs` is not a tensor, another argument is not a list of lists, or a length is not an
            integer.
        ValueError: A key is unknown, a length is negative, or the numbers of keys and lengths differ.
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
    """Regroup pooled embeddings by the tables from `kt_regroup_arguments`.

    Args:
        pooled_embs: A list of `[batch, width]` tensors on one device.
        permutes: `[P, 6]`, with a row for each feature to copy.
        in_shapes: The inputs' widths, as a tensor.
        out_shapes: The outputs' widths, as a tensor.
        out_lengths: The outputs' widths, as a list.

    Returns:
        A new, contiguous tensor for each output.

    Raises:
        TypeError: `pooled_embs` is not a list of dense tensors, or a table is not dense int32 or int64.
        ValueError: `permutes` points outside a tensor, skips an output column, or writes one twice. Or the
            shapes, widths or devices of the arguments do not agree.

    **Tables on a GPU.** The tables may be on the CPU, where they are read at every call, or on the
    embeddings' device. Reading a table from a GPU waits for that GPU. So it is read once, and again only
    after an in-place change. As with autograd, a write through `.data` goes unnoticed.

    Every call does wait in compiled code, under `torch.func`, and for tables made in inference mode. In those
    cases, keep the tables on the CPU, or use `halfwise.nn.Regroup`.
    """
    check_list(pooled_embs)
    return regroup_by_table(pooled_embs, (permutes, in_shapes, out_shapes), out_lengths)


def regroup_keyed_tensor(
    pooled_embs: Sequence[torch.Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> list[torch.Tensor]:
    """Regroup pooled embeddings by their keys, in one call.

    Args:
        pooled_embs: A list of `[batch, width]` tensors on one device.
        keys: `keys[i]` names the features in `pooled_embs[i]`, from left to right.
        lengths: `lengths[i]` has their widths.
        groups: `groups[j]` names the features of output `j`.

    Returns:
        A new, contiguous tensor for each group.

    Raises:
        TypeError: `halfwise.regroup` would raise it.
        ValueError: `halfwise.regroup` would raise it, except that a key may be defined twice.
    """
    return run_plan(pooled_embs, plan_text(*frozen(keys, lengths, groups), "first"))
