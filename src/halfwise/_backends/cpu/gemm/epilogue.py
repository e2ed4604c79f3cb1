"""From finished float32 sums to the output: scale, add, activate, and round once."""

from ..activations import activate
from ..isa import Isa
from ..jit import (
    F32,
    I8,
    Matrix,
    Pointer,
    Value,
    Variable,
    as_factor,
    either,
    fma,
    loop,
    subroutine,
    vectors,
    when,
)
from .arguments import Rectangle, Task


@subroutine
def finish(task: Task, part: Rectangle, sums: Matrix, isa: Isa) -> None:
    """Write a part of a task's rectangle. Each row of `sums` is padded to a whole vector."""
    job, activation, lanes = task.job, task.variant.activation, isa.lanes
    alpha, beta = job.alpha.to(F32), job.beta.to(F32)
    unit = as_factor(task.variant.a)[1] * as_factor(task.variant.b)[1]
    out = task.out + (part.top * job.out_row + part.left * job.out_column)
    addend = task.addend + (part.top * job.addend_row + part.left * job.addend_column)
    scale = task.scale + (part.top * job.scale_row + part.left * job.scale_column)

    def finish_vector(row: Value, column: Value, count: Value | None, contiguous: bool) -> None:
        present = part.width - column
        result = Variable(sums.at(row, column).load(lanes) * unit * alpha)
        if task.variant.scale:
            at = scale + (row * job.scale_row + column * job.scale_column)
            for varies in either(job.scale_column != 0):
                if not varies:
                    factor = at.load()
                else:
                    factor = (
                        at.load(lanes, count)
                        if contiguous
                        else at.load_strided(job.scale_column, lanes, present)
                    )
                result.value = result.value * factor
        with when(job.addend != 0):
            at = addend + (row * job.addend_row + column * job.addend_column)
            added = (
                at.load(lanes, count) if contiguous else at.load_strided(job.addend_column, lanes, present)
            )
            result.value = fma(added, beta, result.value)
        target = out + (row * job.out_row + column * job.out_column)

        def write(to: Pointer, floats: Value) -> None:
            if contiguous:
                to.store(floats, count)
            else:
                to.store_strided(floats, job.out_column, present)

        write(target, activate(activation, result.value))
        if activation != "none":
            with when(job.unactivated != 0):
                write((target.to(I8) + (job.unactivated - job.out)).to(target.kind), result.value)

    reads_in_order = ((job.addend == 0) | (job.addend_column == 1)) & (job.scale_column <= 1)
    for contiguous in either((job.out_column == 1) & reads_in_order):
        for row in loop(0, part.height):
            if contiguous:
                for column, count in vectors(part.width, lanes):
                    finish_vector(row, column, count, contiguous)
            else:
                for column in loop(0, part.width, lanes):
                    finish_vector(row, column, None, contiguous)
