"""A report as plain text: a table of modes by pass, then each cause once."""

import textwrap

from . import wording
from .findings import Finding
from .report import Outcome, Report
from .wording import printable

_WIDTH = 110


def render(report: Report) -> str:
    if report.failure is not None:
        heading = f"{report.target} fails in float32 as well, so precision is not the cause:"
        lines = [heading, "", *report.failure.rstrip().split("\n")]
    else:
        lines = [f"{report.target} against {report.reference}: {wording.tally(report)}", *report.remarks, ""]
        lines += _table(report)
        for group in report.causes:
            lines += ["", *_cause(group, report)]
        if any(finding.kind == "overflow" for finding in report.findings):
            lines += _out_of_range(report)
        for suggestion in report.suggestions:
            lines += ["", *_wrapped(f"for the overflow in {', '.join(suggestion.modes)}:", "")]
            lines += [f"  {wording.call(suggestion)}"] if suggestion.patterns else []
            lines += _wrapped(wording.advice(suggestion))
    # Line by line, so that a newline in a name cannot start a line of its own.
    return "\n".join(map(printable, lines))


def _table(report: Report) -> list[str]:
    rows = [("mode", "forward", "backward")]
    rows += [(mode, _cell(by["forward"]), _cell(by["backward"])) for mode, by in report.outcomes.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cell(outcome: Outcome) -> str:
    return "-" if outcome.status == "skipped" else f"{outcome.status:5} {wording.size_of_error(outcome)}"


def _cause(group: list[Finding], report: Report) -> list[str]:
    first = group[0]
    title = f"{first.severity}: {first.kind}, {first.phase}, {first.op}{wording.place(group)}"
    lines = [title, f"  {first.location}"]
    if source := wording.source_line(report, first.location):
        lines.append(f"    {source}")
    messages = [first.message]
    if first.kind == "lost-update" and len(group) > 1:  # each format loses them in its own way
        messages = [f"in {finding.mode}, {finding.message}" for finding in group]
    modes = ", ".join(finding.mode for finding in group)
    for paragraph in (*messages, f"modes: {modes}", f"fix: {first.hint}"):
        lines += _wrapped(paragraph)
    return lines


def _out_of_range(report: Report) -> list[str]:
    if not report.out_of_range:
        return []
    exposed = [site for site in report.out_of_range if not site.in_float32]
    lines = ["", f"out of range in the reference: {wording.counted(len(exposed), 'site')}"]
    for sites in wording.by_line(exposed):
        first, peak = sites[0], max(sites, key=lambda site: site.largest)
        formats = " and ".join(peak.formats)
        lines.append(f"  {peak.largest:.4g}, beyond {formats}: {first.phase}, {first.op} at {first.location}")
        lines += [f"    in {name}" for name in wording.folded(site.module for site in sites) if name]
    if wide := len(report.out_of_range) - len(exposed):
        lines.append(f"  {wording.harmless_sites(wide)}")
    return lines


def _wrapped(paragraph: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        paragraph, _WIDTH, initial_indent=indent, subsequent_indent="  ",
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip
