"""Each layer's range against the formats' limits, and the growth of error, as SVG over one shared axis."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import torch

from ..findings import percent
from ..report import Layer, Operator
from .markup import Markup, tag

Row = Layer | Operator

_WIDTH, _LEFT, _RIGHT = 944, 72, 826
_RANGE_TOP, _RANGE_BOTTOM, _ERROR_TOP, _ERROR_BOTTOM = 24, 194, 236, 376
# Up to this many columns each get a label. More are labelled by block.
_FEW = 36
_FP16, _BF16 = torch.finfo(torch.float16), torch.finfo(torch.bfloat16)
_LIMITS = (
    ("bfloat16 max", _BF16.max),
    ("float16 max", _FP16.max),
    ("float16 min normal", _FP16.tiny),
    ("float16 min", _FP16.tiny * _FP16.eps),
)
# Nearly every large tensor has some element near zero, which must not squash the scale.
_FLOOR = -10
_BAR, _WIDE, _RED, _GRID = "#7f9fd1", "#d3d7de", "#d2362d", "#e6e9ef"
# Formats differ by hue, and autocasts by dash as well.
_PENS = {
    "float16": ("#d55e00", "none"),
    "bfloat16": ("#0060a8", "none"),
    "autocast-float16": ("#e69f00", "6 3"),
    "autocast-bfloat16": ("#3fa7e0", "6 3"),
    "cuda-autocast-float16": ("#c2569a", "2 3"),
    "cuda-autocast-bfloat16": ("#6a4fc4", "2 3"),
    "bf32": ("#009e73", "none"),
    "tf32": ("#7d8a2e", "none"),
}
_OTHER_PEN = ("#1c2330", "none")


def label(row: Row) -> str:
    if isinstance(row, Layer):
        return row.module or "(the target)"
    return f"{row.op.removeprefix('aten.')}, {PurePath(row.location).name}"


def span(row: Row) -> str:
    return f"{row.smallest:.2g} to {row.largest:.4g}" if row.largest else "no finite nonzero value"


class _Scale:
    """From powers of ten to heights. What lies outside is drawn at the edge."""

    def __init__(self, low: int, high: int, top: int, bottom: int) -> None:
        self.low, self.high, self._top, self._bottom = low, high, top, bottom

    def __call__(self, value: float) -> float:
        power = min(max(math.log10(value), self.low), self.high) if value > 0 else self.low
        return self._bottom - (power - self.low) / (self.high - self.low) * (self._bottom - self._top)

    def ticks(self) -> list[int]:
        step = math.ceil((self.high - self.low) / 6)
        return [power for power in range(self.low, self.high + 1) if power % step == 0]


def plot(rows: Sequence[Row], modes: Sequence[str]) -> Markup:
    step = (_RIGHT - _LEFT) / len(rows)
    xs = [_LEFT + step * (at + 0.5) for at in range(len(rows))]
    drawn = [mode for mode in modes if any(mode in row.errors for row in rows)]
    axis, depth = _axis(rows, xs, step)
    columns = (
        tag(
            "rect.column", tag("title", _tip(row)),
            x=x - step / 2, y=_RANGE_TOP, width=max(step, 0.1), height=_ERROR_BOTTOM - _RANGE_TOP,
        )
        for row, x in zip(rows, xs, strict=True)
    )  # fmt: skip
    figure = tag(
        "svg.plot", axis, _ranges(rows, xs, step), _errors(rows, xs, drawn), columns,
        viewBox=f"0 0 {_WIDTH} {_ERROR_BOTTOM + depth}", role="img",
        aria_label="The range of values, and the relative error, in the order of the pass",
    )  # fmt: skip
    return tag("div", tag("div.scroll", figure), tag("div.legend", map(_key, drawn)))


def _tip(row: Row) -> str:
    return "; ".join([f"{label(row)}: {span(row)}", *(f"{m} {percent(e)}" for m, e in row.errors.items())])


def _key(mode: str) -> Markup:
    colour, dashes = _PENS.get(mode, _OTHER_PEN)
    stroke = tag("path", d="M0 5H22", stroke=colour, stroke_width=2, stroke_dasharray=dashes)
    return tag("span", tag("svg", stroke, width=26, height=10), mode)


def _rule(y: float, colour: str, dashes: str = "none") -> Markup:
    return tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=colour, stroke_dasharray=dashes)


def _tick(y: float, text: str) -> list[Markup]:
    return [_rule(y, _GRID), tag("text", text, x=_LEFT - 6, y=y + 4, text_anchor="end")]


def _ranges(rows: Sequence[Row], xs: list[float], step: float) -> Iterator[Markup]:
    peaks = [math.log10(row.largest) for row in rows if 0 < row.largest < math.inf] or [0]
    low = max(-46, min(_FLOOR, math.floor(min(peaks)) - 1))
    scale = _Scale(low, min(42, max(6, math.ceil(max(peaks) + 0.3))), _RANGE_TOP, _RANGE_BOTTOM)
    yield tag("text", "Magnitudes in the reference run", x=_LEFT, y=_RANGE_TOP - 10, font_weight=600)
    for power in scale.ticks():
        yield from _tick(scale(10.0**power), f"1e{power}" if power else "1")
    width = max(0.6, min(22, step * 0.7))
    for row, x in zip(rows, xs, strict=True):
        for peak, colour in _bars(row):
            top = scale(peak)
            height = max(4, scale(row.smallest) - top)
            yield tag("rect", x=x - width / 2, y=top, width=width, height=height, fill=colour)
    taken = -math.inf
    for name, value in (*_LIMITS, ("bfloat16 min normal", _BF16.tiny)):
        if scale.low <= math.log10(value) <= scale.high:
            taken = max(scale(value) + 4, taken + 12)
            yield _rule(scale(value), _RED, "4 3")
            yield tag("text.limit", name, x=_RIGHT + 6, y=taken)


def _bars(row: Row) -> Iterator[tuple[float, str]]:
    """The top and the colour of each of a row's bars, from back to front."""
    in_half = row.largest if row.largest_in_half is None else row.largest_in_half
    if row.largest > in_half:
        yield row.largest, _WIDE
    if in_half:
        yield in_half, _BAR if _FP16.tiny <= in_half <= _FP16.max else _RED


def _errors(rows: Sequence[Row], xs: list[float], modes: list[str]) -> Iterator[Markup]:
    powers = [math.log10(each) for row in rows for each in row.errors.values() if 0 < each < math.inf] or [-3]
    low = max(-6, min(-3, math.floor(min(powers))))
    scale = _Scale(low, min(2, max(-1, math.ceil(max(powers)))), _ERROR_TOP, _ERROR_BOTTOM)
    yield tag("text", "Relative error", x=_LEFT, y=_ERROR_TOP - 18, font_weight=600)
    for power in scale.ticks():
        yield from _tick(scale(10.0**power), f"{10.0 ** (power + 2):g}%")
    if not all(math.isfinite(each) for row in rows for each in row.errors.values()):
        yield tag("text.limit", "× not finite", x=_RIGHT + 6, y=_ERROR_TOP - 4)
    for mode in reversed(modes):
        colour, dashes = _PENS.get(mode, _OTHER_PEN)
        points = [(x, row.errors[mode]) for row, x in zip(rows, xs, strict=True) if mode in row.errors]
        for finite, run in itertools.groupby(points, lambda point: math.isfinite(point[1])):
            if not finite:
                crosses = "".join(f"M{x - 3:.1f} {_ERROR_TOP - 11}l6 6m0 -6l-6 6" for x, _ in run)
                yield tag("path", d=crosses, stroke=colour, stroke_width=1.5)
                continue
            places = [(x, scale(error)) for x, error in run]
            yield tag(
                "polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places), fill="none",
                stroke=colour, stroke_width=1.4, stroke_dasharray=dashes, stroke_linejoin="round",
            )  # fmt: skip
            if len(rows) <= _FEW or len(places) == 1:
                yield from (tag("circle", cx=x, cy=y, r=2.5, fill=colour) for x, y in places)


def _axis(rows: Sequence[Row], xs: list[float], step: float) -> tuple[list[Markup], int]:
    """The horizontal axis's labels, and the height that they need."""
    few = len(rows) <= _FEW
    names = [_short(row) if few else _block(row) for row in rows]
    marks, last, longest = [], -math.inf, 0
    for at, (name, x) in enumerate(zip(names, xs, strict=True)):
        if not few:
            x -= step / 2
            # A label where a block starts, if the block is more than a stray module and there is room.
            if (at and name == names[at - 1]) or x - last < 20 or names[at + 1 : at + 2] != [name]:
                continue
            marks.append(tag("line", x1=x, x2=x, y1=_RANGE_TOP, y2=_ERROR_BOTTOM + 4, stroke=_GRID))
        room = min(30, int(x / 4.6))  # a slanted label must not run off the left edge
        text = name if len(name) <= room else "…" + name[1 - room :]
        last, longest = x, max(longest, len(text))
        turn = f"translate({x + 3:.1f} {_ERROR_BOTTOM + 14}) rotate(-40)"
        marks.append(tag("text", text, transform=turn, text_anchor="end"))
    if not marks:  # a flat list of many modules
        every = math.ceil(len(rows) / (_FEW - 6))
        return _axis(rows[::every], xs[::every], step)
    return marks, 22 + 4 * longest


def _short(row: Row) -> str:
    return label(row) if isinstance(row, Layer) else f"{row.op.removeprefix('aten.')}:{row.location.line}"


def _block(row: Row) -> str:
    """A module's name up to its first index."""
    if isinstance(row, Operator):
        return PurePath(row.location).name
    indexed = re.match(r"(?:[^.]*\.)*?\d+(?![^.])", row.module)
    return indexed.group() if indexed else row.module.rpartition(".")[0]
