"""A report as plain text: a table of modes by pass, then each cause once."""

import linecache
import textwrap

from .findings import Finding, percent
from .report import Outcome, Report

_WIDTH = 110


def render(report: Report) -> str:
    if report.failure is not None:
        heading = f"{report.target} fails in float32 as well, so precision is not the cause:"
        return _printable(f"{heading}\n\n{report.failure.rstrip()}")
    causes = report.causes
    errors = sum(group[0].severity == "error" for group in causes)
    counts = [_counted(errors, "error"), _counted(len(causes) - errors, "note")]
    if ignored := len({finding.cause for finding in report.ignored}):
        counts.append(f"{ignored} ignored")
    lines = [f"{report.target} against {report.reference}: {', '.join(counts)}", *report.remarks, ""]
    lines += _table(report)
    for group in causes:
        lines += ["", *_cause(group)]
    return _printable("\n".join(lines))


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"


def _table(report: Report) -> list[str]:
    rows = [("mode", "forward", "backward")]
    rows += [(mode, _cell(by["forward"]), _cell(by["backward"])) for mode, by in report.outcomes.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cell(outcome: Outcome) -> str:
    if outcome.status == "skipped":
        return "-"
    return f"{outcome.status:5} {'raised' if outcome.error is None else percent(outcome.error)}"


def _cause(group: list[Finding]) -> list[str]:
    first = group[0]
    others = len({module for finding in group for module in finding.modules}) - 1
    place = f" in {first.module}" if first.module else ""
    if others > 0 and not first.drift:
        place += f" and {_counted(others, 'other module')}"
    lines = [f"{first.severity}: {first.kind}, {first.phase}, {first.op}{place}", f"  {first.location}"]
    if source := linecache.getline(first.location.file, first.location.line).strip():
        lines.append(f"    {source}")
    modes = ", ".join(finding.mode for finding in group)
    for paragraph in (first.message, f"modes: {modes}", f"fix: {first.hint}"):
        lines += textwrap.wrap(
            paragraph, _WIDTH, initial_indent="  ", subsequent_indent="  ",
            break_long_words=False, break_on_hyphens=False,
        )  # fmt: skip
    return lines


def _printable(text: str) -> str:
    """Names come from the user's code, and must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
