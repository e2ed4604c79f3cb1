"""Adding rows of a source to chosen rows of a target, which is never widened.

The entries are sorted by target row. One task then sums all of a row's entries in registers, in the order in
which they were given, so the bits do not depend on the number of threads.
"""

import enum
import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch

from ...._internals.dispatch import cpu_kernel
from ...._sizes import ceil_div
from ...operands import address
from .. import isa as isas
from ..isa import Isa
from ..jit import (
    F32,
    I64,
    Launch,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    Variable,
    constant,
    fma,
    kernel,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    when,
)

# About 10 µs of work, which repays waking a thread.
_TASK_ELEMENTS = 1 << 15
# Finding an entry's row takes about as long as adding this many elements.
_ENTRY_ELEMENTS = 16
# Vectors of sums at a time, for as long as that many are left. Eight cover the latency of two adders.
_BLOCK_VECTORS = (8, 2, 1)
# Rows come in no order that the CPU can foresee, so each is asked for this many entries early.
_PREFETCH_ENTRIES = 8

_index_add_ = cpu_kernel(torch.ops.aten.index_add_.default)


class Combine(enum.Enum):
    """What becomes of a row that has entries."""

    ADD = "its value plus their sum"
    MEAN_WITH_TARGET = "the mean of its value and theirs"
    MEAN = "their mean"


def all_below(indices: torch.Tensor, limit: int) -> bool:
    """Whether some integers, of which there is at least one, are all in `range(limit)`."""
    lowest, highest = torch.aminmax(indices)
    return int(lowest) >= 0 and int(highest) < limit


def can_sort(entries: int, rows: int) -> bool:
    """Whether a row and a position fit one word."""
    return entries.bit_length() + rows.bit_length() < 64


def are_rows(indices: torch.Tensor, rows: int) -> bool:
    """Whether `add_rows` takes these indices, for a target of so many rows."""
    return indices.numel() > 0 and can_sort(indices.numel(), rows) and all_below(indices, rows)


def _sorted_words(indices: torch.Tensor, shift: int) -> torch.Tensor:
    """For each entry, its target row above the `shift` bits of its position."""
    words = indices.new_empty(indices.shape, dtype=torch.int64).copy_(indices).view(-1)
    # NumPy sorts plain words with SIMD, several times as fast as `torch.sort` does pairs.
    array = words.numpy()
    array <<= shift
    array |= np.arange(len(array), dtype=np.int64)
    array.sort()
    return words


class _Arguments(NamedTuple):
    target: int
    source: int
    words: int
    picks: int
    scales: int
    target_slab_stride: int
    target_row_stride: int
    source_slab_stride: int
    source_row_stride: int
    slabs: int
    columns: int
    entries: int
    shift: int
    skipped_row: int
    task_slabs: int
    task_entries: int
    alpha: float


@kernel(_Arguments)
def sum_runs(
    job: Record,
    task: Value,
    scratch: Scratch,
    isa: Isa,
    dtype: torch.dtype,
    combine: Combine,
    picked: bool,
    scaled: bool,
) -> None:
    """target[row] += Σ scale · source[entry], over the entries that name that row.

    A task takes the runs of equal target rows that begin among its entries, wherever they end.
    """
    words = Pointer(job.words, I64)
    position_bits = (constant(1) << job.shift) - 1

    def end_of_run(start: Value, row: Value, limit: Value) -> Value:
        end = Variable(start)
        for _ in repeat_while(
            lambda: (end.value < limit) & (words[minimum(end.value, limit - 1)] >> job.shift == row)
        ):
            end.value = end.value + 1
        return end.value

    def source_row(source: Pointer, position: Value) -> Pointer:
        return source + (Pointer(job.picks, I64)[position] if picked else position) * job.source_row_stride

    def sum_block(
        target: Pointer, source: Pointer, run: tuple[Value, Value], parts: list[int | None]
    ) -> None:
        offsets = [number * (lanes or 1) for number, lanes in enumerate(parts)]
        # −0 is what leaves every number as it is, −0 included.
        sums = [Variable(constant(-0.0, F32, lanes)) for lanes in parts]
        for entry in loop(*run):
            ahead = words[minimum(entry + _PREFETCH_ENTRIES, job.entries - 1)]
            for offset in range(0, offsets[-1] + 1, source.per_line):
                (source_row(source, ahead & position_bits) + offset).prefetch()
            position = words[entry] & position_bits
            row = source_row(source, position)
            scale = Pointer(job.scales, F32)[position] if scaled else job.alpha.to(F32)
            for total, offset, lanes in zip(sums, offsets, parts, strict=True):
                total.value = fma((row + offset).load(lanes), scale, total.value)
        for total, offset, lanes in zip(sums, offsets, parts, strict=True):
            result, terms = total.value, run[1] - run[0]
            if combine is not Combine.MEAN:
                result, terms = result + (target + offset).load(lanes), terms + 1
            if combine is not Combine.ADD:
                result = result / terms.to(F32)
            (target + offset).store(result)

    def sum_row(target: Pointer, source: Pointer, run: tuple[Value, Value]) -> None:
        done = constant(0)
        for vectors in _BLOCK_VECTORS:
            step = vectors * isa.lanes
            for column in loop(done, job.columns & -step, step):
                sum_block(target + column, source + column, run, [isa.lanes] * vectors)
            done = job.columns & -step
        for column in loop(done, job.columns):
            sum_block(target + column, source + column, run, [None])

    stretches = (job.entries + job.task_entries - 1) // job.task_entries
    first, first_slab = task % stretches * job.task_entries, task // stretches * job.task_slabs
    last = minimum(first + job.task_entries, job.entries)
    row_before = select(first > 0, words[maximum(first - 1, 0)] >> job.shift, -1)
    own = end_of_run(first, row_before, last)
    for slab in loop(first_slab, minimum(first_slab + job.task_slabs, job.slabs)):
        target = Pointer(job.target, dtype) + slab * job.target_slab_stride
        source = Pointer(job.source, dtype) + slab * job.source_slab_stride
        start = Variable(own)
        for _ in repeat_while(lambda start=start: start.value < last):  # type: ignore[misc]
            row = words[start.value] >> job.shift
            end = end_of_run(start.value + 1, row, job.entries)
            with when(row != job.skipped_row):
                sum_row(target + row * job.target_row_stride, source, (start.value, end))
            start.value = end


def add_rows(
    target: torch.Tensor,
    source: torch.Tensor,
    indices: torch.Tensor,
    *,
    combine: Combine = Combine.ADD,
    scale: torch.Tensor | float = 1.0,
    picks: torch.Tensor | None = None,
    skipped_row: int = -1,
) -> None:
    """`target[:, indices[i]] += scale[i] * source[:, picks[i]]`; with no `picks`, `source[:, i]`.

    Both are checked half tensors of slabs × rows × columns, not empty, that share no memory. The target's
    columns are contiguous. `indices` have passed `are_rows`, and `picks` are in range.
    """
    (slabs, rows, columns), count = target.shape, indices.numel()
    is_plain = combine is Combine.ADD and picks is None and skipped_row < 0 and isinstance(scale, int | float)
    if is_plain and slabs == columns == 1 and rows <= 2 * count:
        # A sort would cost more time than such sums, and more memory than their float32 totals.
        terms = source.reshape(-1).float()
        totals = target[0, :, 0].float()
        target[0, :, 0] = _index_add_(
            totals, 0, indices.reshape(-1), terms if scale == 1 else terms.mul_(scale)
        )
        return
    source = _with_contiguous_columns(source)
    picks = None if picks is None else picks.long().contiguous()
    scales = scale.float().contiguous() if isinstance(scale, torch.Tensor) else None
    shift = count.bit_length()
    words = _sorted_words(indices, shift)
    task_entries = max(1, _TASK_ELEMENTS // (columns + _ENTRY_ELEMENTS))
    task_slabs = max(1, task_entries // count)
    tasks = ceil_div(count, task_entries) * ceil_div(slabs, task_slabs)
    addresses = target.data_ptr(), *(0 if x is None else address(x) for x in (source, words, picks, scales))
    strides, alpha = (
        (*target.stride()[:2], *source.stride()[:2]),
        1.0 if isinstance(scale, torch.Tensor) else scale,
    )
    arguments = (*strides, slabs, columns, count, shift, skipped_row, task_slabs, task_entries, alpha)
    variant = (target.dtype, combine, picks is not None, scales is not None)
    _launch(tasks, torch.get_num_threads(), isas.current(), *variant).run(*addresses, *arguments)


@functools.lru_cache(maxsize=256)
def _launch(tasks: int, threads: int, isa: Isa, *variant: Hashable) -> Launch:
    return sum_runs.bind(Schedule(tasks, workers=min(tasks, threads)), (), isa, *variant)


def _with_contiguous_columns(source: torch.Tensor) -> torch.Tensor:
    """`source`, copied if need be. Slabs and rows that are expanded, as in the gradient of a sum, stay so."""
    if source.shape[2] == 1 or source.stride(2) == 1:
        return source
    distinct = source[tuple(slice(None) if stride else slice(1) for stride in source.stride()[:2])]
    return distinct.contiguous().expand(source.shape)
