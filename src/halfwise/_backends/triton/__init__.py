"""Triton kernels for CUDA and ROCm. The modules that hold them import Triton, so ask `serves` first."""

import functools
import importlib.util
import os
import warnings

import torch

SWITCH = "HALFWISE_TRITON"

_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = (8, 0)  # the oldest that Triton supports


def serves(tensor: torch.Tensor) -> bool:
    """Whether a tensor gets the Triton kernels. ROCm's tensors also call themselves CUDA tensors."""
    return tensor.is_cuda and is_switched_on() and _works_on(tensor.device)


def is_switched_on() -> bool:
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"halfwise: {SWITCH} must be 0 or 1, but it is {setting!r}")
    return setting == "1"


@functools.cache
def _works_on(device: torch.device) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    if not torch.version.hip and torch.cuda.get_device_capability(device) < _OLDEST_NVIDIA:
        return False
    try:
        _start_triton(device)
    except Exception as error:  # of many types: Triton builds its driver with the system's C compiler
        warnings.warn(
            f"halfwise: Triton is installed but cannot serve {device}, so plain PyTorch will "
            f"({type(error).__name__}: {error}). Set {SWITCH}=0 to choose that without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _start_triton(device: torch.device) -> None:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise ImportError(f"it is {triton.__version__}, older than {_OLDEST_TRITON[0]}.{_OLDEST_TRITON[1]}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("under TRITON_INTERPRET, kernels would read GPU addresses on the CPU")
    with torch.cuda.device(device):
        triton.runtime.driver.active.get_current_target()
