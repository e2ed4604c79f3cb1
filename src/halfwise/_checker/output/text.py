"""A report as plain text, and the phrases that the HTML page shares with it."""

import re
import textwrap
from collections.abc import Iterable

from ..findings import Finding, Location, by_cause, grouped, percent
from ..report import Outcome, OutOfRange, Report, Suggestion

_WIDTH = 110
# As PyTorch's messages name them, in a traceback's last line.
_NARROW = re.compile(r"(?:[Ff]loat8\w*|\bHalf\b|BFloat16)(?=.*\n?(?:Forward ran.*\n)?\Z)")
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def render(report: Report) -> str:
    if report.failure is not None:
        lines = [
            *_wrapped(f"{report.target} {failure(report)}:", ""),
            "",
            *report.failure.rstrip().split("\n"),
        ]
    else:
        lines = [f"{report.target} against {report.reference}: {tally(report)}", *report.remarks, ""]
        lines += _table(report)
        if scope := only_training(report):
            lines += ["", *_wrapped(scope, "")]
        for group in report.causes:
            lines += ["", *_cause(group, report)]
        if any(finding.kind == "overflow" for finding in report.findings):
            lines += _out_of_range(report)
        for suggestion in report.suggestions:
            lines += ["", *_wrapped(f"for the overflow in {', '.join(suggestion.modes)}:", "")]
            lines += [f"  {call(suggestion)}"] if suggestion.patterns else []
            lines += _wrapped(advice(suggestion))
    # Line by line, so that a newline in a name cannot start a line of its own.
    return "\n".join(map(printable, lines))


def _table(report: Report) -> list[str]:
    rows = [("mode", "forward", "backward")]
    rows += [(mode, _cell(by["forward"]), _cell(by["backward"])) for mode, by in report.outcomes.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cell(outcome: Outcome) -> str:
    return "-" if outcome.status == "skipped" else f"{outcome.status:5} {size_of_error(outcome)}"


def _cause(group: list[Finding], report: Report) -> list[str]:
    first = group[0]
    title = f"{first.severity}: {first.kind}, {first.phase}, {first.op}{place(group)}"
    lines = [title]
    for location in dict.fromkeys(finding.location for finding in group):
        lines.append(f"  {location}")
        lines += [f"    {source}"] if (source := source_line(report, location)) else []
    messages = [first.message]
    if first.kind == "lost-update" and len(group) > 1:  # each format loses them in its own way
        messages = list(dict.fromkeys(finding.message for finding in group))
    for paragraph in (
        *messages,
        f"modes: {modes_of(group)}",
        *(f"{label}: {fix}" for label, fix in fixes(group)),
    ):
        lines += _wrapped(paragraph)
    return lines


def _out_of_range(report: Report) -> list[str]:
    if not report.out_of_range:
        return []
    exposed = [site for site in report.out_of_range if not site.in_float32]
    lines = ["", f"out of range in the reference: {counted(len(exposed), 'site')}"]
    for sites in by_line(exposed):
        first, peak = sites[0], max(sites, key=lambda site: site.largest)
        formats = " and ".join(peak.formats)
        lines.append(f"  {peak.largest:.4g}, beyond {formats}: {first.phase}, {first.op} at {first.location}")
        lines += [f"    in {name}" for name in folded(site.module for site in sites) if name]
    if wide := len(report.out_of_range) - len(exposed):
        lines.append(f"  {harmless_sites(wide)}")
    return lines


def _wrapped(paragraph: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        paragraph, _WIDTH, initial_indent=indent, subsequent_indent="  ",
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def printable(text: str) -> str:
    """Escape control characters, so that a name from the user's code cannot steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def failure(report: Report) -> str:
    if narrow := _NARROW.search(report.failure or ""):
        return (
            f"fails in float32 as well, over a {narrow.group()} operand that no mode casts; "
            "cast it to the other operands' dtype, or check a model that is already cast as-is"
        )
    return "fails in float32 as well, so precision is not the cause"


def only_training(report: Report) -> str:
    """A sentence on the modes whose forward pass is sound, and whose backward is not."""
    modes = [
        mode
        for mode, by in report.outcomes.items()
        if by["backward"].status == "error" != by["forward"].status
    ]
    if not modes:
        return ""
    where = "" if {each.mode for each in report.errors} == set(modes) else f" in {', '.join(modes)}"
    return f"The errors{where} affect only training: inference has none."


def modes_of(findings: Iterable[Finding]) -> str:
    return ", ".join(dict.fromkeys(each.mode for each in findings))


def fixes(group: list[Finding]) -> list[tuple[str, str]]:
    """Each with its label. Those that were tried come first."""
    texts = []
    for cure in dict.fromkeys(cure for each in group for cure in each.cures):
        cured = [each for each in group if cure in each.cures]
        where = "" if len(cured) == len(group) else f" in {modes_of(cured)}"
        if any(each.mode in {x.mode for x in cured} for each in group if each not in cured):
            where += f" at {', '.join(dict.fromkeys(each.location for each in cured))}"
        texts.append(f"{cure}; a re-check shows that this cures it{where}")
    return [("or" if at else "fix", text) for at, text in enumerate([*texts, group[0].hint])]


def counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"


def tally(report: Report) -> str:
    causes = report.causes
    errors = sum(group[0].severity == "error" for group in causes)
    counts = [counted(errors, "error"), counted(len(causes) - errors, "note")]
    if ignored := len(by_cause(report.ignored)):
        counts.append(f"{ignored} ignored")
    return ", ".join(counts)


def size_of_error(outcome: Outcome) -> str:
    return "raised" if outcome.error is None else percent(outcome.error)


def place(group: list[Finding]) -> str:
    first = group[0]
    others = len({module for finding in group for module in finding.modules}) - 1
    text = f" in {'module ' * first.module.isdecimal()}{first.module}" if first.module else ""
    return text + (f" and {counted(others, 'other module')}" if others > 0 and not first.drift else "")


def source_line(report: Report, location: Location) -> str:
    excerpt = report.sources.get(location)
    lines = dict(enumerate(excerpt.lines, excerpt.first_line)) if excerpt else {}
    return lines.get(location.line, "").strip()


def by_line(sites: Iterable[OutOfRange]) -> list[list[OutOfRange]]:
    """Sites that differ only in their module, together."""
    return grouped(sites, lambda site: (site.phase, site.op, site.location))


def harmless_sites(count: int) -> str:
    return f"and {count} more, computed in float32 and so harmless"


def folded(names: Iterable[str]) -> list[str]:
    """Names that differ only in their first index, as one: `blocks.{2,5}.norm`, or `blocks.{2..5}.norm`."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in dict.fromkeys(names):
        index = _INDEX.search(name)
        ends = (name[: index.start()], name[index.end() :]) if index else (name, "")
        groups.setdefault(ends, []).append(index.group() if index else "")
    return [
        start + (indices[0] if len(indices) == 1 else _braced(indices)) + end
        for (start, end), indices in groups.items()
    ]


def _braced(indices: list[str]) -> str:
    ordered = sorted(indices, key=lambda index: (len(index), index))
    first = int(ordered[0] or 0)
    is_run = len(ordered) > 2 and ordered == [str(first + at) for at in range(len(ordered))]
    return "{" + (f"{ordered[0]}..{ordered[-1]}" if is_run else ",".join(ordered)) + "}"


def call(suggestion: Suggestion) -> str:
    return f"hw.keep_fp32(model, {list(suggestion.patterns)!r})"


def advice(suggestion: Suggestion) -> str:
    remaining = "; ".join(suggestion.remaining)
    if not suggestion.patterns:
        return f"No choice of modules helps: {remaining}."
    which = f" of {suggestion.model}" if suggestion.model else ""
    text = f"That keeps {counted(suggestion.modules, 'module')}{which} in float32, for {_memory(suggestion)}."
    if suggestion.passes:
        return f"{text} A re-check with it passes."
    return f"{text} A re-check with it finds no overflow, but still fails: {remaining}."


def _memory(suggestion: Suggestion) -> str:
    size = suggestion.extra_bytes
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / 2**shift:.1f}".removesuffix(".0") + f" {unit} more"
    return f"{size} bytes more" if size else "no more memory in weights"
