"""Targets for `halfwise check`, sound and not. The tests run copies of this file."""

import atexit
import ctypes
import os
import sys
import threading
from pathlib import Path

import torch


def square(x):
    return x * x


def clean():
    print("chatter")
    return square, (torch.randn(4),)


def faulty():
    return square, {"x": torch.full((4,), 300.0)}


def trains():
    return {"target": torch.nn.Linear(16, 16), "args": torch.randn(4, 16), "modes": "bfloat16"}


def named():
    model = torch.nn.Sequential()
    model.add_module("[/bold]\x1b[2J", torch.nn.Linear(4, 4))
    next(model.parameters()).data.fill_(1000)
    return model, (torch.full((1, 4), 300.0),), {}


def raises():
    raise KeyError("no such data")


def exits():
    sys.exit(0)


def interrupted():
    raise KeyboardInterrupt


def bare():
    return square


def misspelt():
    return {"target": square, "arg": 1}


def uncallable():
    return 3, ()


def broken():
    return (lambda x: x @ x), (torch.randn(2, 3),)


def saves():
    Path("saved").write_text("weights")
    return clean()


def moves():
    os.chdir("own_package")
    return clean()


def muon():
    return {**trains(), "optimizer": torch.optim.Muon}


def noisy():
    def after_the_report():
        threading.main_thread().join()
        print("from a thread")

    os.system("echo from a child")
    os.write(1, b"from a descriptor\n")
    ctypes.CDLL(None).puts(b"from C")
    print("from the first stream", file=sys.__stdout__)
    threading.Thread(target=after_the_report).start()
    atexit.register(print, "from an exit handler")
    return clean()
