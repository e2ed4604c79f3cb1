"""Autograd's sum over the uses of a half tensor, such as a weight in a loop. It adds in half, and stalls.

Its sum is out of reach, but the terms are not. So this keeps the same sum beside a float32 one, and now and
then adds their difference to a term. No term is held back, so none can be lost.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.cpu.sums import running
from .._formats import HALF_DTYPES
from .._internals.interception import is_watched
from .._internals.tensors import is_ordinary, is_plain_cpu

# So many roundings are within the bound that `enable()` promises.
FEW_TERMS = 8


class Sum:
    def __init__(self, terms: int) -> None:
        self._left = terms
        self._uncorrected = 0
        self._sums: tuple[Tensor, Tensor] | None = None  # in float32, and as autograd has it
        self._sparse: list[Tensor] = []  # terms since the last dense one

    def add(self, term: Tensor | None) -> Tensor | None:
        """Returns what autograd is to add in its place."""
        self._left -= 1
        if term is not None and term.dtype in HALF_DTYPES and term.is_cpu:
            if is_ordinary(term):
                term = self._add_dense(term)
            elif term.is_sparse:
                self._sparse.append(term)
        if not self._left:
            self._sums, self._sparse = None, []
        return term

    def _add_dense(self, term: Tensor) -> Tensor:
        with torch.no_grad():
            exact, rounded = self._sums or (torch.zeros_like(term).float(), torch.zeros_like(term))
            for sparse in self._sparse:
                exact, rounded = exact + sparse.float(), rounded + sparse
            self._sparse, self._uncorrected = [], (self._uncorrected + 1) % FEW_TERMS
            # Not only at the end: the last terms may be absent, and a hook cannot supply one.
            lost = None if self._uncorrected and self._left else (exact - rounded).nan_to_num(0, 0, 0)
        given = term if lost is None else (term + lost).to(term.dtype)
        if lost is None and term.numel() and _lie_alike(exact, rounded, term):
            running.add(exact, rounded, term)
            self._sums = exact, rounded
        else:
            with torch.no_grad():
                self._sums = exact + term, rounded + given
        return given


def _lie_alike(*tensors: Tensor) -> bool:
    """Whether a kernel may add them."""
    return all(map(is_plain_cpu, tensors)) and len({x.stride() for x in tensors}) == 1 and not is_watched()


def corrected(
    sums: Sequence[Sum | None], gradients: Sequence[Tensor | None], upstream: object
) -> tuple[Tensor | None, ...] | None:
    """A node's hook. Each of its gradients goes to the sum in the same place, if there is one."""
    given = tuple(total.add(term) if total else term for total, term in zip(sums, gradients, strict=True))
    # Autograd checks the sizes of whatever a hook returns, and a nested tensor has none.
    return None if all(map(operator.is_, given, gradients)) else given
