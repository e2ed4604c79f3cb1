"""Every private PyTorch name in use is in `_internals`, and still exists."""

import ast
import functools
import importlib
import inspect
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).parents[1] / "src"
INTERNALS = SOURCE / "halfwise" / "_internals"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def chains(tree):
    """Each dotted name, as its parts. One that does not start with a plain name starts with None."""
    inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and id(node) not in inner:
            parts = []
            while isinstance(node, ast.Attribute):
                parts.insert(0, node.attr)
                node = node.value
            yield [getattr(node, "id", None), *parts]


def imported_from_torch(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == "torch":
            yield from ([*node.module.split("."), alias.name] for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names if alias.name.startswith("torch."))


@functools.cache
def members():
    """The private members of the objects that PyTorch hands to us."""
    objects = (torch.zeros(1), torch.nn.Module(), torch.ops.aten.mm, torch.ops.aten.mm.default)
    return {name for each in objects for name in dir(each) if is_private(name)}


def private_names(tree):
    roots = {"torch", "aten", "_aten", "F", "nn"} | {parts[-1] for parts in imported_from_torch(tree)}
    for parts in imported_from_torch(tree):
        if any(map(is_private, parts)):
            yield ".".join(parts)
    for root, *parts in chains(tree):
        if any(map(is_private, parts)) if root in roots else root != "self" and members().intersection(parts):
            yield ".".join([root or "…", *parts])


def test_private_names_are_found():
    code = (
        "from torch._x import y\ntorch._C.a\ntorch.ops.aten._b\nx._version\nself._mine\nx._replace\ntorch.add"
    )
    assert set(private_names(ast.parse(code))) == {
        "torch._x.y",
        "torch._C.a",
        "torch.ops.aten._b",
        "x._version",
    }


def test_they_are_all_behind_internals():
    outside = [path for path in SOURCE.rglob("*.py") if INTERNALS not in path.parents]
    found = {
        str(path.relative_to(SOURCE)): list(private_names(ast.parse(path.read_text()))) for path in outside
    }
    assert not {path: names for path, names in found.items() if names}


def missing_names(tree, namespace):
    """Those that start at one of PyTorch's modules or classes in `namespace`, and lead nowhere."""
    for root, *parts in chains(tree):
        start = namespace.get(root)
        home = start.__name__ if inspect.ismodule(start) else getattr(start, "__module__", None) or ""
        if home.split(".")[0] == "torch":
            try:
                functools.reduce(getattr, parts, start)
            except AttributeError:
                yield ".".join([root, *parts])


def test_a_name_that_has_moved_is_noticed():
    tree = ast.parse("def f(): return torch._C._gone(), torch._C.DispatchKey.CPU")
    assert list(missing_names(tree, {"torch": torch})) == ["torch._C._gone"]


@pytest.mark.parametrize("name", sorted(path.stem for path in INTERNALS.glob("[a-z]*.py")))
def test_none_has_moved(name):
    """Importing checks the names at the top level. This also checks those inside functions."""
    tree = ast.parse((INTERNALS / f"{name}.py").read_text())
    missing = list(missing_names(tree, vars(importlib.import_module(f"halfwise._internals.{name}"))))
    for *home, last in imported_from_torch(tree):
        try:
            exec(f"from {'.'.join(home)} import {last}", {})
        except ImportError:
            missing.append(".".join([*home, last]))
    assert not missing, f"torch {torch.__version__} has no {missing}: update halfwise/_internals/{name}.py"
