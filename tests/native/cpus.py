"""CPUs that this machine can pose as. Nothing here comes from halfwise's own table."""

from typing import NamedTuple

import torch

BF16, FP16 = torch.bfloat16, torch.float16


class Cpu(NamedTuple):
    accepted: tuple  # the dtypes that PyTorch would give to oneDNN
    features: tuple = ()
    is_arm: bool = False


_SAPPHIRE = ("avx512f", "avx512bf16", "avx512fp16", "amx-bf16")

CPUS = {
    "Zen 3": Cpu((), ("avx2",)),
    "Ice Lake": Cpu((BF16,), ("avx512f",)),
    "Lunar Lake": Cpu((BF16, FP16), ("avx2", "avxvnniint8", "avxneconvert")),
    "Zen 4": Cpu((BF16,), ("avx512f", "avx512bf16")),
    "Sapphire Rapids": Cpu((BF16, FP16), _SAPPHIRE),
    "Sapphire Rapids, FP16 hidden": Cpu((BF16,), ("avx512f", "avx512bf16", "amx-bf16")),
    "Granite Rapids": Cpu((BF16, FP16), (*_SAPPHIRE, "amx-fp16")),
    "Granite Rapids, no oneDNN": Cpu((), (*_SAPPHIRE, "amx-fp16")),
    "Graviton 2": Cpu((), ("neon",), is_arm=True),
    "Graviton 3": Cpu((BF16,), ("neon",), is_arm=True),
    "Apple M2": Cpu((), ("neon", "bf16"), is_arm=True),
}
