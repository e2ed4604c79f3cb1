"""A Ctrl-C at chosen points of the steps that change the program's state and then restore it."""

import contextlib
import itertools
import signal
import sys
import weakref

import pytest
import torch

import halfwise as hw
from halfwise._process import uninterrupted
from halfwise.precision._state import settings_in_effect
from tests.fresh import run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


@pytest.fixture(autouse=True)
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@contextlib.contextmanager
def ctrl_c_at(call, places):
    """As the call of this number starts, counting those in `places`, which are files or functions."""
    counted = [0]

    def count(frame, event, _):
        code = frame.f_code
        if event == "call" and (code.co_filename.endswith(places) or code.co_name in places):
            counted[0] += 1
            if counted[0] == call:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        yield counted
    finally:
        sys.setprofile(None)


def at_every_point(work, places, state, points):
    work()  # a first call does more
    with ctrl_c_at(0, places) as counted:
        work()
    before = state()
    for call in itertools.islice(range(counted[0], 0, -1), 0, None, counted[0] // points + 1):
        with pytest.raises(KeyboardInterrupt) as caught, ctrl_c_at(call, places):
            work()
        # The traceback is kept, as at a prompt, so no clean-up is left to the garbage collector.
        assert state() == before, caught.traceback


def test_check_gives_the_model_back():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)), torch.randn(2, 4)

    def state():
        return [(id(p), p.dtype, p.tolist()) for p in model.parameters()], settings_in_effect()

    # That call comes after an ExitStack has entered a context, and before it knows to leave it.
    at_every_point(lambda: hw.check(model, x, modes="float16"), ("_push_cm_exit",), state, points=100)


@pytest.mark.parametrize("name", ["bf32", "float16", "cuda-autocast-float16"])
def test_a_mode_is_entered_and_left_whole(name):
    def work():
        with hw.precision.mode(name, emulate=True):
            pass

    at_every_point(work, ("_state.py", "flags.py", "_exit_wrapper"), settings_in_effect, points=100)


def test_the_programs_handler_is_given_back():
    def work():
        with uninterrupted():
            pass

    at_every_point(work, ("_handler", "_set_handler"), lambda: signal.getsignal(signal.SIGINT), points=100)


def test_the_users_code_can_be_interrupted():
    held_back = []

    def expect_ctrl_c(*_):
        signal.raise_signal(signal.SIGINT)
        held_back.append(True)  # an error would be replaced by the interrupt, when that comes

    class Slow(torch.optim.SGD):
        step = expect_ctrl_c

    runs = []

    def chains_a_handler(x):
        if runs:
            expect_ctrl_c()
        runs.append(earlier := signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, lambda *arguments: earlier(*arguments))
        return x

    model = torch.nn.Linear(2, 2)
    cases = (expect_ctrl_c, None), (model, Slow), (model, expect_ctrl_c), (chains_a_handler, None)
    for target, optimizer in cases:
        with pytest.raises(KeyboardInterrupt):
            hw.check(target, torch.ones(2), optimizer=optimizer)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert not held_back


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_check_stops_for_an_interrupt_that_python_dropped():
    def target(x):
        weakref.finalize(torch.nn.Identity(), signal.raise_signal, signal.SIGINT)
        return x * 2

    with pytest.raises(KeyboardInterrupt):
        hw.check(target, torch.ones(2))


def test_a_handler_set_from_c_stays():
    finished = run_python(
        """
        import faulthandler, signal, halfwise as hw
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGINT)
        hw.enable()
        signal.raise_signal(signal.SIGINT)
        """
    )
    assert "most recent call first" in finished.stderr
