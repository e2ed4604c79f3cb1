"""Which columns go where in a regroup. A plan knows nothing of tensors, dtypes or devices.

A plan is made from named keys or from FBGEMM's table, and an operator takes it as text. Text cannot change
once it is checked, crosses the dispatcher as one argument, lives on no device, is known while tracing, and is
saved with an exported graph. It is JSON: `[input widths, outputs]`, where an output is a list of runs, and a
run is `[length, input, offset, input, offset, ...]`.
"""

import collections
import functools
import itertools
import json
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from ._internals.tracing import constant_while_tracing

# Of each cache of plans, or of what is derived from them.
CACHE_SIZE = 256
# A row of FBGEMM's table: input, output, input offset, output offset, length, link to the key's next use.
TABLE_COLUMNS = 6

Item = TypeVar("Item")
Names = tuple[tuple[str, ...], ...]
Lengths = tuple[tuple[int, ...], ...]
# What a key that is defined twice means.
Duplicates = Literal["error", "first", "last"]

# Iterable, but not a list of names. A set's order, and so the columns', would differ between processes.
_NOT_LISTS = (str, set, frozenset)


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
    """Text that is hashed by a sample. Hashing all of a long plan takes longer than running a small batch."""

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


def frozen(
    keys: Sequence[Sequence[str]], lengths: Sequence[Sequence[int]], groups: Sequence[Sequence[str]]
) -> tuple[Names, Lengths, Names]:
    """Checked copies as tuples, which can key a cache whatever the caller does to its lists later."""
    rows = enumerate(_rows("lengths", lengths))
    return _rows("keys", keys), tuple([_integers(i, row) for i, row in rows]), _rows("groups", groups)


def _rows(name: str, rows: Iterable[Iterable[Item]]) -> tuple[tuple[Item, ...], ...]:
    if isinstance(rows, _NOT_LISTS) or not isinstance(rows, Iterable):
        raise TypeError(f"regroup: {name} must be a list of lists, but is {rows!r}")
    copies: list[tuple[Item, ...]] = []
    for row in rows:
        if isinstance(row, _NOT_LISTS) or not isinstance(row, Iterable):
            raise TypeError(f"regroup: {name} must be a list of lists, but {name}[{len(copies)}] is {row!r}")
        copies.append(tuple(row))
    return tuple(copies)


def _integers(number: int, row: Sequence[int]) -> tuple[int, ...]:
    """A row of lengths as Python integers. This also pins one that the compiler had made symbolic."""
    try:
        return tuple(map(operator.index, row))
    except TypeError as error:
        raise TypeError(f"regroup: lengths[{number}] must hold integers: {error}") from None


def _locate(keys: Names, lengths: Lengths, groups: Names, duplicates: Duplicates) -> list[list[Run]]:
    """For each key of each group, the run that copies it from its input."""
    if len(keys) != len(lengths):
        raise ValueError(f"regroup: keys describes {len(keys)} inputs, but lengths describes {len(lengths)}")
    places: dict[str, Run] = {}
    for source, (names, sizes) in enumerate(zip(keys, lengths, strict=True)):
        if len(names) != len(sizes):
            raise ValueError(
                f"regroup: keys[{source}] has {len(names)} keys, but lengths[{source}] has {len(sizes)}"
            )
        offset = 0
        for name, length in zip(names, sizes, strict=True):
            if length < 0:
                raise ValueError(f"regroup: key {name!r} has the negative length {length}")
            if name not in places or duplicates == "last":
                places[name] = Run(length, ((source, offset),))
            elif duplicates == "error":
                ((first, _),) = places[name].terms
                raise ValueError(f"regroup: key {name!r} is in keys[{first}] and again in keys[{source}]")
            offset += length
    for target, names in enumerate(groups):
        for name in names:
            if name not in places:
                raise ValueError(f"regroup: groups[{target}] asks for key {name!r}, which is in no input")
    return [[places[name] for name in names] for names in groups]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan_text(keys: Names, lengths: Lengths, groups: Names, duplicates: Duplicates) -> str:
    return Plan(map(sum, lengths), _locate(keys, lengths, groups, duplicates)).text


@constant_while_tracing
def plan_text(keys: Names, lengths: Lengths, groups: Names, duplicates: Duplicates) -> str:
    """The plan that deals these keys into these groups, as text. The arguments are from `frozen`."""
    try:
        return _plan_text(keys, lengths, groups, duplicates)
    except TypeError:
        _check_hashable(keys, groups)
        raise


def _check_hashable(keys: Names, groups: Names) -> None:
    """Raise for a key that cannot be looked up. It reads every key, which a cached call cannot afford."""
    for argument, rows in (("keys", keys), ("groups", groups)):
        for number, row in enumerate(rows):
            for name in row:
                if not isinstance(name, Hashable):
                    raise TypeError(
                        f"regroup: {argument}[{number}] must hold strings, but holds {name!r}"
                    ) from None


@constant_while_tracing
def table_for(keys: Names, lengths: Lengths, groups: Names) -> tuple[tuple[int, ...], ...]:
    """FBGEMM's table for these keys: its rows end to end, the inputs' widths and the outputs' widths."""
    _check_hashable(keys, groups)
    located = _locate(keys, lengths, groups, "first")
    rows: list[list[int]] = []
    uses: dict[str, list[int]] = {}
    for target, (names, places) in enumerate(zip(groups, located, strict=True)):
        column = 0
        for name, (length, ((source, offset),)) in zip(names, places, strict=True):
            uses.setdefault(name, []).append(len(rows))
            rows.append([source, target, offset, column, length, 0])
            column += length
    # The link is positive on a first use, negative on a later one, and past the end on the last.
    for first, *later in uses.values():
        if later:
            rows[first][-1] = later[0]
            for use, following in zip(later, [*later[1:], len(rows)], strict=True):
                rows[use][-1] = -following
    output_widths = tuple(sum(place.length for place in places) for places in located)
    return tuple(item for row in rows for item in row), tuple(map(sum, lengths)), output_widths


class TableBytes(bytes):
    """A snapshot of an int32 or int64 tensor, with its `struct` code first. It is hashed by a sample."""

    def __hash__(self) -> int:
        # An odd step, so that it does not land on the same byte of every integer.
        return hash(self[:: len(self) // 128 | 1])

    def tolist(self) -> list[int]:
        items = memoryview(self[1:])
        return (items.cast("i") if self.startswith(b"i") else items.cast("q")).tolist()


@functools.lru_cache(maxsize=64)
def plan_from_table(permutes: TableBytes, in_shapes: TableBytes, out_shapes: TableBytes) -> Plan:
    """Check FBGEMM's table and read it. Its links are ignored: the gradient follows from the rest."""
    items, input_widths, output_widths = permutes.tolist(), in_shapes.tolist(), out_shapes.tolist()
    for name, widths in (("in_shapes", input_widths), ("out_shapes", output_widths)):
        if min(widths, default=0) < 0:
            raise ValueError(f"regroup: {name} holds a negative width: {widths}")
    writes: list[list[tuple[int, int, Run]]] = [[] for _ in output_widths]
    for row in range(len(items) // TABLE_COLUMNS):
        source, target, offset, column, length, _ = items[row * TABLE_COLUMNS : (row + 1) * TABLE_COLUMNS]
        _check_inside(row, "reads", "input", input_widths, source, offset, length)
        _check_inside(row, "writes", "output", output_widths, target, column, length)
        if length:
            writes[target].append((column, row, Run(length, ((source, offset),))))
    return Plan(input_widths, (_tiled(i, width, writes[i]) for i, width in enumerate(output_widths)))


def _check_inside(
    row: int, verb: str, side: str, widths: Sequence[int], tensor: int, offset: int, length: int
) -> None:
    if not 0 <= tensor < len(widths):
        raise ValueError(f"regroup: permutes[{row}] {verb} {side} {tensor}, but there are {len(widths)}")
    if not 0 <= offset <= offset + length <= widths[tensor]:
        raise ValueError(
            f"regroup: permutes[{row}] {verb} columns {offset}:{offset + length} of {side} {tensor}, "
            f"which has {widths[tensor]}"
        )


def _tiled(target: int, width: int, writes: list[tuple[int, int, Run]]) -> list[Run]:
    """The runs of one output from left to right. They must cover each of its columns once."""
    runs, covered, previous = [], 0, 0
    for column, row, run in [*sorted(writes), (width, -1, Run(0, ()))]:
        if column > covered:
            raise ValueError(
                f"regroup: permutes leaves columns {covered}:{column} of output {target} unwritten"
            )
        if column < covered:
            raise ValueError(
                f"regroup: permutes[{previous}] and permutes[{row}] both write column {column} "
                f"of output {target}"
            )
        runs.append(run)
        covered, previous = column + run.length, row
    return runs
