"""`Regroup`."""

from collections.abc import Sequence

import torch

from .._ops.regroup import run_plan
from .._regroup_plan import Lengths, Names, frozen, plan_text


class Regroup(torch.nn.Module):
    """`halfwise.regroup` with the keys checked and planned once. It has no parameters and no buffers.

    `dtype` is that of the outputs. Like the keys, it is not changed by `.to()`.
    """

    def __init__(
        self,
        keys: Sequence[Sequence[str]],
        lengths: Sequence[Sequence[int]],
        groups: Sequence[Sequence[str]],
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._keys, self._lengths, self._groups = frozen(keys, lengths, groups)
        self._plan = plan_text(self._keys, self._lengths, self._groups, "error")
        self.dtype = dtype

    # Read-only, so that the plan cannot go stale.
    @property
    def keys(self) -> Names:
        return self._keys

    @property
    def lengths(self) -> Lengths:
        return self._lengths

    @property
    def groups(self) -> Names:
        return self._groups

    def forward(self, values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return run_plan(values, self._plan, self.dtype)

    def extra_repr(self) -> str:
        counts = f"inputs={len(self._keys)}, keys={sum(map(len, self._keys))}, groups={len(self._groups)}"
        return counts if self.dtype is None else f"{counts}, dtype={self.dtype}"
