"""The outcome of a check. It holds no tensors, and can be pickled."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from .files import write_whole
from .findings import Finding, Location, Phase, by_cause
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
    largest_in_half: float | None = None  # without the sites that stay in float32; None if there are none


@dataclass
class Operator:
    """What one operator on one line computed in one pass. The figures are as in `Layer`."""

    op: str
    location: Location
    phase: Phase
    largest: float = 0.0
    smallest: float = float("inf")
    errors: dict[str, float] = field(default_factory=dict)
    largest_in_half: float | None = None


@dataclass
class OutOfRange:
    """A site whose values in the reference run are too large for a half format."""

    op: str
    module: str
    location: Location
    phase: Phase
    largest: float
    formats: tuple[str, ...]
    in_float32: bool = False  # in every half mode that was checked, so that it does no harm


@dataclass
class Suggestion:
    """What `keep_fp32` can do about the overflow in some modes.

    Attributes:
        patterns: For `keep_fp32`. Empty if no choice of modules helps.
        model: The module to give to `keep_fp32`, by its path in the findings; empty for the target itself.
        modules: How many modules the patterns match.
        extra_bytes: How much the parameters and buffers grow.
        remaining: The errors that the re-check still found, in words; or, without patterns, the reason.
    """

    modes: tuple[str, ...]
    patterns: tuple[str, ...] = ()
    model: str = ""
    modules: int = 0
    extra_bytes: int = 0
    remaining: tuple[str, ...] = ()

    @property
    def passes(self) -> bool:
        """Whether the re-check with these patterns found no error at all."""
        return bool(self.patterns) and not self.remaining


@dataclass
class Excerpt:
    """The source around a location, as it was at the time of the check."""

    first_line: int
    lines: tuple[str, ...]


class Formats(NamedTuple):
    """The functions that write and read a report. `output` builds on this module, so they are handed in."""

    text: Callable[["Report"], str]
    json: Callable[["Report"], str]
    from_json: Callable[[str | bytes], "Report"]
    page: Callable[["Report"], str]
    fragment: Callable[["Report"], str]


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
        layers: In the order in which they finished.
        operators: The same for each operator, if the target has no submodules.
        out_of_range: Every such site, over all the inputs.
        suggestions: One for each mode that has an overflow; modes with the same one share it.
        sources: By location.
        versions: Of `halfwise` and `torch`, when the check ran.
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
    operators: list[Operator] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    sources: dict[Location, Excerpt] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    _formats: ClassVar[Formats]  # set by the package's `__init__`, which runs before any use

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        """Whether the target ran in float32, and no finding is an error."""
        return self.failure is None and not self.errors

    @property
    def causes(self) -> list[list[Finding]]:
        """The findings, with those of one cause in different modes or on different lines together."""
        return by_cause(self.findings)

    def raise_if_failed(self) -> None:
        """Raise `CheckError` unless the report is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise CheckError(self)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as versioned JSON. With `path`, that file is also replaced, whole or not at all."""
        return _saved(Report._formats.json(self), path)

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        """Read what `to_json` returned, in this release or an earlier one. Other text is a `ValueError`."""
        return Report._formats.from_json(text)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page. With `path`, that file is also replaced, whole or not at all."""
        return _saved(Report._formats.page(self), path)

    def _repr_html_(self) -> str:
        return Report._formats.fragment(self)

    def __repr__(self) -> str:
        return Report._formats.text(self)


def _saved(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_whole(path, text)
    return text


class CheckError(AssertionError):
    """A check found errors. The message is the printed `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
