"""The end of `halfwise run --report`: where the slowest rows come from, and what to try."""

import linecache
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from .._accelerate import ledger
from .._accelerate.ledger import Entry
from .._accelerate.reasons import Reason
from .._checker.findings import Location
from .._checker.output.text import printable
from .._formats import name_of

_Key = TypeVar("_Key")

_ROWS, _SHAPES, _SUGGESTIONS = 5, 2, 3
# Of the time listed. Less than this is not worth a change.
_WORTH = 0.1
# Fewer calls than this are not worth compiling, and fewer casts may be those of loading a model.
_MANY_CALLS = 2000


def render(entries: Sequence[Entry]) -> str:
    if not entries:
        return ""
    total = sum(entry.seconds for entry in entries) or 1.0
    lines = ["", "the slowest rows"]
    for entry in sorted(entries, key=lambda entry: -entry.seconds)[:_ROWS]:
        lines.append(f"  {entry.operator}, {name_of(entry.dtype)}: {entry.seconds / total:.0%} of the time")
        lines += [f"    {detail}" for detail in _details(entry)]
    lines += ["", "what to try"]
    found = sorted((each for each in _suggestions(entries, total) if each[0] >= _WORTH), reverse=True)
    for number, (_, text) in enumerate(found[:_SUGGESTIONS], 1):
        lines += textwrap.wrap(
            f"  {number}. {text}",
            110,
            subsequent_indent="     ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    if not found:
        lines.append("  Nothing stands out: no avoidable cost takes a tenth of the time.")
    return "".join(printable(line) + "\n" for line in lines)


def _largest(tally: Mapping[_Key, float], count: int = 1) -> list[_Key]:
    return sorted(tally, key=lambda key: -tally[key])[:count]


def _details(entry: Entry) -> Iterator[str]:
    for line in map(Location, _largest(entry.lines)):
        yield f"at {line}" + (", and other lines" if len(entry.lines) > 1 else "")
        if source := linecache.getline(line.file, line.line).strip():
            yield f"  {source}"
    if commonest := _largest(entry.shapes, _SHAPES):
        shares = (f"{' '.join(map(str, x))} in {entry.shapes[x] / entry.calls:.0%}" for x in commonest)
        yield f"shapes: {', '.join(shares)} of the calls"
    for reason in _largest(entry.reasons):
        yield f"left to PyTorch, since {reason.value}"


def _at(entries: Sequence[Entry]) -> str:
    slowest = max(entries, key=lambda entry: entry.seconds)
    return "".join(f", most at {line}" for line in _largest(slowest.lines))


def _suggestions(entries: Sequence[Entry], total: float) -> Iterator[tuple[float, str]]:
    """Each with the share of the time that it concerns."""
    eager = [each for each in entries if each.operator != ledger.COMPILED]
    if (calls := sum(each.small_calls for each in eager)) >= _MANY_CALLS:
        share = sum(each.small_seconds for each in eager) / total
        yield share, (
            f"{calls:,} calls on under {ledger.SMALL_ELEMENTS:,} elements take {share:.0%} of the time, "
            'besides the Python around them. Fuse them: model.compile(backend="halfwise").'
        )  # fmt: skip
    if off := [each for each in entries if Reason.OFF in each.reasons]:
        share = sum(each.reasons[Reason.OFF] for each in off) / total
        yield (
            share,
            f"{share:.0%} of the time passes while halfwise is off{_at(off)}. Remove that hw.disable().",
        )
    casts = [each for each in entries if each.operator == "_to_copy" and each.dtype.itemsize > 1]
    if sum(each.calls for each in casts) >= _MANY_CALLS:
        share = sum(each.seconds for each in casts) / total
        yield share, (
            f"Casts take {share:.0%} of the time{_at(casts)}. If they are of weights, as under autocast, "
            "cast the model once instead."
        )  # fmt: skip
    for entry in entries:
        if entry.served or entry in casts or entry in off:
            continue
        share = (entry.seconds - entry.small_seconds) / total
        subject = f"{entry.operator} takes {share:.0%} of the time{_at([entry])}."
        if entry.dtype.itemsize == 1:
            yield share, f"{subject} float8 is slow on a CPU, so keep these values in bfloat16."
        elif Reason.LAYOUT in entry.reasons:
            yield share, f"{subject} halfwise would serve plain dense tensors there."
        elif Reason.NATIVE not in entry.reasons:
            yield (
                share,
                f"{subject} Time it on float32 operands, or compile that code so that it may be fused.",
            )
