"""A report as one HTML page, with no script and nothing to fetch."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import BinaryIO

from ..findings import PHASES, Finding, Location, Phase, by_cause, grouped, percent
from ..report import Outcome, OutOfRange, Report, Suggestion
from . import plots, text
from .markup import ROOT, STYLE, Content, Markup, tag

# Findings beyond this many are folded away.
_SHOWN = 8
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# Every release's pages open like this. A page of the user's that embeds a report does not.
_OPENING = re.compile(
    rb'<!DOCTYPE html>\s*<html lang="en"><head>(<meta [^>]*>)*<title>[^<]*: halfwise check</title>'
)
_CAPTION = (
    "A bar runs from the smallest nonzero magnitude to the largest, and is red if the largest is outside "
    "float16's normal range. What is computed in float32 anyway is grey. bfloat16 reaches from 1.2e-38 to "
    "3.4e38. An error is against the same steps without rounding. Point at a column for its figures."
)


def document(report: Report) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', f'{report.target}: halfwise check')}</head><body>{fragment(report)}</body></html>\n"
    )


def is_document(file: BinaryIO) -> bool:
    """Whether the file holds one such page and no more. It may be huge, so its opening is tested first."""
    opening = file.read(2**16)
    return bool(_OPENING.match(opening)) and not (opening + file.read()).partition(b"</html>")[2].strip()


def fragment(report: Report) -> str:
    # The other two classes keep a notebook from typesetting what lies between dollar signs.
    classes = {"class": f"{ROOT} tex2jax_ignore mathjax_ignore"}
    return str(tag("div", tag("style", Markup(STYLE)), _sections(report), **classes))


def _sections(report: Report) -> Iterator[Content]:
    verdict = tag("span.badge.ok", "passed") if report.ok else tag("span.badge.error", "failed")
    yield tag("div.head", tag("h1", report.target), verdict)
    if report.failure is not None:
        yield tag("p", f"It {text.failure(report)}.")
        yield tag("div.source", (tag("div", line) for line in report.failure.rstrip().split("\n")))
        return
    yield tag("p.muted", f"Checked against {report.reference}: {text.tally(report)}.")
    yield (tag("p.muted", remark) for remark in report.remarks)
    rows = ([mode, *(_outcome(by[phase]) for phase in PHASES)] for mode, by in report.outcomes.items())
    yield _table("modes", ["mode", *PHASES], rows)
    if scope := text.only_training(report):
        yield tag("p", scope)
    if cards := [_cause(group, report) for group in report.causes]:
        yield tag("h2", "Findings"), cards[:_SHOWN]
        if rest := cards[_SHOWN:]:
            yield _folded(f"{len(rest)} more", rest)
    if ignored := by_cause(report.ignored):
        yield _folded(f"{len(ignored)} ignored", [_cause(group, report) for group in ignored])
    if report.suggestions:
        yield tag("h2", "Modules to keep in float32")
        yield map(_suggestion, report.suggestions)
    for phase in PHASES:
        yield _layers(report, phase)
    yield _out_of_range(report)


def _table(kind: str, headings: Sequence[str], rows: Iterator[Sequence[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag(f"table.{kind}", head, body))


def _folded(summary: str, content: Content) -> Markup:
    return tag("details", tag("summary", summary), content)


def _outcome(outcome: Outcome) -> Content:
    if outcome.status == "skipped":
        return tag("span.muted", "not checked")
    return tag(f"span.badge.{outcome.status}", outcome.status), " ", text.size_of_error(outcome)


def _suggestion(suggestion: Suggestion) -> Markup:
    return tag(
        "div.card.ok" if suggestion.passes else "div.card",
        tag("div.muted", f"For the overflow in {', '.join(suggestion.modes)}"),
        tag("div.source", tag("div.here", text.call(suggestion))) if suggestion.patterns else None,
        tag("p", text.advice(suggestion)),
    )


def _cause(group: list[Finding], report: Report) -> Markup:
    first = group[0]
    alike = grouped(group, lambda finding: finding.message)
    messages = [(text.modes_of(same), same[0].message) for same in alike]
    modules = list(dict.fromkeys(module for finding in group for module in finding.modules if module))
    return tag(
        f"div.card.{first.severity}",
        tag(f"span.badge.{first.severity}", first.severity),
        " ",
        tag("strong", first.kind),
        f" in {first.phase}: ",
        tag("code", first.op, text.place(group)),
        (
            (tag("p.muted", _location(at)), _source(report, at))
            for at in dict.fromkeys(x.location for x in group)
        ),
        (tag("p", tag("strong", modes), f": {message}.") for modes, message in messages),
        (tag("p", tag("strong", label.capitalize()), f": {fix}.") for label, fix in text.fixes(group)),
        _folded(text.counted(len(modules), "module"), _names(modules)) if len(modules) > 1 else None,
    )


def _location(location: Location) -> Markup:
    """A location by its file's name, with the whole path on hover."""
    return tag("code", PurePath(location).name, title=location)


def _names(modules: list[str]) -> Content:
    return [tag("div", tag("code", name or "(the target)")) for name in text.folded(modules)]


def _source(report: Report, location: Location) -> Content:
    if (excerpt := report.sources.get(location)) is None:
        return None
    lines = textwrap.dedent("\n".join(excerpt.lines).expandtabs(4)).rstrip().split("\n")
    numbered = (
        tag("div.here" if number == location.line else "div", tag("span", str(number)), line)
        for number, line in enumerate(lines, excerpt.first_line)
    )
    return tag("div.source", numbered)


def _layers(report: Report, phase: Phase) -> Iterator[Content]:
    every: Sequence[plots.Row] = report.operators or report.layers
    if not (rows := [row for row in every if row.phase == phase]):
        return
    noun, modes = "operator" if report.operators else "module", list(report.outcomes)
    yield tag("h2", f"{phase.capitalize()}, {noun} by {noun}")
    if phase == "forward":
        yield tag("p.muted", _CAPTION)
    # A module that computes only in a half mode, as one that clamps does, has no place in the order.
    yield plots.plot([row for row in rows if row.largest] or rows, modes)
    figures = (
        [
            tag("code.tight", plots.label(row)),
            tag("span.tight", plots.span(row)),
            *(tag("span.tight", percent(row.errors[mode]) if mode in row.errors else "") for mode in modes),
        ]
        for row in rows
    )
    table = _table("wide", [noun, "magnitudes", *modes], figures)
    yield _folded(f"The figures for {text.counted(len(rows), noun)}", table)


def _out_of_range(report: Report) -> Iterator[Content]:
    if not report.out_of_range:
        return
    exposed = [site for site in report.out_of_range if not site.in_float32]
    yield tag("h2", f"Out of range in the reference: {text.counted(len(exposed), 'site')}")
    if exposed:
        yield _table_of_sites(exposed, report)
    if wide := [site for site in report.out_of_range if site.in_float32]:
        yield _folded(text.harmless_sites(len(wide)), _table_of_sites(wide, report))


def _table_of_sites(sites: list[OutOfRange], report: Report) -> Markup:
    rows = (_site_cells(line, report) for line in text.by_line(sites))
    return _table("wide", ["largest", "beyond", "operator", "line and modules"], rows)


def _site_cells(sites: list[OutOfRange], report: Report) -> list[Content]:
    peak = max(sites, key=lambda site: site.largest)
    source = tag("code", text.source_line(report, peak.location))
    line = tag("div", tag("span.muted", _location(peak.location)), " ", source)
    return [
        tag("span.tight", f"{peak.largest:.4g}"),
        tag("span.tight", ", ".join(peak.formats)),
        [tag("code.tight", peak.op), tag("div.muted", peak.phase)],
        [line, tag("div.muted", _names([site.module for site in sites if site.module]))],
    ]
