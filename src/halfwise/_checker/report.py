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
    """The result of one pass, forward or backward, in one mode. With several inputs, it is the worst one.

    Attributes:
        status: `"ok"`, `"note"`, `"error"` or `"skipped"`.
        error: The norm of the difference from the reference, divided by the reference's norm. It is that of
            the worst output, or of all the gradients as one vector. It is `None` if the pass did not finish.
    """

    status: Status = "skipped"
    error: float | None = None  # of the outputs or the gradients; None if the pass did not finish


@dataclass
class Layer:
    """The range and the error of what one module's own operators computed in one pass.

    Attributes:
        module: The module's path.
        phase: `"forward"` or `"backward"`.
        largest: The largest finite magnitude in the reference run.
        smallest: The smallest magnitude other than zero. It is infinite if all values are zero.
        errors: The relative error of the module's last result, by mode.
        largest_in_half: `largest` without the operators that stay in float32, or `None` if all of them do.
    """

    module: str
    phase: Phase
    largest: float = 0.0  # finite magnitude in the reference run
    smallest: float = float("inf")  # nonzero magnitude
    errors: dict[str, float] = field(default_factory=dict)  # of the module's last result, by mode
    largest_in_half: float | None = None  # without the sites that stay in float32; None if there are none


@dataclass
class Operator:
    """The range and the error of what one operator on one line computed in one pass.

    Attributes:
        op: The operator, such as `aten.mm`.
        location: Its `file:line`.
        phase: `"forward"` or `"backward"`.
        largest: The largest finite magnitude in the reference run.
        smallest: The smallest magnitude other than zero. It is infinite if all values are zero.
        errors: The relative error, by mode.
        largest_in_half: As in `Layer`.
    """

    op: str
    location: Location
    phase: Phase
    largest: float = 0.0
    smallest: float = float("inf")
    errors: dict[str, float] = field(default_factory=dict)
    largest_in_half: float | None = None


@dataclass
class OutOfRange:
    """A place where the values of the reference run are too large for a half format.

    Attributes:
        op: The operator, such as `aten.mm`.
        module: The path of the module that ran it.
        location: Its `file:line`.
        phase: `"forward"` or `"backward"`.
        largest: The largest magnitude there.
        formats: The names of the formats that cannot hold it.
        in_float32: Whether every half mode that was checked computes it in float32. If so, it is harmless.
    """

    op: str
    module: str
    location: Location
    phase: Phase
    largest: float
    formats: tuple[str, ...]
    in_float32: bool = False  # in every half mode that was checked, so that it does no harm


@dataclass
class Suggestion:
    """The `keep_fp32` patterns that the check found for an overflow, and how a re-check with them went.

    Attributes:
        modes: The modes that it is for.
        patterns: The patterns to give to `keep_fp32`. It is empty if no choice of modules helps.
        model: It is empty if the patterns are for the target. If the target is a function, it names the
            module to give to `keep_fp32`.
        modules: How many modules the patterns match.
        extra_bytes: How much the parameters and buffers grow.
        remaining: The errors that the re-check still found, in words. Without patterns, it says why no choice
            helps.
    """

    modes: tuple[str, ...]
    patterns: tuple[str, ...] = ()
    model: str = ""
    modules: int = 0
    extra_bytes: int = 0
    remaining: tuple[str, ...] = ()

    @property
    def passes(self) -> bool:
        """Whether there are patterns, and the re-check with them found no error at all."""
        return bool(self.patterns) and not self.remaining


@dataclass
class Excerpt:
    """The source around a location, as it was at the time of the check.

    Attributes:
        first_line: The line number of the first of the lines.
        lines: The text of each line.
    """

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
    """The result of `check()`. Print it to read it.

    A report holds no tensors. It can be pickled, or saved as a web page or as JSON. A saved report contains
    file paths, and five lines of source around each location.

    Attributes:
        target: The target's name.
        thresholds: The thresholds that were used.
        reference: The reference's dtype. It is `"float64"`, or `"float32"` if the target cannot run in
            float64.
        remarks: Why the reference is float32, and what was left out and why.
        failure: The traceback if the target fails in float32 as well, or else `None`.
        outcomes: `outcomes[mode][phase]` has the `status` and `error` of one pass. The phase is `"forward"`
            or `"backward"`.
        findings: One `Finding` for each cause and mode, with errors first.
        ignored: The findings that `ignore` matched.
        layers: For each module and pass, the `smallest` and `largest` magnitude in the reference run, and the
            `errors` by mode. They are in the order in which they finished.
        out_of_range: Every place where the reference's values are too large for a half format, over all the
            inputs.
        operators: The same as `layers` for each operator. It is empty if the target has submodules.
        suggestions: A `Suggestion` for each mode in which an overflow is an error. Modes with the same one
            share it.
        sources: The source lines around each location.
        versions: The versions of `halfwise` and `torch` that ran the check.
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
        """The findings whose severity is `"error"`."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        """Whether the check passed. An error or a failure in float32 makes it false. A note never does."""
        return self.failure is None and not self.errors

    @property
    def causes(self) -> list[list[Finding]]:
        """The findings, grouped as they are printed: one operator's fault on all its lines, in all modes."""
        return by_cause(self.findings)

    def raise_if_failed(self) -> None:
        """Raise unless the report is `ok`. Use it in a test.

        Raises:
            CheckError: A finding is an error, or the target failed in float32.
        """
        __tracebackhide__ = True
        if not self.ok:
            raise CheckError(self)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the report as strict JSON, which `from_json` can read back.

        A number that is not finite becomes the string `"Infinity"`, `"-Infinity"` or `"NaN"`. Python's
        `float` and JavaScript's `Number` both read those. A location is `"file:line"`.

        The format has a version, which is 1, and later releases will keep reading it. Keys may be added
        within a version, so ignore those that you do not know. Messages, hints and the names in `values` may
        change, and there may be new kinds and modes.

        Args:
            path: A file to write the JSON to as well. Any file there is replaced, whole or not at all.

        Raises:
            OSError: The file cannot be written.
        """
        return _saved(Report._formats.json(self), path)

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        """Read a report that `to_json` made, in this release or an earlier one.

        Args:
            text: The JSON itself, not a path.

        Raises:
            TypeError: `text` is not a string or bytes.
            ValueError: The text is not such a report. For example, it has a missing key, a wrong type, an
                unknown version, very deep nesting, or a number too large for a float.
        """
        return Report._formats.from_json(text)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the report as one web page, with no scripts and nothing to fetch.

        The page shows the findings at their source lines, the suggestions, and two plots for each pass. One
        plot has each module's range against the formats' limits, in grey where it is computed in float32
        anyway. The other has the growth of the error. A target without submodules is plotted by operator.

        A notebook shows a report as this page, and keeps its own styles. Names are escaped. Control
        characters are spelt out, both here and in the printed report.

        Args:
            path: A file to write the page to as well. Any file there is replaced, whole or not at all.

        Raises:
            OSError: The file cannot be written.
        """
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
    """The `AssertionError` that `Report.raise_if_failed` raises. Its message is the printed report.

    Attributes:
        report: The report of the check that failed.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
