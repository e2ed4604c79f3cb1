"""The page's styles, and building HTML so that every string is escaped unless `tag` made it."""

import html
from collections.abc import Iterable

from .text import printable

# Every rule is scoped to this class of the root element, so that a notebook keeps its own styles.
ROOT = "halfwise-report"

_MONO = "ui-monospace,SFMono-Regular,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_RULES = {
    "": "font:14px/1.5 system-ui,-apple-system,'Segoe UI',Roboto,sans-serif;color:#1c2330;background:#fff;"
    "max-width:1000px;margin:0 auto;padding:20px 28px 28px;text-align:left;overflow-wrap:anywhere;"
    "box-sizing:border-box;color-scheme:light",
    "h1": "font-size:24px;font-weight:650;line-height:1.3;margin:0;color:inherit",
    "h2": "font-size:17px;font-weight:650;margin:28px 0 8px;color:inherit",
    "p": "margin:6px 0;text-align:left",
    "code": f"font:12.5px/1.5 {_MONO};background:none;color:inherit;padding:0",
    "summary": "cursor:pointer;color:#2458b3;margin:6px 0",
    "table": "border-collapse:collapse;margin:6px 0;font-size:13px;color:inherit;table-layout:auto",
    "tbody tr,thead tr": "background:none",
    "th,td": "text-align:left;vertical-align:top;padding:4px 18px 4px 0;border:0;"
    "border-bottom:1px solid #e6e9ef;font-variant-numeric:tabular-nums",
    "th": "font-weight:600;color:#5b6575;white-space:nowrap",
    ".hw-wide": "width:100%",
    ".hw-tight": "white-space:nowrap",
    ".hw-scroll": "overflow-x:auto",
    ".hw-modes td": "min-width:150px;white-space:nowrap",
    ".hw-modes .hw-badge": "margin-right:4px",
    ".hw-muted": "color:#5b6575",
    ".hw-head": "display:flex;gap:12px;align-items:center;flex-wrap:wrap",
    ".hw-badge": "display:inline-block;min-width:34px;text-align:center;padding:0 8px;border-radius:10px;"
    "font-size:12px;line-height:20px;font-weight:600;background:#eceff4;color:#5b6575;white-space:nowrap",
    ".hw-badge.hw-error": "background:#fde4e2;color:#ab1d16",
    ".hw-badge.hw-note": "background:#fdf0cf;color:#7a5200",
    ".hw-badge.hw-ok": "background:#dcf3e3;color:#16672f",
    ".hw-card": "border:1px solid #dde1e8;border-left:4px solid #9aa3b2;border-radius:6px;"
    "padding:10px 14px;margin:10px 0",
    ".hw-card.hw-error": "border-left-color:#d2362d",
    ".hw-card.hw-note": "border-left-color:#e0a21b",
    ".hw-card.hw-ok": "border-left-color:#2a9a4b",
    ".hw-source": f"font:12.5px/1.6 {_MONO};background:#f6f7f9;border-radius:4px;padding:6px 0;margin:6px 0;"
    "overflow-x:auto;color:#5b6575",
    ".hw-source div": "white-space:pre;padding:0 10px;min-height:1.6em;width:max-content;min-width:100%;"
    "box-sizing:border-box",
    ".hw-source span": "display:inline-block;min-width:4ch;margin-right:14px;text-align:right;"
    "color:#8a93a3;user-select:none",
    ".hw-source .hw-here": "color:#1c2330;font-weight:600",
    ".hw-error .hw-here": "background:#fde4e2",
    ".hw-note .hw-here": "background:#fdf0cf",
    ".hw-legend": "display:flex;flex-wrap:wrap;gap:0 16px;font-size:12px;margin:2px 0",
    "svg.hw-plot": "display:block;width:100%;min-width:640px;height:auto",
    "svg text": "font-size:11px;fill:#5b6575",
    "svg .hw-limit": "fill:#ab1d16",
    "svg .hw-column": "fill:transparent",
    "svg .hw-column:hover": "fill:#1c233018",
}

STYLE = "".join(
    ",".join(f".{ROOT} {each}".rstrip() for each in selectors.split(",")) + f"{{{rule}}}\n"
    for selectors, rule in _RULES.items()
)


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"] | None


def tag(name: str, /, *children: Content, **attributes: str | float) -> Markup:
    """An element. `name` may end in classes, as `div.card.error`; `_` in an attribute stands for `-`."""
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
