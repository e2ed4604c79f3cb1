"""What `halfwise run --report` prints at exit."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Mapping, Sequence

from .._accelerate import ledger
from .._checker.running import sites
from .._formats import name_of
from . import next_steps

_HEADINGS = {False: "left to PyTorch", True: "served by halfwise"}

# The process that the command itself runs. Only it says so when there is nothing to report.
_main_pid: int | None = None


def start(is_child: bool) -> None:
    global _main_pid
    if not is_child:
        _main_pid = os.getpid()
    _start_once()


def _users_line() -> str | None:
    """Not in the code that `torch.fx` generates for a compiled graph."""
    return sites.users_line(x for x in sites.stack() if "<eval_with_key>" not in x[0].f_code.co_filename)


@functools.cache
def _start_once() -> None:
    ledger.start(_users_line)
    atexit.register(_print)
    # A process that multiprocessing forks runs these finalizers, and no exit handlers.
    multiprocessing.util.register_after_fork(
        ledger, lambda _: multiprocessing.util.Finalize(None, _print, exitpriority=0)
    )


def _print() -> None:
    entries, nodes, is_main = ledger.close(), ledger.nodes_left, _main_pid == os.getpid()
    if not (entries or nodes or is_main) or sys.__stderr__ is None:
        return
    who = [f"rank {os.environ['RANK']}"] if "RANK" in os.environ else []
    if not is_main:
        who.append(f"process {os.getpid()}")
    with contextlib.suppress(OSError, ValueError):  # the stream is closed
        # One write, so that the reports of several ranks do not mix.
        table = render(", ".join(["halfwise report", *who]), entries)
        sys.__stderr__.write(table + _render_nodes(nodes) + next_steps.render(entries))
        sys.__stderr__.flush()


def render(title: str, entries: Sequence[ledger.Entry]) -> str:
    if not entries:
        return f"{title}: this process made no half-precision calls on the CPU\n"
    total = sum(entry.seconds for entry in entries) or 1.0
    width = max(20, *(len(entry.operator) + 2 for entry in entries))

    dtypes = max(8, *(len(name_of(entry.dtype)) for entry in entries))

    def line(label: str, dtype: str, part: Sequence[ledger.Entry]) -> str:
        calls, seconds = sum(entry.calls for entry in part), sum(entry.seconds for entry in part)
        figures = f"{calls:>11,} {seconds * 1e3:>13,.2f} {seconds / total:>7.1%}"
        return f"{label:<{width}}  {dtype:<{dtypes}} {figures}"

    lines = [
        f"{title}: half-precision calls on the CPU",
        f"{'':<{width}}  {'dtype':<{dtypes}} {'calls':>11} {'time (ms)':>13} {'share':>7}",
    ]
    for served, heading in _HEADINGS.items():
        part = [entry for entry in entries if entry.served == served]
        lines.append(line(heading, "", part))
        lines += [line(f"  {row.operator}", name_of(row.dtype), [row]) for row in part]
    return "\n".join(lines) + "\n"


def _render_nodes(nodes: Mapping[tuple[str, str], int]) -> str:
    if not nodes:
        return ""
    width = max(len(name) for name, _ in nodes)
    rows = (f"  {name:<{width}} {count:>6,}  {reason}\n" for (name, reason), count in sorted(nodes.items()))
    return "nodes of compiled graphs that were left to PyTorch, and why\n" + "".join(rows)
