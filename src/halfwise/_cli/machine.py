"""The facts that a measurement depends on."""

import contextlib
import importlib
import platform
from pathlib import Path

import llvmlite
import torch
from llvmlite import binding

from .. import __version__
from .._backends import triton
from .._backends.cpu import isa


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_machine() -> dict[str, str]:
    return {
        "CPU": f"{_cpu_name()} ({binding.get_host_cpu_name()})",
        "threads": str(torch.get_num_threads()),
        "kernels": isa.current().name,
        "halfwise": __version__,
        "torch": torch.__version__,
        "llvmlite": llvmlite.__version__,
        "Python": platform.python_version(),
    }


def describe_gpu(device: torch.device) -> dict[str, str]:
    """What to add to `describe_machine`, or replace in it, for a measurement on a GPU."""
    name = torch.cuda.get_device_name(device)
    runtime = {"ROCm": str(torch.version.hip)} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
    if not triton.serves(torch.empty(0, device=device)):
        return {"GPU": name, "kernels": f"{name}, plain PyTorch", **runtime}
    version = importlib.import_module("triton").__version__
    return {"GPU": name, "kernels": f"{name}, Triton", **runtime, "Triton": version}
