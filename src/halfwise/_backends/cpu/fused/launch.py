"""Cutting a fused kernel's loops into tasks. No reduction is cut, so the threads change no result."""

import math
from collections.abc import Sequence

from ...._sizes import ceil_div, share
from .. import chain
from ..isa import Isa
from ..jit import Schedule
from .functions import COSTLY
from .loops import fused
from .nest import REDUCTIONS, Lanes, Nest, argument_count

# Waking a thread takes about as long as this many cheap operations on an element.
_WORK_PER_THREAD = 1 << 16
_COSTLY_WORK = 20
# Several tasks to a thread, so that a slow core holds none up.
_TASKS_PER_THREAD = 4
# The widest vector. Tasks start on one, so no element moves between the vector loop and the scalar one.
_COLUMN_MULTIPLE = 32


def bind(nest: Nest, sizes: Sequence[int], arguments: Sequence[int], isa: Isa, threads: int) -> chain.Step:
    """The step that runs a nest of these sizes, which are not 0. `arguments` are the terms', in order."""
    longest, work, first = math.prod(sizes[nest.outer :]), 0, 0
    for term in nest.terms:
        own = arguments[first : (first := first + argument_count(term))]
        longest = max(longest, math.prod(own)) if term.op in REDUCTIONS else longest
        work += _COSTLY_WORK if term.op in COSTLY else 1
    lines, columns = math.prod(sizes[: nest.outer - 1]), sizes[nest.outer - 1]
    workers = max(1, min(threads, lines * columns * longest * work // _WORK_PER_THREAD))
    if len(nest.terms[-1].operands) > 1:  # indices may repeat, and then the last must win
        workers = 1
    wanted = 1 if workers == 1 else workers * _TASKS_PER_THREAD
    task_lines = ceil_div(lines, wanted)
    multiple = _COLUMN_MULTIPLE if nest.lanes is Lanes.OUTER else 1
    task_columns = share(columns, ceil_div(wanted, lines), multiple)
    column_tasks = ceil_div(columns, task_columns)
    tasks = ceil_div(lines, task_lines) * column_tasks
    words = (lines, task_lines, task_columns, column_tasks, *sizes, *arguments)
    launch = fused.bind(Schedule(tasks, min(workers, tasks)), words, isa, nest)
    return chain.Step((launch, [chain.Operand(number) for number in range(nest.addresses)]))
