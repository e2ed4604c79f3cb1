"""The instruction sets: the one table of vector widths and block sizes, and which row this CPU gets."""

import functools
import os
from dataclasses import dataclass

from llvmlite import binding


@dataclass(frozen=True, eq=False)
class Isa:
    """An instruction set. Code is built for its oldest CPU, so every CPU that has it gives the same bits."""

    name: str
    llvm_cpu: str
    needs: tuple[str, ...]  # CPU features, as LLVM names them
    converts_float16: bool  # without it, LLVM would call helpers that the process may lack
    lanes: int  # float32 values in a vector
    microkernel: str  # the blocked product's innermost step, by its name in gemm/tile.py
    tile_rows: int  # its register tile is tile_rows × tile_vectors
    tile_vectors: int
    depth: int  # K of a packed block
    block_tiles: int  # tiles across a packed block of B
    dot_accumulators: int  # vectors of sums in the skinny product's register tile
    dot_rows: int  # the most that it takes, on a large B
    streamed_rows: (
        range  # that the streamed product takes. Only AVX2's are timed; the others fill one usual tile
    )

    def __post_init__(self) -> None:
        if self.tile_columns % 8 or self.depth % 32:  # B is transposed 8 lines at a time, by cache lines
            raise ValueError(f"{self.name}: the tile's width must be a multiple of 8, and the depth of 32")

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.lanes

    @property
    def block_columns(self) -> int:
        return self.block_tiles * self.tile_columns


_X86_64_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# A packed block of B (depth × block_columns floats) takes at most half of its family's smallest L2.
# fmt: off
# 12 × 2 sums, 2 vectors of B and a broadcast of A take 27 of 32 registers.
AVX512 = Isa("avx512", "x86-64-v4", _X86_64_V4, converts_float16=True, microkernel="broadcast",
             lanes=16, tile_rows=12, tile_vectors=2, depth=384, block_tiles=4, dot_accumulators=24,
             dot_rows=8, streamed_rows=range(25, 33))
# 6 × 2 sums, 2 vectors of B and a broadcast of A take 15 of 16 registers.
AVX2 = Isa("avx2", "x86-64-v3", _X86_64_V3, converts_float16=True, microkernel="broadcast",
           lanes=8, tile_rows=6, tile_vectors=2, depth=256, block_tiles=8, dot_accumulators=12,
           dot_rows=12, streamed_rows=range(13, 33))
# 6 × 4 sums and 4 vectors of B leave 4 of 32 registers for values of A.
NEON = Isa("neon", "generic", (), converts_float16=True, microkernel="by lane",
           lanes=4, tile_rows=6, tile_vectors=4, depth=256, block_tiles=8, dot_accumulators=16,
           dot_rows=8, streamed_rows=range(13, 17))
# Without FMA each product needs a register too: 4 × 2 sums, 2 of B, 1 of A and that one take 12 of 16.
BASELINE = Isa("baseline", "", (), converts_float16=False, microkernel="broadcast",
               lanes=4, tile_rows=4, tile_vectors=2, depth=256, block_tiles=16, dot_accumulators=8,
               dot_rows=8, streamed_rows=range(13, 17))
# fmt: on

ISAS = (AVX512, AVX2, NEON, BASELINE)

# PyTorch's own switch caps halfwise too, so that the two are always compared like with like.
_CAPS = {"avx2": (AVX2,), "default": ()}


@functools.cache
def cpu_features() -> frozenset[str]:
    """What this CPU and its operating system support, as LLVM names it."""
    try:
        return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot read them on this platform
        return frozenset()


def is_arm() -> bool:
    """Whether this process runs Arm code. `platform.machine()` can say ARM64 in an emulated x86 process."""
    return binding.get_process_triple().startswith(("aarch64", "arm64"))


@functools.cache
def current() -> Isa:
    """The best row that this CPU can run."""
    if is_arm():
        return NEON
    allowed = _CAPS.get(os.environ.get("ATEN_CPU_CAPABILITY", ""), (AVX512, AVX2))
    return next((isa for isa in allowed if cpu_features().issuperset(isa.needs)), BASELINE)
