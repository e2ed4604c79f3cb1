"""`Regroup`."""

from collections.abc import Sequence

import torch

from .._ops.regroup import run_plan
from .._regroup_plan import Lengths, Names, frozen, plan_text


class Regroup(torch.nn.Module):
    """`halfwise.regroup` as a module, which checks the keys and makes its plan once.

    The Python work of a call does not grow with the number of keys, which matters most for small batches. The
    module's state dict is empty, and `.to()` changes nothing in it, not even `dtype`.

    Args:
        keys: `keys[i]` names the features in input `i`, from left to right.
        lengths: `lengths[i]` has their widths.
        groups: `groups[j]` names the features of output `j`.
        dtype: The outputs' dtype, as in `halfwise.regroup`.

    Raises:
        TypeError: An argument is not a list of lists, or a length is not an integer.
        ValueError: A key is unknown or defined twice, a length is negative, or the numbers of keys and
            lengths differ.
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
        """A read-only copy of the `keys` argument."""
        return self._keys

    @property
    def lengths(self) -> Lengths:
        """A read-only copy of the `lengths` argument."""
        return self._lengths

    @property
    def groups(self) -> Names:
        """A read-only copy of the `groups` argument."""
        return self._groups

    def forward(self, values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return a new tensor for each group. `values` and the errors are as in `halfwise.regroup`."""
        return run_plan(values, self._plan, self.dtype)

    def extra_repr(self) -> str:
        counts = f"inputs={len(self._keys)}, keys={sum(map(len, self._keys))}, groups={len(self._groups)}"
        return counts if self.dtype is None else f"{counts}, dtype={self.dtype}"
