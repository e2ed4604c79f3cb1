"""From named keys to a plan."""

import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from .._internals.tracing import constant_while_tracing
from .plan import CACHE_SIZE, Plan, Run

Item = TypeVar("Item")
Names = tuple[tuple[str, ...], ...]
Lengths = tuple[tuple[int, ...], ...]
# What a key that is defined twice means.
Duplicates = Literal["error", "first", "last"]

# Iterable, but not a list of names. A set's order, and so the columns', would differ between processes.
_NOT_LISTS = (str, set, frozenset)


class Place(NamedTuple):
    source: int
    offset: int
    length: int


def frozen(
    keys: Sequence[Sequence[str]], lengths: Sequence[Sequence[int]], groups: Sequence[Sequence[str]]
) -> tuple[Names, Lengths, Names]:
    """Copies that can key a cache, whatever the caller does to its lists later."""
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
    """This also pins a length that the compiler had made symbolic."""
    try:
        return tuple(map(operator.index, row))
    except TypeError as error:
        raise TypeError(f"regroup: lengths[{number}] must hold integers: {error}") from None


def locate(keys: Names, lengths: Lengths, groups: Names, duplicates: Duplicates) -> list[list[Place]]:
    """Where each key of each group lies in the inputs."""
    if len(keys) != len(lengths):
        raise ValueError(f"regroup: keys describes {len(keys)} inputs, but lengths describes {len(lengths)}")
    places: dict[str, Place] = {}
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
                places[name] = Place(source, offset, length)
            elif duplicates == "error":
                raise ValueError(
                    f"regroup: key {name!r} is in keys[{places[name].source}] and again in keys[{source}]"
                )
            offset += length
    for target, names in enumerate(groups):
        for name in names:
            if name not in places:
                raise ValueError(f"regroup: groups[{target}] asks for key {name!r}, which is in no input")
    return [[places[name] for name in names] for names in groups]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan_text(keys: Names, lengths: Lengths, groups: Names, duplicates: Duplicates) -> str:
    outputs = (
        [Run(length, ((source, offset),)) for source, offset, length in group]
        for group in locate(keys, lengths, groups, duplicates)
    )
    return Plan(map(sum, lengths), outputs).text


@constant_while_tracing
def plan_text(keys: Names, lengths: Lengths, groups: Names, duplicates: Duplicates) -> str:
    try:
        return _plan_text(keys, lengths, groups, duplicates)
    except TypeError:
        explain_unhashable(keys, groups)
        raise


def explain_unhashable(keys: Names, groups: Names) -> None:
    """Name a key that cannot be looked up. It reads every key, so it is for after a failure."""
    for argument, rows in (("keys", keys), ("groups", groups)):
        for number, row in enumerate(rows):
            for name in row:
                if not isinstance(name, Hashable):
                    raise TypeError(
                        f"regroup: {argument}[{number}] must hold strings, but holds {name!r}"
                    ) from None
