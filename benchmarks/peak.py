"""The most that this CPU's FMA units can do, at the vector width in use."""

from pathlib import Path
from typing import NamedTuple

import torch

from halfwise._backends.cpu import isa
from halfwise._backends.cpu.jit import F32, Schedule, Variable, fma, kernel, loop


class _Arguments(NamedTuple):
    turns: int
    factor: float


@kernel(_Arguments)
def fma_chains(job, task, scratch, target, chains, source):
    factor = job.factor.to(F32).splat(target.lanes)
    totals = [Variable(factor + float(chain)) for chain in range(chains)]
    for _ in loop(0, job.turns):
        for total in totals:
            total.value = fma(factor, factor, total.value)
    scratch.result.store(sum((total.value for total in totals[1:]), totals[0].value))


def peak_run(flops):
    """A function that does `flops` operations in registers, on every thread."""
    target, threads = isa.current(), torch.get_num_threads()
    chains = target.tile_rows * target.tile_vectors
    # The cache's own digest covers only the package's sources.
    variant = chains, Path(__file__).read_text()
    turns = int(flops / (2 * chains * target.lanes * threads))
    schedule = Schedule(threads, threads, {"result": target.lanes})
    return fma_chains.bind(schedule, _Arguments(turns, 0.5), target, *variant).run
