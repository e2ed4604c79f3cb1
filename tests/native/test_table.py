"""What each CPU leaves to PyTorch."""

import platform
import re

import pytest
import torch
from llvmlite import binding

from halfwise._backends.cpu import isa
from halfwise._backends.cpu.native import Work, is_tuned
from halfwise._cli import main
from tests.native.cpus import BF16, CPUS, FP16

ALL = set(Work)
VECTORS = ALL - {Work.SKINNY_PRODUCT, Work.ATTENTION}
FP16_TILES = ALL - {Work.DEPTHWISE_GRADIENT, Work.LSTM_TRAINING}
FP16_VECTORS = (VECTORS & FP16_TILES) - {Work.WEIGHT_GRADIENT, Work.LSTM_INFERENCE}
NONE = set()

# In bfloat16 and in float16. The other CPUs leave nothing.
LEFT = {
    "Zen 4": (VECTORS, NONE),
    "Sapphire Rapids": (ALL, FP16_VECTORS),
    "Sapphire Rapids, FP16 hidden": (VECTORS, NONE),
    "Granite Rapids": (ALL, FP16_TILES),
    "Graviton 3": ({Work.PRODUCT, Work.SKINNY_PRODUCT, Work.ATTENTION, Work.CONVOLUTION}, NONE),
}


def left():
    return tuple({work for work in Work if is_tuned(work, dtype)} for dtype in (BF16, FP16))


@pytest.mark.parametrize("cpu", CPUS)
def test_each_cpu(cpu, pose_as, monkeypatch):
    pose_as(cpu)
    assert left() == LEFT.get(cpu, (NONE, NONE))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert left() == (NONE, NONE)


@pytest.mark.parametrize("variable", ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"])
@pytest.mark.parametrize(
    ("cap", "expected"),
    [
        ("AVX2_VNNI_2", (NONE, NONE)),
        ("AVX512_CORE_VNNI", (NONE, NONE)),
        ("avx512_core_bf16", LEFT["Zen 4"]),
        ("AVX512_CORE_FP16", (VECTORS, FP16_VECTORS)),
        ("AVX10_1_512_AMX", LEFT["Sapphire Rapids"]),
        ("DEFAULT", LEFT["Granite Rapids"]),
    ],
)
def test_a_cap_on_onednn(variable, cap, expected, pose_as, monkeypatch):
    pose_as("Granite Rapids")
    monkeypatch.setenv(variable, cap)
    assert left() == expected


def test_info_shows_the_table(pose_as, capsys):
    pose_as("Sapphire Rapids")
    main(["info"])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "weight's gradient" in line)
    assert re.findall("halfwise|PyTorch", row) == ["halfwise", "PyTorch"]  # float16, then bfloat16


@pytest.mark.parametrize(
    ("triple", "is_neon"),
    [("x86_64-pc-windows-msvc", False), ("aarch64-unknown-linux-gnu", True), ("arm64-apple-darwin24", True)],
)
def test_the_instruction_set_is_that_of_the_process_and_not_the_machine(triple, is_neon, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "ARM64")
    monkeypatch.setattr(binding, "get_process_triple", lambda: triple)
    assert (isa.current.__wrapped__() is isa.NEON) == is_neon
