"""The README's chart: each model's speed in bfloat16, as a multiple of float32's."""

import matplotlib
from matplotlib.figure import Figure

from .case import OURS, STOCK

_COLOURS = {OURS: "#0b6e99", STOCK: "#c9873a"}
_SUFFIX = ", bf16"


def draw(run, path):
    """From one run of the models suite. Every timed bfloat16 row is shown, whatever its result."""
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
    figure.supxlabel(
        "; ".join(f"{key}: {value}" for key, value in run["machine"].items()), fontsize=7, wrap=True
    )
    with matplotlib.rc_context({"svg.hashsalt": "halfwise"}):  # the same data gives the same file
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
