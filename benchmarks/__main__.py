"""Run suites of the benchmark, and with --record rewrite results.json and the tables in the docs."""

import argparse
import importlib
import re
import subprocess
import sys
from pathlib import Path

from halfwise._cli.timing import interleaved

from . import report

SUITES = sorted(path.stem for path in (Path(__file__).parent / "suites").glob("[a-z]*.py"))


def measure(suite, pattern):
    for table in importlib.import_module(f"benchmarks.suites.{suite}").tables():
        rows = []
        result = {"title": table.title, "targets": table.targets, "mean_targets": table.mean_targets}
        if not re.search(pattern, table.title):
            continue
        print(f"\n{table.title}", flush=True)
        for case in table.cases:
            seconds = case.measured or interleaved(case.contenders, case.seconds, case.warm_up)
            rounded = {name: float(f"{value:.4g}") for name, value in seconds.items()}
            rows.append({"name": case.name, "flops": case.flops, "seconds": rounded})
            print(report.progress_line(rows[-1], table.targets), flush=True)
        yield {**result, "rows": rows}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--only", default="", metavar="REGEX", help="the tables whose titles match")
    parser.add_argument("--record", action="store_true", help="keep the results")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}; there are {', '.join(SUITES)}")
    suites = options.suites or SUITES
    if len(suites) > 1:  # each in a process of its own, which `enable()` has not yet touched
        for suite in suites:
            flags = ["--only", options.only, *["--record"] * options.record]
            subprocess.run([sys.executable, "-m", "benchmarks", suite, *flags], check=True)
        return
    tables = list(measure(suites[0], options.only))
    if options.record:
        report.record(suites[0], tables)


if __name__ == "__main__":
    main()
