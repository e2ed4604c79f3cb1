"""Tables that stay on a device from call to call, whichever stream or CUDA graph reads them."""

import torch

from .isolation import in_fresh_thread

# A captured graph holds only addresses, and may be replayed at any time.
_captured: dict[int, torch.Tensor] = {}


def upload(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of a CPU tensor, which is complete on return, so that any stream may read it."""
    if device.type != "cuda":
        return table.to(device)
    refuse_during_capture(device)
    # `torch.compile` warms a CUDA graph up with this thread's allocations sent to that graph's own pool.
    return in_fresh_thread(lambda: table.to(device))


def refuse_during_capture(device: torch.device) -> None:
    if device.type == "cuda" and _is_capturing(device):
        raise RuntimeError(
            f"halfwise: a table must be copied between the CPU and {device}, which a CUDA graph cannot "
            "capture. Make the same call once before the capture, backward pass included."
        )


def lend(table: torch.Tensor) -> torch.Tensor:
    """Keep the memory of an uploaded table from reuse until the current stream's work on it is done."""
    if table.is_cuda:
        if _is_capturing(table.device):
            _captured[id(table)] = table
        else:
            table.record_stream(torch.cuda.current_stream(table.device))
    return table


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
