"""Building HTML so that a string is text unless `tag` made it."""

import html
from collections.abc import Iterable

from ..wording import printable


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"] | None


def tag(name: str, /, *children: Content, **attributes: str | float) -> Markup:
    """`name` may end in classes, as `div.card.error`. An underscore in an attribute stands for a hyphen."""
    name, *classes = name.split(".")
    if classes:
        attributes = {"class": " ".join(f"hw-{each}" for each in classes), **attributes}
    written = "".join(f' {key.replace("_", "-")}="{_value(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{_joined(children)}</{name}>")


def _value(value: str | float) -> str:
    return _escaped(value) if isinstance(value, str) else f"{round(value, 1):g}"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escaped(content)
    return "".join(map(_joined, content or ()))
