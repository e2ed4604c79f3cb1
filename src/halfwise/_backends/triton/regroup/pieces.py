"""A plan as the kernel reads it. It holds no address, stride or batch size, so it is uploaded once.

Runs are cut into pieces of at most one width. A program takes several neighbouring pieces, so its stores
are long stretches of a row even where the keys are narrow.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from ...._regroup_plan.plan import CACHE_SIZE, Plan
from ...tables import upload

# A piece. Outputs are numbered after the inputs. A term is an input and the column where its run begins:
# the first is held here, and `MORE_TERMS` is where the others begin in the same table.
LENGTH, OUTPUT, COLUMN, SHIFT, TERM_COUNT, MORE_TERMS, FIRST_TERM, FIELDS = 0, 1, 2, 3, 4, 5, 6, 8
TERM_FIELDS = 2

# Of one program. The table is filled up to a multiple of this with pieces of no length.
MAX_PIECES = 32
# Threads for each element, counting those that idle in the last piece of a run.
_MAX_WASTE = 1.25


class Pieces(NamedTuple):
    table: torch.Tensor
    number: int
    width: int  # a power of two
    divisor: int  # of every length and column


@functools.lru_cache(maxsize=CACHE_SIZE)
def pieces_of(plan: Plan, widest: int, device: torch.device) -> Pieces:
    """For a plan that has some column to write."""
    runs: list[tuple[int, ...]] = []
    terms: list[int] = []
    divisor = 0
    for output, output_runs in enumerate(plan.outputs, len(plan.input_widths)):
        column = 0
        for length, sources in output_runs:
            first, *others = sources or [(0, 0)]
            runs.append((length, output, column, 0, len(sources), len(terms), *first))
            terms += (item for term in others for item in term)
            divisor = math.gcd(divisor, length, *(offset for _, offset in sources))
            column += length
    by_run = np.array(runs, dtype=np.int64)
    lengths, width = by_run[:, LENGTH], widest
    while (-(-lengths // width)).sum() * width > _MAX_WASTE * lengths.sum():
        width //= 2

    counts = -(-lengths // width)
    pieces = by_run.repeat(counts, axis=0)
    shifts = (np.arange(len(pieces)) - (counts.cumsum() - counts).repeat(counts)) * width
    pieces[:, LENGTH] = np.minimum(pieces[:, LENGTH] - shifts, width)
    pieces[:, COLUMN] += shifts
    pieces[:, SHIFT] = shifts
    padded = np.pad(pieces, ((0, -len(pieces) % MAX_PIECES), (0, 0)))
    padded[:, MORE_TERMS] += padded.size
    table = torch.from_numpy(np.concatenate([padded.ravel(), np.array(terms, dtype=np.int64)]))
    return Pieces(upload(table, device), len(pieces), width, divisor)
