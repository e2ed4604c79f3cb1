"""`halfwise info`."""

import argparse

from rich.table import Table

from .._backends.cpu import isa
from .._backends.cpu.gemm import route_of
from .._backends.cpu.jit import cache, threads
from .._backends.cpu.native import Work, is_tuned
from .._formats import HALF_DTYPES, name_of
from . import terminal
from .machine import describe_machine
from .samples import SAMPLES

_RELEVANT_FEATURES = (
    *("sse2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512bf16", "avx512fp16"),
    *("amx-bf16", "amx-fp16", "neon", "fullfp16", "bf16", "sve"),
)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.parse_args(arguments)
    row = isa.current()
    names = [name_of(dtype) for dtype in HALF_DTYPES]
    facts = describe_machine() | {
        "kernels": f"{row.name}: {row.lanes} floats a vector, a tile of {row.tile_rows}×{row.tile_columns}",
        "features": " ".join(name for name in _RELEVANT_FEATURES if name in isa.cpu_features()),
        "thread pool": "PyTorch's" if threads.parallel_for_address() else "not found: kernels use one thread",
        "compile cache": str(cache.directory() or "none"),
    }
    console = terminal.console()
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
