"""Python imports this as it starts, in every process that descends from `halfwise run`.

halfwise is enabled once the child has imported torch, so a child that never does pays nothing. The child may
be any Python 3.7 or newer, with or without halfwise.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


class _EnableAfterImport:
    """Enables halfwise after torch is imported, or after halfwise itself if that is what imports torch."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "halfwise") or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        execute = spec.loader.exec_module

        def execute_and_enable(module: ModuleType) -> None:
            outermost = self in sys.meta_path and module.__name__ == name
            if outermost:
                sys.meta_path.remove(self)
            execute(module)
            if outermost:
                _enable()

        spec.loader.exec_module = execute_and_enable
        return spec


def _enable() -> None:
    try:
        run = importlib.import_module("halfwise._cli.run")
    except ImportError as error:
        print(f"halfwise run: {sys.executable} runs without halfwise: {error}", file=sys.stderr)
    else:
        run.start_in_child()


def _give_way() -> None:
    """Leave `sys.path` as it would have been, and run the `sitecustomize` that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if os.environ.get("HALFWISE_RUN"):
        sys.meta_path.insert(0, _EnableAfterImport())
    _give_way()
