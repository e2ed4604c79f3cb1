"""Running under `enable()` in a forked child, so that the peers are timed where it has never been called.

The first `enable()` hooks PyTorch's operators for the life of a process, and every later call pays for that.
"""

import multiprocessing
import pickle
import weakref
from multiprocessing.connection import Connection

import halfwise as hw
from halfwise._accelerate import table
from halfwise._backends.cpu.jit import threads
from halfwise._cli import timing


class InChild:
    """A contender that runs in a process of its own, after `set_up()`. It shares this one's tensors."""

    def __init__(self, run, set_up=hw.enable):
        self._pipe, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, run, set_up), daemon=True
        )
        child.start()
        theirs.close()
        weakref.finalize(self, child.kill)

    def apply(self, function, *arguments):
        """`function(run, *arguments)`, in the child."""
        self._pipe.send((function, arguments))
        return pickle.loads(self._pipe.recv_bytes())


def _serve(pipe: Connection, run, set_up):
    set_up()
    while True:
        function, arguments = pipe.recv()
        pipe.send_bytes(pickle.dumps(function(run, *arguments)))


def enabled(run):
    return InChild(run)


def never_enabled(run):
    return InChild(run, set_up=lambda: None)


def _turn_alone(run, *lengths):
    """Idle threads would go on spinning through the other process's turn."""
    seconds = timing.turn(run, *lengths)
    threads.release_pool()
    return seconds


def interleaved(contenders, *lengths):
    """As `timing.interleaved`, for contenders of which some may be `InChild`."""
    assert not table.is_installed, "the peers would pay for the hooks"
    if not any(isinstance(run, InChild) for run in contenders.values()):
        return timing.interleaved(contenders, *lengths)

    # The peers get children too. In the parent, the same code runs a few percent slower.
    children = {
        name: run if isinstance(run, InChild) else never_enabled(run) for name, run in contenders.items()
    }
    return timing.interleaved(
        children, *lengths, turn=lambda child, *lengths: child.apply(_turn_alone, *lengths)
    )
