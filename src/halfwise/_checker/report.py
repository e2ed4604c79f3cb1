"""The outcome of a check. It holds no tensors, and can be pickled."""

from dataclasses import dataclass, field
from typing import Literal

from .findings import Finding, Location, Phase
from .thresholds import Thresholds

# From best to worst.
Status = Literal["skipped", "ok", "note", "error"]


@dataclass
class Outcome:
    """One pass in one mode, at its worst over the inputs."""

    status: Status = "skipped"
    error: float | None = None  # of the outputs or the gradients; None if the pass did not finish


@dataclass
class Layer:
    """What one module's own operators computed in one pass."""

    module: str
    phase: Phase
    largest: float = 0.0  # finite magnitude in the reference run
    smallest: float = float("inf")  # nonzero magnitude
    errors: dict[str, float] = field(default_factory=dict)  # of the module's last result, by mode


@dataclass
class OutOfRange:
    """A site whose values in the reference run are too large for a half format."""

    op: str
    module: str
    location: Location
    phase: Phase
    largest: float
    formats: tuple[str, ...]


@dataclass(repr=False)
class Report:
    """What `check()` returns.

    Attributes:
        target: The target's name.
        reference: `"float64"`, or `"float32"` if the target cannot run in float64.
        remarks: Why the reference is float32, or why a pass was left out.
        failure: The traceback, if the target fails in float32 as well.
        outcomes: By mode, then by pass.
        findings: One for each cause and mode, errors first.
        ignored: The findings that `ignore` matched.
        layers: In the order in which they ran.
        out_of_range: Every such site, over all the inputs.
    """

    target: str
    thresholds: Thresholds
    reference: str = "float64"
    remarks: list[str] = field(default_factory=list)
    failure: str | None = None
    outcomes: dict[str, dict[Phase, Outcome]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    ignored: list[Finding] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    out_of_range: list[OutOfRange] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        """Whether the target ran in float32, and no finding is an error."""
        return self.failure is None and not self.errors

    @property
    def causes(self) -> list[list[Finding]]:
        """The findings, with those of one cause in different modes together."""
        groups: dict[tuple[str, ...], list[Finding]] = {}
        for finding in self.findings:
            groups.setdefault(finding.cause, []).append(finding)
        return list(groups.values())

    def raise_if_failed(self) -> None:
        """Raise `CheckError` unless the report is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise CheckError(self)

    def __repr__(self) -> str:
        from .text import render

        return render(self)


class CheckError(AssertionError):
    """A check found errors. The message is the printed `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
