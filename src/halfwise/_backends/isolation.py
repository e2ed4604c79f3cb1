"""Running code clear of whatever state the caller is in."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch


def in_fresh_thread(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Inside an operator autograd is off, and autocast, `torch.func` and any mode may be on.

    All of that belongs to a thread, and none of it may shape a table that outlives the call.
    """
    outcome: Future[torch.Tensor] = Future()

    def run() -> None:
        try:
            torch.set_flush_denormal(False)  # the one setting that a new thread inherits
            with np.errstate(all="ignore"):  # a table covers every input, also those outside the domain
                outcome.set_result(compute())
        except BaseException as error:
            outcome.set_exception(error)

    # After Ctrl-C the interpreter must wait for it: a daemon inside an operator aborts the exit. An
    # interrupted `join` would mark the thread as finished.
    threading.Thread(target=run, name="halfwise-tabulate", daemon=False).start()
    return outcome.result()
