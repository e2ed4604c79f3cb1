"""One step of a model, watched: its results, its peak memory and its time."""

import itertools
import os
import time
from typing import NamedTuple

import torch

from halfwise._backends.cpu.jit import threads

# Or the profiler announces each start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


class Audit(NamedTuple):
    output: torch.Tensor
    gradients: dict[str, torch.Tensor]
    peak_bytes: int
    seconds: float


def peak_allocated(run):
    """`run()`, and the most bytes that it held from PyTorch's allocator, halfwise's scratch included."""
    threads.kept.scratch = (None, 0, 0)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return result, max(itertools.accumulate(changes, initial=0))


def weight_bytes(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


def audit(step):
    def timed():
        start = time.perf_counter()
        return step.run(), time.perf_counter() - start

    step.model.zero_grad()
    (output, seconds), peak = peak_allocated(timed)
    gradients = {name: x.grad for name, x in step.model.named_parameters() if x.grad is not None}
    return Audit(output, gradients, weight_bytes(step.model) + peak, seconds)


def _norm(tensor):
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()


def errors(result, reference):
    """Relative, in the 2-norm: of the output, and if there are gradients, of all and of the worst one."""
    output = _norm(result.output - reference.output) / _norm(reference.output)
    if not reference.gradients:
        return {"output": output}
    sizes = torch.tensor([_norm(exact) for exact in reference.gradients.values()])
    misses = torch.tensor([_norm(result.gradients[name] - x) for name, x in reference.gradients.items()])
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    real = sizes > 1e-3 * sizes.median()
    worst = (misses / sizes)[real].max().item()
    return {"output": output, "gradients": _norm(misses) / _norm(sizes), "worst gradient": worst}
