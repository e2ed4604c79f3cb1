"""The variants that real calls ask for, compiled for NVIDIA's and AMD's GPUs, and their machine code."""

import re
import subprocess

import pytest
import torch

import halfwise as hw
from halfwise._backends import regroup as backend
from halfwise._regroup_plan import transposed
from tests.gpu.devices import import_harness
from tests.regroup.backends import plan_of
from tests.regroup.oracle import LAYOUTS, shuffled

harness = import_harness()

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ALIGNED = shuffled([[64] * 5, [128] * 7])
REPEATED = shuffled([[16] * 39], repeats=3)
ODD = shuffled([[*range(1, 20)]], repeats=3)


@pytest.fixture(params=harness.TARGETS)
def compiled(request):
    with harness.compiling(request.param) as kernels:
        yield kernels


def look_up(dtype, count=5000, start=0):
    x = torch.empty(start + count, dtype=dtype)[start:]
    hw.special.i0(x)
    torch.ops.halfwise.tabulate_backward(x, x, "i0", 1)


def layer(dtype, activation, rows=40, columns=256):
    output = hw.linear(
        torch.ones(rows, 1, dtype=dtype), torch.ones(columns, 1, dtype=dtype), None, activation
    )
    torch.ops.halfwise.activation_backward(output, output, activation)


def regroup(spec, dtypes, target=None, batch=32, key_dim=1, layout="contiguous", backward=False):
    plan = transposed(plan_of(spec)) if backward else plan_of(spec)

    def tensors(widths, kinds):
        shapes = [(batch, width) if key_dim else (width, batch) for width in widths]
        return [torch.empty(shape, dtype=kinds[i % len(kinds)]) for i, shape in enumerate(shapes)]

    values = [LAYOUTS[layout](value) for value in tensors(plan.input_widths, dtypes)]
    backend.regroup(values, tensors(plan.output_widths, [target or dtypes[0]]), plan, key_dim)


WIDE = {
    "lookup bf16": lambda: look_up(BF16),
    "lookup fp16": lambda: look_up(FP16),
    "relu": lambda: layer(BF16, "relu"),
    "sigmoid": lambda: layer(FP16, "sigmoid", columns=8),
    "tanh": lambda: layer(BF16, "tanh", columns=24),
    "gelu": lambda: layer(BF16, "gelu"),
    "silu": lambda: layer(FP16, "silu"),
    "regroup 1 byte": lambda: regroup(ALIGNED, [torch.float8_e4m3fn]),
    "regroup 2 bytes": lambda: regroup(ALIGNED, [BF16]),
    "regroup 4 bytes": lambda: regroup(ALIGNED, [FP32], backward=True),
    "regroup 8 bytes": lambda: regroup(ALIGNED, [torch.float64]),
    "regroup 16 bytes": lambda: regroup(ALIGNED, [torch.complex128]),
    "regroup sums": lambda: regroup(REPEATED, [BF16], backward=True),
    "regroup float64 sums": lambda: regroup(REPEATED, [torch.float64], backward=True),
    "regroup conversions": lambda: regroup(ALIGNED, [FP32, BF16], FP16),
    "regroup by rows": lambda: regroup(ODD, [FP16], key_dim=0),
    "regroup transposed": lambda: regroup(ALIGNED, [BF16], layout="transposed"),
    "regroup of 32 tensors": lambda: regroup(shuffled([[16]] * 30), [BF16]),
    "regroup of 42 tensors": lambda: regroup(shuffled([[16]] * 40), [BF16]),
}
NARROW = {
    "misaligned lookup": lambda: look_up(BF16, start=1),
    "one column": lambda: torch.ops.halfwise.activation_backward(*torch.empty(2, 8, 1).half(), "gelu"),
    "odd keys": lambda: regroup(ODD, [BF16], backward=True),
    "gaps": lambda: regroup(ALIGNED, [FP16], layout="every other column"),
}


def code(kernel):
    return kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]


def is_wide(kernel):
    """Whether it stores 16 bytes at once, and loads so from what is not its table of 64-bit integers."""
    if "ptx" in kernel.asm:
        patterns = [rf"\b{access}\.global\S*\.(v4\.b32|v2\.b64)" for access in ("ld", "st")]
    else:
        space = "global" if kernel.name == "regroup_pieces" else "(global|buffer)"
        patterns = [rf"\b{space}_{access}_dwordx4" for access in ("load", "store")]
    return all(re.search(pattern, code(kernel)) for pattern in patterns)


def spilled_bytes(kernel, folder):
    """PTX has any number of registers, so spills show only in what is assembled from it."""
    if "ptx" not in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", code(kernel))[1])
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    tool = harness.triton.knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([tool, "--dump-resource-usage", folder / "kernel.cubin"], text=True)
    return sum(map(int, re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups()))


@pytest.mark.parametrize("case", WIDE | NARROW)
def test_the_machine_code(compiled, case, tmp_path):
    (WIDE | NARROW)[case]()
    assert compiled
    for kernel in compiled:
        assert kernel.name == "write_words" or is_wide(kernel) == (case in WIDE)
        assert spilled_bytes(kernel, tmp_path) == 0
        assert not re.search(r"\b(atom|red)\.|_atomic_|\b(ld|st)\.local", code(kernel))
        # bfloat16's subnormals are float32's, and must not be flushed.
        assert not re.search(r"\.ftz\b|float_denorm_mode_(32|16_64) [012]", code(kernel))
        assert kernel.metadata.shared <= 16 << 10
        assert not getattr(kernel.metadata, "global_scratch_size", 0)  # a launch would need an allocator


def test_no_kernel_is_left_out():
    with harness.compiling("sm_80") as compiled:
        for case in ("lookup bf16", "gelu", "regroup of 42 tensors"):
            WIDE[case]()
    sources = "".join(path.read_text() for path in harness.SOURCES.rglob("*.py"))
    assert {kernel.name for kernel in compiled} == set(re.findall(r"@kernel\ndef (\w+)", sources))


def test_sizes_choose_no_other_variant(compiled):
    for size in (1, 16, 17):
        look_up(BF16, size)
        layer(BF16, "gelu", rows=size)
        regroup(ALIGNED, [BF16], batch=size)
    assert len(compiled) == 15
    assert len({kernel.hash for kernel in compiled}) == 5
    for kernel in compiled:
        (signature,) = re.findall(r"tt\.func public .*", kernel.asm["ttir"])
        assert ": i32" not in re.sub(r"\{.*?\}", "", signature)


def test_a_spill_would_be_seen(tmp_path):
    from halfwise._backends.triton.mlp import slope_and_sum

    x = torch.empty(64, 128, dtype=BF16)
    constants = {"NAME": "relu", "VECTOR": 8, "ROWS": 64, "COLUMNS": 128}
    with harness.compiling("sm_80") as compiled:
        slope_and_sum[(1,)](0, x, x.float(), x, x, 64, 16, 64, **constants, maxnreg=24)
    assert spilled_bytes(compiled[0], tmp_path) > 0
