"""Which half-precision work PyTorch has a tuned kernel for on this CPU. Every route asks this one table.

That oneDNN accepts a dtype does not settle it. With plain AVX-512 it emulates bfloat16, at a third of
float32's speed. With AVX2-VNNI-2 it only widens, as halfwise does, and its backward passes raise. And where
it lacks a kernel for one pass, it silently runs scalar reference loops.
"""

import enum
import functools
import itertools
import os

import torch

from ..._internals.onednn import is_enabled, supports
from .isa import cpu_features, is_arm


class Work(enum.Enum):
    PRODUCT = "product"
    SKINNY_PRODUCT = "product of 5 to 8 rows"
    ACTIVATED_PRODUCT = "product with an activation"
    ATTENTION = "attention"
    CONVOLUTION = "convolution"
    GROUPED_CONVOLUTION = "convolution, grouped or 3-D"
    INPUT_GRADIENT = "convolution, input's gradient"
    WEIGHT_GRADIENT = "convolution, weight's gradient"
    DEPTHWISE_GRADIENT = "depthwise, either gradient"
    LSTM_INFERENCE = "LSTM, inference"
    LSTM_TRAINING = "LSTM, training"


# As LLVM names them. oneDNN uses each only if it may use all those before it.
_X86 = _AVX512_BF16, _AVX512_FP16, _AMX_BF16, _AMX_FP16 = "avx512bf16", "avx512fp16", "amx-bf16", "amx-fp16"
_ARM_BF16 = "bf16"

# Any one of these features gives a tuned kernel. The facts are in oneDNN's src/cpu/cpu_*_list.cpp.
# fmt: off
_TUNED_WITH: dict[Work, tuple[set[str], set[str]]] = {
    #                          bfloat16                   float16
    Work.PRODUCT:             ({_AVX512_BF16, _ARM_BF16}, {_AVX512_FP16}),
    # Only a matrix unit beats halfwise at these two. With AVX-512, PyTorch's attention takes twice as long.
    Work.SKINNY_PRODUCT:      ({_AMX_BF16, _ARM_BF16},    {_AMX_FP16}),
    Work.ATTENTION:           ({_AMX_BF16, _ARM_BF16},    {_AMX_FP16}),
    # On Arm, oneDNN's inner product can fall to its reference loops.
    Work.ACTIVATED_PRODUCT:   ({_AVX512_BF16},            {_AVX512_FP16}),
    # Arm's Compute Library has the forward pass alone, without groups or a third dimension.
    Work.CONVOLUTION:         ({_AVX512_BF16, _ARM_BF16}, {_AVX512_FP16}),
    Work.GROUPED_CONVOLUTION: ({_AVX512_BF16},            {_AVX512_FP16}),
    Work.INPUT_GRADIENT:      ({_AVX512_BF16},            {_AVX512_FP16}),
    Work.WEIGHT_GRADIENT:     ({_AVX512_BF16},            {_AMX_FP16}),
    Work.DEPTHWISE_GRADIENT:  ({_AVX512_BF16},            set()),
    Work.LSTM_INFERENCE:      ({_AVX512_BF16},            {_AMX_FP16}),
    Work.LSTM_TRAINING:       ({_AVX512_BF16},            set()),
}
# fmt: on

# How many of the x86 features each value of ONEDNN_MAX_CPU_ISA leaves. Any other value leaves them all.
_CAPS = {
    **dict.fromkeys(("sse41", "avx", "avx2", "avx2_vnni", "avx2_vnni_2"), 0),
    **dict.fromkeys(("avx512_core", "avx512_core_vnni"), 0),
    "avx512_core_bf16": 1,
    **dict.fromkeys(("avx512_core_fp16", "avx10_1_512", "avx10_2_512", "avx10_2"), 2),
    **dict.fromkeys(("avx512_core_amx", "avx10_1_512_amx"), 3),
}


def is_tuned(work: Work, dtype: torch.dtype) -> bool:
    """Whether to leave this work, in this half dtype, to PyTorch. Never while oneDNN is switched off."""
    return work in _tuned_work(dtype) and is_enabled()


@functools.cache
def _tuned_work(dtype: torch.dtype) -> frozenset[Work]:
    if not supports(dtype):  # as in a build without oneDNN, such as macOS's
        return frozenset()
    # On Arm, PyTorch supports a half dtype only if the CPU has BF16.
    features = {_ARM_BF16} if is_arm() else _x86_features()
    return frozenset(work for work, row in _TUNED_WITH.items() if row[dtype is torch.float16] & features)


def _x86_features() -> set[str]:
    """Those that the CPU has and that oneDNN may use."""
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return set(itertools.takewhile(cpu_features().__contains__, _X86[: _CAPS.get(cap.lower())]))
