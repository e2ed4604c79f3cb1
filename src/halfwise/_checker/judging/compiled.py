"""Compiled code, run as it is compiled. The tracer sees only its eager form."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..findings import PHASES, Anomaly, Phase, Site, percent
from ..measures import Distance, distance
from ..running.observer import Absent
from ..running.runs import Job, Run, run
from ..thresholds import Limits
from . import failures
from .comparing import Comparison
from .verdict import Verdict, overall_error, share_changed

# The compiled results must be this many times as far off as the eager ones.
_WORSE = 4
# Near-ties change fewer of an integer output's values than this.
_MANY_DECISIONS = 0.25
_HINT = "compute this part in float32, or keep it out of the graph with torch.compiler.disable"


class _Compiled(NamedTuple):
    errors: dict[Phase, float]
    raised: tuple[Phase, str] | None


def judge(
    job: Job,
    mode: str,
    site: Site,
    expected: Run,
    eager: Verdict,
    limits: Limits,
    remark: Callable[[str], None],
) -> Anomaly | None:
    """The fault that only compiling brings, if there is one."""
    found = _run(job, mode, expected, eager)
    worse = [
        x for x, error in found.errors.items() if error >= max(limits.severe, _WORSE * eager.errors.get(x, 0))
    ]
    if not (worse or found.raised):
        return None
    wide = _run(job, "float32", expected, eager)
    if wide.raised:
        remark(f"Compiled code is checked only eagerly, since in float32 it raises {wide.raised[1]}")
        return None
    if found.raised:
        message = f"it runs eagerly, and compiled it raises {found.raised[1]}"
        return Anomaly("unsupported", site._replace(phase=found.raised[0]), message, _HINT, severity="error")
    for phase in worse:
        error, what = found.errors[phase], "outputs" if phase == "forward" else "gradients"
        if error > _WORSE * wide.errors[phase]:
            state = "not finite" if error == torch.inf else f"{percent(error)} off"
            message = f"compiled, the {what} are {state}; eagerly they are {percent(eager.errors[phase])} off"
            kind = "nan" if error == torch.inf else "precision"
            return Anomaly(kind, site._replace(phase=phase), message, _HINT, {"error": error}, "error")
    remark("Compiled code is not compared, since it is far off in float32 too, as with other random numbers.")
    return None


def _run(job: Job, mode: str, expected: Run, eager: Verdict) -> _Compiled:
    found: dict[Phase, list[Comparison]] = {phase: [] for phase in PHASES}

    def add(phase: Phase, name: str, result: Tensor) -> None:
        true, before = (
            (expected.outputs if phase == "forward" else expected.gradients) or {},
            eager.compared[phase],
        )
        if name in before and before[name].counts:
            size = before[name].gap.size
            gap = distance(result, true[name]) if result.shape == true[name].shape else Distance(size, size)
            found[phase].append(before[name]._replace(gap=gap))

    # Each mode's graphs would count against Dynamo's limit, past which it runs eagerly, now and later.
    torch.compiler.reset()
    try:
        outcome = run(job, mode, Absent(job.sites()), lambda name, x: add("backward", name, x))
    finally:
        torch.compiler.reset()
    for name, output in (outcome.outputs or {}).items():
        add("forward", name, output)
    errors = {phase: overall_error(phase, each) for phase, each in found.items()}
    if (changed := share_changed(outcome, expected)) >= max(_MANY_DECISIONS, _WORSE * eager.changed):
        errors["forward"] = max(changed, errors["forward"])
    failed: Phase = "forward" if outcome.outputs is None else "backward"
    return _Compiled(errors, (failed, failures.summary(outcome.exception)) if outcome.exception else None)
