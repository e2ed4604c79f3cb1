"""Enabling halfwise in a program, and in the Python processes that it starts, such as torchrun's workers.

They inherit two variables: HALFWISE_RUN says what to do, and PYTHONPATH leads to `startup/sitecustomize.py`.
"""

import os
from pathlib import Path

from .._accelerate import enable

_VARIABLE = "HALFWISE_RUN"
_STARTUP = str(Path(__file__).absolute().with_name("startup"))


def start(with_report: bool) -> None:
    if with_report:
        _start_report(is_child=False)
    enable()
    if with_report or not os.environ.get(_VARIABLE):
        os.environ[_VARIABLE] = "report" if with_report else "enable"
    path = os.environ.get("PYTHONPATH", "")
    if path.split(os.pathsep)[0] != _STARTUP:
        os.environ["PYTHONPATH"] = _STARTUP + os.pathsep + path if path else _STARTUP


def _start_report(is_child: bool) -> None:
    from . import report  # a run without one rests on none of its private PyTorch names

    report.start(is_child)


def start_in_child() -> None:
    if os.environ.get(_VARIABLE) == "report":
        _start_report(is_child=True)
    if os.environ.get(_VARIABLE):
        enable()
