"""A mode's results against the reference's: which suspects did harm, and what is only drift."""

import math
import statistics
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .causes import UNRELATED
from .findings import Phase, Severity, Suspect, percent
from .measures import Distance, combined, distance, is_sentinel
from .runs import Run
from .tracer import Tracer

# A true value this far below its error is the reference's own rounding noise, so the value is really zero.
_NOISE = {"float64": 2.0**-24, "float32": 2.0**-9}


@dataclass
class Verdict:
    suspects: dict[Suspect, Severity] = field(default_factory=dict)
    drift: list[Suspect] = field(default_factory=list)
    errors: dict[Phase, float] = field(default_factory=dict)  # of the passes that finished
    harmed: dict[Phase, set[Suspect]] = field(default_factory=dict)  # by whom


def judge(run: Run, reference: Run, reference_name: str, tracer: Tracer) -> Verdict:
    verdict = Verdict()
    passes: dict[Phase, tuple[dict[str, Tensor] | None, dict[str, Tensor] | None]] = {
        "forward": (run.outputs, reference.outputs),
        "backward": (run.gradients, reference.gradients),
    }
    for phase, (results, expected) in passes.items():
        if results is not None and expected is not None:
            _judge_pass(verdict, phase, results, expected, _NOISE[reference_name], tracer)
    guilty = tracer.escaped.union(*verdict.harmed.values())
    for suspect in (*tracer.suspects, *(guilty - tracer.suspects.keys())):
        if severity := "error" if suspect in guilty else suspect.severity:
            verdict.suspects[suspect] = severity
    # A line that fails in forward usually fails the same way in its derivative, and one fix cures both.
    errors = [suspect for suspect, severity in verdict.suspects.items() if severity == "error"]
    in_forward = {_place(suspect): suspect for suspect in errors if suspect.site.phase == "forward"}
    for suspect in errors:
        if suspect.site.phase == "backward" and (earlier := in_forward.get(_place(suspect))):
            del verdict.suspects[suspect]
            verdict.harmed.get("backward", set()).add(earlier)
    return verdict


def _place(suspect: Suspect) -> tuple[str, ...]:
    return suspect.kind, suspect.site.module, suspect.site.location


def _judge_pass(
    verdict: Verdict,
    phase: Phase,
    results: dict[str, Tensor],
    expected: dict[str, Tensor],
    noise: float,
    tracer: Tracer,
) -> None:
    limits = tracer.limits
    shared = [name for name in results if name in expected and results[name].numel()]
    gaps = {
        name: distance(results[name], expected[name]) for name in shared if _alike(results, expected, name)
    }
    gaps = {name: gap for name, gap in gaps.items() if gap.broken or gap.size > noise * gap.difference}
    typical = statistics.median(
        [gap.size / math.sqrt(results[name].numel()) for name, gap in gaps.items()] or [0]
    )
    harmed = verdict.harmed[phase] = set()
    for name, gap in gaps.items():
        history = tracer.shadows.history(results[name])
        if history is None or gap.error < limits.visible:
            continue
        # Autograd's own formulas cancel wherever a gradient is nearly zero beside the others.
        matters = gap.broken or gap.difference >= limits.severe * typical * math.sqrt(results[name].numel())
        harmed |= {each for each in history.blame if matters or not (each.amplifies and each.site.node)}
    # Gradients are one vector to an optimizer. Outputs each have a scale of their own.
    worst = max((gap.error for gap in gaps.values()), default=0.0)
    verdict.errors[phase] = error = combined(list(gaps.values())).error if phase == "backward" else worst
    reshaped = any(not _alike(results, expected, name) for name in shared)
    if tracer.reinterpreted and (reshaped or error >= UNRELATED):
        harmed.clear()
        harmed.add(tracer.reinterpreted)
    if errors := {each for each in tracer.suspects if each.severity == "error"}.union(
        *verdict.harmed.values()
    ):
        if error >= limits.severe and not harmed:
            harmed |= errors
        return
    if error == math.inf:
        harmed.add(_unexplained_nan(tracer, phase, gaps))
    elif error >= limits.severe:
        verdict.drift.append(_drift(tracer, phase, error))


def _alike(results: dict[str, Tensor], expected: dict[str, Tensor], name: str) -> bool:
    """Shapes can depend on the values, as after a threshold."""
    return results[name].shape == expected[name].shape


def _unexplained_nan(tracer: Tracer, phase: Phase, gaps: dict[str, Distance]) -> Suspect:
    if tracer.first_nan:
        return tracer.first_nan
    name = next(name for name, gap in gaps.items() if gap.broken)
    message = f"{name} is not finite where the reference's is, and no operator is seen to cause that"
    hint = "look for code that depends on the dtype, or that computes outside PyTorch"
    return Suspect("nan", tracer.sites.last._replace(phase=phase), message, hint)


def _drift(tracer: Tracer, phase: Phase, error: float) -> Suspect:
    what = "outputs" if phase == "forward" else "gradients"
    message = f"the {what} are {percent(error)} from the reference, with no single cause"
    if site := tracer.first_severe.get(phase):
        message += f"; the error first passes {percent(tracer.limits.severe)} here"
    hint = "none is needed if the task's own metric holds; rounding accumulates, and flips ReLUs and maxima"
    return Suspect(
        "precision", site or tracer.sites.last._replace(phase=phase), message, hint, {"error": error}
    )


def prepare_reference(results: dict[str, Tensor]) -> None:
    """Make a mask's `finfo.min` the infinity that it stands for, and keep large tensors in float32.

    That is exact enough to measure a half result by, where it has the range.
    """
    facts = torch.finfo(torch.float32)
    for name, values in results.items():
        peak = max(abs(end.item()) for end in values.aminmax()) if values.numel() else 0
        if not peak < torch.finfo(torch.float16).max:
            results[name] = values.where(~is_sentinel(values.double().abs()), values * math.inf)
        elif values.numel() > 1024 and peak > facts.tiny**0.5:
            results[name] = values.float()
