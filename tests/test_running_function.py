"""The custom function that is running is found in the stack, whether or not `apply` has a frame there."""

import inspect

import pytest
import torch
from torch.autograd import Function

from halfwise._internals import functions


def running():
    frames = [entry.frame for entry in inspect.stack(0)]
    found = functions.outermost_call(frames)
    if found is None:
        return None
    function, caller = found
    return function.__name__, next(
        frame.f_code.co_name for frame in frames[caller:] if frame.f_globals is globals()
    )


class Plain(Function):
    @staticmethod
    def forward(ctx, seen):
        seen.append(running())


class Heir(Plain):
    pass


class Outer(Function):
    @staticmethod
    def forward(ctx, seen):
        Plain.apply(seen)


class Decorated(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, seen):
        seen.append(running())


class WithSetup(Function):
    @staticmethod
    def forward(seen):
        seen.append(running())

    @staticmethod
    def setup_context(ctx, inputs, output):
        inputs[0].append(running())


@pytest.mark.parametrize("function", [Plain, Heir, Outer, Decorated, WithSetup])
@pytest.mark.parametrize("apply", [functions.APPLY, None], ids=["as installed", "without a frame"])
def test_name_and_caller(function, apply, monkeypatch):
    monkeypatch.setattr(functions, "APPLY", apply)
    seen = []
    function.apply(seen)
    assert set(seen) == {(function.__name__, "test_name_and_caller")}
    with torch.inference_mode():
        assert running() is None
