"""The benchmark's one data file, and the pages of tables that are made from it."""

import importlib
import json
import statistics
from pathlib import Path

import torch

from halfwise._backends import triton
from halfwise._cli.machine import describe_machine

from . import chart
from .case import OURS

RESULTS = Path(__file__).with_name("results.json")
PAGES = Path(__file__).parents[1] / "docs" / "results"


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999 else f"{seconds * scale:.0f} {unit}"


def ratios(row, table):
    figures, power = row["seconds"], -1 if table.get("more_is_better") else 1
    return {peer: (figure / figures[OURS]) ** power for peer, figure in figures.items() if peer != OURS}


def _ratio_text(ratio, target):
    text = f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"
    return f"**{text} (missed)**" if target is not None and ratio < target else text


def _our_text(row, unit):
    seconds = row["seconds"][OURS]
    if unit:
        return f"{seconds:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} {unit}"
    return duration(seconds) + (f", {row['flops'] / seconds / 1e9:.0f} GFLOP/s" if row["flops"] else "")


def progress_line(row, table):
    targets, unit = table["targets"], table.get("unit")
    peers = "  ".join(
        f"{peer} {_ratio_text(ratio, targets.get(peer))}" for peer, ratio in ratios(row, table).items()
    )
    return f"  {row['name']:<40} {_our_text(row, unit):<24} {peers}"


def _markdown(table):
    all_ratios = [ratios(row, table) for row in table["rows"]]
    peers = list(dict.fromkeys(peer for row in all_ratios for peer in row))

    def line(name, ours, values, targets):
        cells = [_ratio_text(values[peer], targets.get(peer)) if peer in values else "" for peer in peers]
        return "| " + " | ".join([name, ours, *cells]) + " |"

    lines = [f"### {table['title']}", ""]
    if table.get("more_is_better"):
        lines += ["More is better here, so a ratio is halfwise's figure over the peer's.", ""]
    lines.append("| " + " | ".join(["", OURS, *peers]) + " |")
    lines.append("|---|" + "--:|" * (1 + len(peers)))
    for row, values in zip(table["rows"], all_ratios, strict=True):
        lines.append(line(row["name"], _our_text(row, table.get("unit")), values, table["targets"]))
    if table["targets"]:
        lines.append(line("*target for each row*", "", table["targets"], {}))
    if table["mean_targets"]:
        means = {
            peer: statistics.geometric_mean(row[peer] for row in all_ratios if peer in row) for peer in peers
        }
        lines.append(line("*geometric mean*", "", means, table["mean_targets"]))
        lines.append(line("*target for the mean*", "", table["mean_targets"], {}))
    return "\n".join(lines)


def _page(suite, runs):
    parts = [
        f"# Results: {suite}",
        f"Made by `make bench SUITES={suite}`; see [the method](../benchmarks.md). Each ratio is that\n"
        "peer's figure over halfwise's, so above 1 halfwise does better.",
    ]
    for isa, run in sorted(runs.items()):
        parts += [
            f"## {isa} kernels",
            "; ".join(f"{key}: {value}" for key, value in run["machine"].items()) + ".",
        ]
        parts += [_markdown(table) for table in run["tables"] if table["rows"]]
    return "\n\n".join(parts) + "\n"


def describe_gpu(device):
    """What to add to `describe_machine`, or replace in it, for a measurement on a GPU."""
    name = torch.cuda.get_device_name(device)
    runtime = {"ROCm": str(torch.version.hip)} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
    if not triton.serves(torch.empty(0, device=device)):
        return {"GPU": name, "kernels": f"{name}, plain PyTorch", **runtime}
    version = importlib.import_module("triton").__version__
    return {"GPU": name, "kernels": f"{name}, Triton", **runtime, "Triton": version}


def record(suite, tables, gpu=None):
    """Replace these tables of a suite's run on this instruction set or GPU. Another machine's is dropped."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    machine = describe_machine() | (describe_gpu(gpu) if gpu else {})
    runs = results.setdefault(suite, {})
    earlier = runs.get(machine["kernels"], {})
    kept = earlier["tables"] if earlier.get("machine") == machine else []
    merged = {table["title"]: table for table in (*kept, *tables)}
    runs[machine["kernels"]] = {"machine": machine, "tables": list(merged.values())}
    RESULTS.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    PAGES.mkdir(exist_ok=True)
    (PAGES / f"{suite}.md").write_text(_page(suite, runs))
    charted = runs.get("avx2", runs[machine["kernels"]])  # the targets are set for AVX2
    if suite == "models":
        chart.draw_models(charted, PAGES / "models.svg")
    if suite == "compile" and any("llama.cpp" in table["targets"] for table in charted["tables"]):
        chart.draw_generation(charted, PAGES / "generation.svg")
