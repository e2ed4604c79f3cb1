"""Run suites of the benchmark, and with --record rewrite results.json and the tables in the docs."""

import argparse
import functools
import importlib
import re
import subprocess
import sys
from pathlib import Path

import torch

from halfwise._cli import timing

from . import processes, report

SUITES = sorted(path.stem for path in (Path(__file__).parent / "suites").glob("[a-z]*.py"))
GPU_SUITES = ["mlp", "regroup", "special"]


def measure(suite, pattern, gpu=None):
    module = importlib.import_module(f"benchmarks.suites.{suite}")
    interleaved = processes.interleaved
    if gpu:
        turn = functools.partial(timing.turn, synchronize=lambda: torch.cuda.synchronize(gpu))
        interleaved = functools.partial(timing.interleaved, turn=turn)
    for table in module.gpu_tables(gpu) if gpu else module.tables():
        if not re.search(pattern, table.title):
            continue
        rows = []
        result = {"title": table.title, "targets": table.targets, "mean_targets": table.mean_targets}
        result |= {"unit": table.unit} if table.unit else {}
        result |= {"more_is_better": True} if table.more_is_better else {}
        print(f"\n{table.title}", flush=True)
        for case in table.cases:
            seconds = case.measured or interleaved(case.contenders, case.seconds, case.warm_up)
            rounded = {name: float(f"{value:.4g}") for name, value in seconds.items()}
            rows.append({"name": case.name, "flops": case.flops, "seconds": rounded})
            print(report.progress_line(rows[-1], result), flush=True)
        yield {**result, "rows": rows}


def chosen_gpu(name):
    """None for the CPU."""
    if name == "cpu":
        return None
    if not (match := re.fullmatch(r"cuda(?::(0|[1-9][0-9]*))?", name)):
        sys.exit(f"benchmarks: --device must be cpu, cuda or cuda:N, but is {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        sys.exit(f"benchmarks: --device {name} needs a GPU, but torch {torch.__version__} finds {count}")
    return torch.device("cuda", index)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--only", default="", metavar="REGEX", help="the tables whose titles match")
    parser.add_argument("--record", action="store_true", help="keep the results")
    parser.add_argument("--device", default="cpu", help=f"cpu, or cuda or cuda:N for {', '.join(GPU_SUITES)}")
    options = parser.parse_args()
    gpu = chosen_gpu(options.device)
    available = GPU_SUITES if gpu else SUITES
    if unknown := ", ".join(sorted(set(options.suites) - set(available))):
        parser.error(f"no suite {unknown}{' for a GPU' if gpu else ''}; there are {', '.join(available)}")
    suites = options.suites or available
    if len(suites) > 1:  # each in a process of its own, so that none inherits another's memory or caches
        for suite in suites:
            flags = ["--only", options.only, "--device", options.device, *["--record"] * options.record]
            subprocess.run([sys.executable, "-m", "benchmarks", suite, *flags], check=True)
        return
    for table in measure(suites[0], options.only, gpu):
        if options.record:  # each as it is done, since a suite can take an hour
            report.record(suites[0], [table], gpu)


if __name__ == "__main__":
    main()
