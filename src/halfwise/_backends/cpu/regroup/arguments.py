"""What the regroup kernel is told. Every table holds 64-bit integers.

The outputs are taken side by side as one row of `columns`. "Rows" are the batch and "columns" the keys,
whichever dimension of the tensors each of them is.
"""

import functools
from array import array
from typing import NamedTuple

import torch

from ...._regroup_plan.plan import CACHE_SIZE, Plan

# A run: its first column, its first term's place in the table of terms, and its output as a term.
RUN_START, RUN_TERMS, RUN_OUTPUT, RUN_FIELDS = 0, 1, 2, 4
# A term: an operand, and what to add to a column to find that operand's own.
TERM_OPERAND, TERM_SHIFT, TERM_FIELDS = 0, 1, 2
# An operand: its two strides in elements, and its dtype's place in `Variant.dtypes`.
OPERAND_STRIDE, OPERAND_STEP, OPERAND_KIND, OPERAND_FIELDS = 0, 1, 2, 3


class Tables(NamedTuple):
    """Addresses. The operands are the inputs, then one element of zero bits, then the outputs."""

    addresses: int  # of each operand's first element
    operands: int
    runs: int  # with one more at the end, where the last run stops
    terms: int


class Partition(NamedTuple):
    """How the outputs are cut into tasks. A task goes through its runs once for each block of rows."""

    run_count: int
    rows: int
    columns: int
    task_rows: int
    task_columns: int
    column_tasks: int
    block_rows: int


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    itemsize: int  # of the outputs
    dtypes: tuple[torch.dtype, ...]  # the outputs' and then any others; none if bits are only moved
    has_sums: bool
    key_dim: int
    streams: bool  # bits are only moved, no input is strided, and every run is whole lines of the cache


@functools.lru_cache(maxsize=CACHE_SIZE)
def runs_and_terms(plan: Plan) -> tuple["array[int]", "array[int]"]:
    runs, terms = array("q"), array("q")
    zeros, start = len(plan.input_widths), 0
    for operand, output in enumerate(plan.outputs, zeros + 1):
        output_start = start
        for run in output:
            runs.extend((start, len(terms), operand, -output_start))
            for source, offset in run.terms or [(zeros, 0)]:
                terms.extend((source, offset - start))
            start += run.length
    runs.extend((start, len(terms), 0, 0))
    return runs, terms
