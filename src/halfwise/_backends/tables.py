"""Tables that outlive a call: computing them clear of the caller's state, and keeping them on a device."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch

from .._process import has_memory, require_memory
from .cpu.jit import threads

# A thread's stack, usually 8 MiB, and room to run.
_THREAD_BYTES = 16 << 20


def in_fresh_thread(compute: Callable[[], torch.Tensor], parallel: bool = False) -> torch.Tensor:
    """Run `compute` in a new thread, and wait for its result.

    Inside an operator autograd is off, and autocast, `torch.func` and any mode may be on. All of that belongs
    to a thread, and none of it may shape a table that outlives the call.
    """
    require_memory(_THREAD_BYTES, "a thread to compute a table")
    # OpenMP would start a second pool, and ends the process if it cannot.
    parallel = parallel and has_memory(_THREAD_BYTES * (torch.get_num_threads() + 1))
    outcome: Future[torch.Tensor] = Future()

    def run() -> None:
        try:
            if not parallel:
                threads.work_alone()
            torch.set_flush_denormal(False)  # the one setting that a new thread inherits
            with np.errstate(all="ignore"):  # a table covers every input, also those outside the domain
                outcome.set_result(compute())
        except BaseException as error:
            outcome.set_exception(error)

    # After Ctrl-C the interpreter must wait for it: a daemon inside an operator aborts the exit. An
    # interrupted `join` would mark the thread as finished.
    threading.Thread(target=run, name="halfwise-tabulate", daemon=False).start()
    return outcome.result()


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
