"""The manual's two charts."""

import re

import matplotlib
from matplotlib.figure import Figure

from .case import OURS, STOCK

_COLOURS = {OURS: "#0b6e99", STOCK: "#c9873a"}
_SUFFIX = ", bf16"
_GENERATORS = {
    OURS: 'backend="halfwise"',
    "llama.cpp": "llama.cpp",
    "Inductor": "Inductor",
    "eager": "enable() alone",
}


def draw_models(run, path):
    """Each model's speed as a multiple of float32's. Every timed bfloat16 row is shown, whatever it is."""
    timed = (table for table in run["tables"] if "fp32" in table["targets"])
    rows = [row for table in timed for row in table["rows"] if row["name"].endswith(_SUFFIX)]
    figure = Figure(figsize=(8, 1.2 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, (who, label) in {-0.2: (OURS, "with halfwise"), 0.2: (STOCK, "stock PyTorch")}.items():
        speeds = [row["seconds"]["fp32"] / row["seconds"][who] for row in rows]
        bars = axes.barh(
            [i + offset for i in range(len(rows))], speeds, 0.4, color=_COLOURS[who], label=label
        )
        axes.bar_label(bars, fmt="{:.2f}×", padding=2, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="#444444", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_yticks(range(len(rows)), [row["name"].removesuffix(_SUFFIX) for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed in bfloat16, against the same model in float32")
    axes.legend(loc="lower right", frameon=False)
    _save(figure, run, path)


def draw_generation(run, path):
    """SmolLM2's tokens a second in bfloat16, from the tables that have llama.cpp in them."""
    tables = [table for table in run["tables"] if "llama.cpp" in table["targets"]]
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    for axes, table in zip(
        figure.subplots(1, len(tables), sharey=True, squeeze=False)[0], tables, strict=True
    ):
        (seconds,) = (row["seconds"] for row in table["rows"] if row["name"].endswith(_SUFFIX))
        tokens = int(re.search(r"(\d+) tokens", table["title"])[1])
        colours = [_COLOURS[OURS] if who == OURS else "#9aa5ad" for who in _GENERATORS]
        bars = axes.barh(
            list(_GENERATORS.values()), [tokens / seconds[who] for who in _GENERATORS], color=colours
        )
        axes.bar_label(bars, fmt="{:.0f}", padding=2, fontsize=8)
        axes.set_title(table["title"].replace(", ", ",\n"), fontsize=9)
        axes.set(xlabel="tokens a second", ylim=(len(_GENERATORS) - 0.4, -0.6), xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    _save(figure, run, path)


def _save(figure, run, path):
    figure.supxlabel(
        "; ".join(f"{key}: {value}" for key, value in run["machine"].items()), fontsize=7, wrap=True
    )
    with matplotlib.rc_context({"svg.hashsalt": "halfwise"}):  # the same data gives the same file
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
