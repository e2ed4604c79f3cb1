"""A report as JSON, and back. The dataclasses are the schema: a new field needs a default, and no more."""

import dataclasses
import json
import math
import re
import reprlib
import types
import typing
from typing import Any, BinaryIO, Literal

from ..findings import PHASES, Location
from ..report import Report, Suggestion

FORMAT = "halfwise-report"
# Raised only when a field changes its meaning or goes. `loads` must then convert the older versions.
VERSION = 1

# JSON has no such numbers. Python's `float` and JavaScript's `Number` both read these spellings.
_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
_OPENING = re.compile(rf'\s*{{\s*"format"\s*:\s*"{FORMAT}"'.encode())
_LOCATION = re.compile(r".*:[0-9]{1,10}", re.DOTALL)


def dumps(report: Report) -> str:
    stored = {"format": FORMAT, "version": VERSION, "ok": report.ok, **_plain(report)}
    return json.dumps(stored, allow_nan=False, indent=1) + "\n"


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        stored = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return stored | ({"passes": value.passes} if isinstance(value, Suggestion) else {})
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return _NOT_FINITE[str(value)]
    return value


def is_report(file: BinaryIO) -> bool:
    """Whether the file holds one report and no more. It may be huge, so its opening is tested first."""
    opening = file.read(256)
    try:
        return bool(_OPENING.match(opening) and loads(opening + file.read()))
    except ValueError:
        return False


def loads(text: str | bytes) -> Report:
    if not isinstance(text, str | bytes):
        raise TypeError(f"from_json takes a report's text, but got {type(text).__name__}")
    try:
        stored = json.loads(
            text, parse_float=lambda n: float(_in_range(n)), parse_int=lambda n: int(_in_range(n))
        )
    except RecursionError:
        raise ValueError("from_json: this is nested too deeply to be a report") from None
    except OverflowError as error:
        raise ValueError(f"from_json: {error}") from None
    except ValueError as error:
        raise ValueError(f"from_json takes a report's text, and this is not JSON: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f'from_json: this is not a halfwise report, whose "format" is "{FORMAT}"')
    if (version := _built(int, stored.get("version"), "report.version")) != VERSION:
        raise ValueError(
            f"from_json: the report has version {version}, and this halfwise reads version {VERSION}; "
            "upgrade halfwise"
        )
    report: Report = _built(Report, stored, "report")
    for mode, by_pass in report.outcomes.items():
        if missing := [phase for phase in PHASES if phase not in by_pass]:
            raise ValueError(f"from_json: report.outcomes[{mode!r}] has no {missing[0]!r}")
    return report


def _in_range(number: str) -> str:
    if math.isinf(float(number)):
        raise OverflowError(f"the number {reprlib.repr(number)} is too large for a float")
    return number


def _built(kind: Any, value: Any, path: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if value is None else _built(parts[0], value, path)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, path)
    if origin is dict and isinstance(value, dict):
        return {
            _built(parts[0], key, path): _built(parts[1], item, f"{path}[{key!r}]")
            for key, item in value.items()
        }
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_built(parts[0], item, f"{path}[{at}]") for at, item in enumerate(value))
    if kind is Location and isinstance(value, str) and _LOCATION.fullmatch(value):
        return Location(value)
    if kind is float and (type(value) is int or value in _NOT_FINITE.values()):
        return float(value)
    if type(value) is kind or (origin is Literal and value in parts):
        return value
    raise ValueError(f"from_json: {path} cannot be {reprlib.repr(value)}")


def _record(kind: Any, stored: dict[str, Any], path: str) -> Any:
    values, hints = {}, typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if field.name in stored:
            values[field.name] = _built(hints[field.name], stored[field.name], f"{path}.{field.name}")
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"from_json: {path} has no {field.name!r}")
    return kind(**values)
