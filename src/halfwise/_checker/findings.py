"""What the checker finds, as plain data."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar, get_args

KINDS = (
    "unsupported", "dtype-mismatch", "autocast", "overflow", "underflow", "nan", "precision", "lost-update",
)  # fmt: skip

Phase = Literal["forward", "backward"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Severity = Literal["error", "note"]
_Item = TypeVar("_Item")


class Location(str):
    """A place in the source, as a string of the form `file:line`."""

    __slots__ = ()

    @property
    def file(self) -> str:
        """The file's path."""
        return self.rpartition(":")[0]

    @property
    def line(self) -> int:
        """The line number."""
        return int(self.rpartition(":")[2])


class Site(NamedTuple):
    """Where an operator ran. In backward, the module and location are those of the forward call."""

    op: str
    module: str
    location: Location
    phase: Phase = "forward"
    node: str = ""  # the autograd node that ran it
    inside: Location | None = None  # the line in a custom function's backward

    def __str__(self) -> str:
        return f"{self.op} at {self.inside or self.location}"


@dataclass(frozen=True)
class Finding:
    """One problem that `check()` found, in one mode.

    Attributes:
        kind: `"unsupported"`, `"dtype-mismatch"`, `"autocast"`, `"overflow"`, `"underflow"`, `"nan"`,
            `"precision"` or `"lost-update"`.
        severity: `"error"` if it harms the result, or `"note"` if it is only worth knowing.
        mode: The name of the precision mode.
        phase: `"forward"` or `"backward"`.
        op: The operator, such as `aten.mm`.
        module: The path of the innermost module. It is empty for the target itself.
        location: `file:line`, as a string with the attributes `file` and `line`. In backward, it is the
            forward line that made the autograd node.
        message: What happened, with the values.
        hint: A fix to try. Unlike `cures`, it has not been tested.
        values: The numbers in the message, by name.
        modules: Every module in which that line had the same problem.
        input: The position in `inputs` of the first input that showed the problem.
        drift: Whether this is accumulated error, with no single cause.
        cures: Changes that were tested. With each, a re-check no longer finds this error, and finds no new
            one.
    """

    kind: str
    severity: Severity
    mode: str
    phase: Phase
    op: str
    module: str
    location: Location
    message: str
    hint: str
    values: dict[str, float] = field(default_factory=dict, hash=False)
    modules: tuple[str, ...] = ()
    input: int = 0
    drift: bool = False
    cures: tuple[str, ...] = ()

    @property
    def cause(self) -> tuple[str, ...]:
        """A key that is equal for findings that one fix would cure, such as one fault in two modes."""
        place = () if self.drift else (self.op, self.location)
        return (self.kind, self.severity, self.phase, *place)


@dataclass(eq=False)
class Anomaly:
    """What went wrong at one operator. Without a `severity`, it is reported only if it harms a result."""

    kind: str
    site: Site
    message: str
    hint: str
    values: dict[str, float] = field(default_factory=dict)
    severity: Severity | None = None
    amplifies: bool = False
    harmless_below: float = 0.0  # an error that is back under this is no longer its doing

    def finding(self, severity: Severity, mode: str, position: int, drift: bool = False) -> Finding:
        site, message = self.site, self.message
        if (self.kind, severity) == ("overflow", "note"):
            message += "; with these inputs the infinities vanish, and change no result"
        if site.node:
            message += f" (in {site.node}{f', at {site.inside}' if site.inside else ''})"
        return Finding(
            self.kind, severity, mode, site.phase, site.op, site.module, site.location, message, self.hint,
            self.values, (site.module,), position, drift,
        )  # fmt: skip


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The items with equal keys together, in the order in which the keys first appear."""
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Together, those of one operator on any line, and those of one line, whose operator may vary by mode."""

    def operator(each: Finding) -> Hashable:
        return each.cause if each.drift else (each.kind, each.severity, each.phase, each.op, each.hint)

    def lines(group: list[Finding]) -> object:
        return group[0].cause[:3], group[0].drift, {each.location for each in group}

    merged: list[list[Finding]] = []
    for group in grouped(findings, operator):
        modes = {each.mode for each in group}
        alike = (x for x in merged if lines(x) == lines(group) and modes.isdisjoint(each.mode for each in x))
        if earlier := next(alike, None):
            earlier += group
        else:
            merged.append(group)
    return merged


def percent(error: float) -> str:
    if error == float("inf"):
        return "not finite"
    return f"{100 * error:.2g}%" if error < 0.1 else f"{error:.0%}" if error < 100 else f"{error:.2g}×"
