"""What a fused kernel is compiled for: a formula, and the loops around it. Sizes and numbers are arguments.

    for each index of the outer dimensions:      # cut into tasks
        for each reduction: loop over its own inner dimensions
        for each index of the row's dimensions:  # those along which no reduction changes
            store

A term is computed outside every loop that it does not depend on.
"""

import enum
from typing import Any, NamedTuple

import torch

from ..jit import STORAGE_TYPES

# In registers, a float is float32 and an integer is int64.
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = frozenset((*STORAGE_TYPES, *INTEGERS, torch.bool))
REDUCTIONS = ("sum", "amax", "amin")


class Term(NamedTuple):
    """One operation of a formula. Its operands are earlier terms, by their places.

    | op | operands | detail | arguments at run time |
    |---|---|---|---|
    | `load` | any further offset | `Pattern` | its strides that are not known |
    | `store`, the last term | the value, any further offset | `Pattern` | the same |
    | `position`: a start plus index × stride | | `Pattern` | the start, and the same |
    | `float`, `integer` | | | its bits |
    | `checked`: an index, if it is in range | the index, the size | whether it may be negative | |
    | `cast` | the value | the dtype | |
    | one of `REDUCTIONS` | the value | the number of inner dimensions | their sizes |
    | one of `functions.FUNCTIONS` | its arguments | | |
    """

    op: str
    operands: tuple[int, ...] = ()
    detail: Any = None


class Pattern(NamedTuple):
    """What is known of a tensor's strides: each is 0, 1 or None."""

    dtype: torch.dtype
    strides: tuple[int | None, ...]  # along the outer dimensions, and then the row's
    inner: tuple[int | None, ...]  # along those of the reduction that reads it


class Lanes(enum.Enum):
    """Where a vector's lanes lie."""

    OUTER = "along the last outer dimension"
    INNER = "along the last dimension of each reduction, and of the row"


class Nest(NamedTuple):
    terms: tuple[Term, ...]
    outer: int  # dimensions; at least one
    row: int
    lanes: Lanes

    @property
    def addresses(self) -> int:
        """One for each load and the store, in order, and then that of the chain's status."""
        return 1 + sum(term.op in ("load", "store") for term in self.terms)


def argument_count(term: Term) -> int:
    if isinstance(term.detail, Pattern):
        return (term.op == "position") + (*term.detail.strides, *term.detail.inner).count(None)
    return term.detail if term.op in REDUCTIONS else term.op in ("float", "integer")
