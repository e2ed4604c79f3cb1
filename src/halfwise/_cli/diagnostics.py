"""`halfwise info` and `halfwise bench`: which kernel serves what on this machine, and how fast it is."""

import argparse
import io
import sys
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from .._accelerate import disable, enable
from .._backends.cpu import isa
from .._backends.cpu.gemm import Route, route_of
from .._backends.cpu.jit import cache, threads
from .._backends.cpu.native import Work, is_tuned
from .._formats import HALF_DTYPES, name_of
from .machine import describe_machine
from .timing import interleaved

_RELEVANT_FEATURES = (
    *("sse2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512bf16", "avx512fp16"),
    *("amx-bf16", "amx-fp16", "neon", "fullfp16", "bf16", "sve"),
)
_DTYPES = ("bfloat16", "float16")


class Sample(NamedTuple):
    """A matrix product that both commands show."""

    purpose: str
    rows: int
    columns: int
    depth: int
    weight_transposed: bool

    @property
    def label(self) -> str:
        return f"{self.purpose} {self.rows}×{self.columns}×{self.depth}"

    def operands(self, dtype: torch.dtype, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor]:
        shape = (self.columns, self.depth) if self.weight_transposed else (self.depth, self.columns)
        weight = torch.randn(shape, device=device).to(dtype)
        x = torch.randn(self.rows, self.depth, device=device).to(dtype)
        return x, weight.t() if self.weight_transposed else weight


SAMPLES = (
    Sample("linear", 1, 8192, 4096, True),
    Sample("a @ b", 1, 8192, 4096, False),
    Sample("linear", 8, 4096, 4096, True),
    Sample("linear", 32, 2048, 2048, True),
    Sample("linear", 512, 1024, 1024, True),
    Sample("a @ b", 512, 1024, 1024, False),
)


def info(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.parse_args(arguments)
    row = isa.current()
    names = [name_of(dtype) for dtype in HALF_DTYPES]
    facts = describe_machine() | {
        "kernels": f"{row.name}: {row.lanes} floats a vector, a tile of {row.tile_rows}×{row.tile_columns}",
        "features": " ".join(name for name in _RELEVANT_FEATURES if name in isa.cpu_features()),
        "thread pool": "PyTorch's" if threads.parallel_for_address() else "not found: kernels use one thread",
        "compile cache": str(cache.directory() or "none"),
    }
    console = _console()
    summary = Table.grid(padding=(0, 2))
    for fact in facts.items():
        summary.add_row(*fact)
    console.print(summary)

    kinds = Table("work", *names)
    for work in Work:
        kinds.add_row(
            work.value, *("PyTorch" if is_tuned(work, dtype) else "halfwise" for dtype in HALF_DTYPES)
        )
    console.print(kinds)

    routes = Table("product, M×N×K", *names)
    for sample in SAMPLES:
        routes.add_row(
            sample.label, *(route_of(*sample.operands(dtype, "meta")).value for dtype in HALF_DTYPES)
        )
    console.print(routes)


def bench(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--dtype", choices=_DTYPES, help="only this one")
    options = parser.parse_args(arguments)
    console = _console()
    machine = describe_machine()
    console.print(f"{machine['CPU']}, {machine['threads']} threads, {machine['kernels']} kernels")
    for name in [options.dtype] if options.dtype else _DTYPES:
        table = Table(f"{name}, M×N×K")
        for heading in ("fp32 ms", "stock ms", "halfwise ms", "vs fp32", "vs stock"):
            table.add_column(heading, justify="right")
        for sample in SAMPLES:
            with console.status(f"{name}: {sample.label}"):
                table.add_row(*_row(sample, getattr(torch, name)))
        if any(str(label).endswith("*") for label in table.columns[0].cells):
            table.caption = "* left to PyTorch, whose native kernel is faster on this CPU"
        console.print(table)


def _row(sample: Sample, dtype: torch.dtype) -> list[str]:
    a, b = sample.operands(dtype)
    wide_a, wide_b = a.float(), b.float()
    fp32, stock, ours = interleaved(
        {
            "fp32": disable()(lambda: wide_a @ wide_b),
            "stock": disable()(lambda: a @ b),
            "halfwise": enable()(lambda: a @ b),
        }
    ).values()
    label = sample.label + " *" * (route_of(a, b) is Route.PYTORCH)
    times = [f"{seconds * 1e3:,.2f}" for seconds in (fp32, stock, ours)]
    return [label, *times, f"{fp32 / ours:.1f}×", f"{stock / ours:.1f}×"]


def _console() -> Console:
    """A console that replaces what the terminal cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console(markup=False, highlight=False)
