"""A plan, and the text that stands for it in an operator's arguments.

Text cannot change once it is checked, crosses the dispatcher as one argument, lives on no device, is known
while tracing, and is saved with an exported graph. It is JSON: `[input widths, outputs]`, where an output is
a list of runs, and a run is `[length, input, offset, input, offset, ...]`.
"""

import collections
import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Of each cache of plans, or of what is derived from them.
CACHE_SIZE = 256


class Run(NamedTuple):
    """The next `length` columns of an output: the sum of its terms, or zeros if it has none."""

    length: int
    terms: tuple[tuple[int, int], ...]  # an input, and the first column to take from it


class Plan:
    """A linear map from columns to columns. An output is its runs end to end, so all of it is written."""

    def __init__(self, input_widths: Iterable[int], outputs: Iterable[Iterable[Run]]) -> None:
        self.input_widths = tuple(input_widths)
        self.outputs = tuple(_merged(runs) for runs in outputs)
        self.output_widths = tuple(sum(run.length for run in runs) for runs in self.outputs)
        self.has_sums = any(len(run.terms) > 1 for runs in self.outputs for run in runs)

    @functools.cached_property
    def text(self) -> str:
        outputs = [[(run.length, *itertools.chain(*run.terms)) for run in runs] for runs in self.outputs]
        return json.dumps([self.input_widths, outputs], separators=(",", ":"))


def _merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    """Without empty runs, and with each run that continues the one before joined to it."""
    merged: list[Run] = []
    for run in runs:
        if merged and run.terms == tuple((source, at + merged[-1].length) for source, at in merged[-1].terms):
            merged[-1] = Run(merged[-1].length + run.length, merged[-1].terms)
        elif run.length:
            merged.append(run)
    return tuple(merged)


@functools.lru_cache(maxsize=CACHE_SIZE)
def transposed(plan: Plan) -> Plan:
    """The gradient's plan: each input column is the sum of the output columns that it went to, in order."""
    uses: list[list[tuple[int, int, int, int]]] = [[] for _ in plan.input_widths]
    for target, runs in enumerate(plan.outputs):
        column = 0
        for length, terms in runs:
            for source, offset in terms:
                uses[source].append((offset, length, target, column))
            column += length
    return Plan(plan.output_widths, map(_summed, plan.input_widths, uses))


def _summed(width: int, uses: Sequence[tuple[int, int, int, int]]) -> list[Run]:
    """Cut a row wherever a use begins or ends. Each piece gets a term from every use that covers it."""
    toggled = collections.defaultdict(set)
    for number, (offset, length, _, _) in enumerate(uses):
        toggled[offset].add(number)
        toggled[offset + length].add(number)
    runs = []
    active: set[int] = set()
    for start, stop in itertools.pairwise(sorted({0, width, *toggled})):
        active ^= toggled[start]
        covering = (uses[number] for number in sorted(active))
        terms = tuple((target, column + start - offset) for offset, _, target, column in covering)
        runs.append(Run(stop - start, terms))
    return runs


@functools.lru_cache(maxsize=CACHE_SIZE)
def restricted(plan: Plan, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Plan:
    """The plan for only these outputs, from only these inputs. The other inputs count as zero."""
    renumbered = {old: new for new, old in enumerate(inputs)}

    def kept(run: Run) -> Run:
        return Run(run.length, tuple((renumbered[old], at) for old, at in run.terms if old in renumbered))

    return Plan((plan.input_widths[i] for i in inputs), (map(kept, plan.outputs[i]) for i in outputs))


class _SampledText(str):
    """Hashing all of a long plan takes longer than running it on a small batch. Equality still reads all."""

    def __hash__(self) -> int:
        return hash(self[:: len(self) // 64 + 1])


def parse(text: str) -> Plan:
    """The plan that `text` stands for, checked so that it reads only inside its inputs."""
    return _parse(_SampledText(text))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _parse(text: str) -> Plan:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    match parsed:
        case [widths, list(outputs)] if _are_sizes(widths) and all(type(runs) is list for runs in outputs):
            checked = (
                [_checked_run(run, widths, f"run {i} of output {target}") for i, run in enumerate(runs)]
                for target, runs in enumerate(outputs)
            )
            return Plan(widths, checked)
    raise ValueError(f"regroup: a plan is JSON of the form [input widths, outputs], but got {text[:80]!r}")


def _are_sizes(items: object) -> bool:
    return type(items) is list and all(type(item) is int and 0 <= item < 1 << 63 for item in items)


def _checked_run(run: list[int], widths: Sequence[int], name: str) -> Run:
    if not _are_sizes(run) or len(run) % 2 == 0:
        raise ValueError(
            f"regroup: the plan's {name} must be [length, input, offset, ...], none negative, but is {run}"
        )
    length, terms = run[0], tuple(zip(run[1::2], run[2::2], strict=True))
    for source, offset in terms:
        if source >= len(widths):
            raise ValueError(f"regroup: the plan's {name} reads input {source}, but there are {len(widths)}")
        if offset + length > widths[source]:
            raise ValueError(
                f"regroup: the plan's {name} reads columns {offset}:{offset + length} of input {source}, "
                f"which has {widths[source]}"
            )
    return Run(length, terms)
