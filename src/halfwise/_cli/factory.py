"""`FILE.py:FACTORY` and `MODULE:FACTORY`: finding the factory, and reading what it returns."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .._checker import check


class UsageError(Exception):
    """The command was called wrongly. The message is one line, and says what to do."""


def load(spec: str) -> tuple[dict[str, Any], str]:
    """The arguments for `check`, and the factory's location."""
    source, _, name = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(
            f"name a factory after a colon, as in {source or spec}:build; for a hub model, use --hf"
        )
    sys.argv = [source]  # a module that parses its arguments must not see ours
    is_file = source.endswith(".py") or os.sep in source or "/" in source
    module = _run_file(Path(source)) if is_file else _import(source)
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            functions = {key: each for key, each in vars(module).items() if inspect.isfunction(each)}
            own = [key for key, each in functions.items() if each.__module__ == module.__name__]
            advice = f"its functions are {', '.join(own)}" if own else "add one that returns (target, args)"
            raise UsageError(f"{source} has no factory {name!r}; {advice}")
        found = getattr(found, part)
    if not _takes_nothing(found):
        raise UsageError(f"{spec} must be a function without arguments that returns (target, args)")
    code = getattr(found, "__code__", None)
    location = f"{code.co_filename}:{code.co_firstlineno}" if code else f"{source}:0"
    return _arguments(found(), spec), location


def _takes_nothing(value: Any) -> bool:
    try:
        inspect.signature(getattr(value, "forward", value)).bind()
    except (TypeError, ValueError):
        return False
    return True


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}; give its path from the current folder")
    path = path.absolute()
    sys.path.insert(0, str(path.resolve().parent))
    # Under its own name, so that a neighbour that imports it gets this one; but it hides no loaded module.
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else "halfwise_factory"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    missing = UsageError(
        f"there is no module {name!r}; install it, run from its folder, or give FILE.py:FACTORY"
    )
    if name.startswith("."):
        raise missing
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise  # it exists, and lacks something that it imports


def _arguments(made: Any, spec: str) -> dict[str, Any]:
    if isinstance(made, Mapping) and "target" in made:
        known = [name for name in inspect.signature(check).parameters if not name.startswith("_")]
        if unknown := [key for key in made if key not in known]:
            raise UsageError(f"{spec} returned the key {unknown[0]!r}; the keys are {', '.join(known)}")
        return dict(made)
    if isinstance(made, tuple | list) and len(made) == 2:
        return {"target": made[0], "kwargs" if isinstance(made[1], Mapping) else "args": made[1]}
    if isinstance(made, tuple | list) and len(made) == 3:
        return dict(zip(("target", "args", "kwargs"), made, strict=True))
    raise UsageError(
        f"{spec} must return (target, args), (target, kwargs), (target, args, kwargs) or a dict with "
        f"'target', but returned {type(made).__name__}"
    )
