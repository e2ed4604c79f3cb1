"""Imports run down the table in docs/architecture.md."""

import ast
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "halfwise"


def documented_layers():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)


def imported_layers(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{module}.{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "halfwise" and name[1] != "__version__")


def test_imports_run_downward():
    layers = documented_layers()
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            upward = set(imported_layers(path)) - set(layers[layers.index(layer) :])
            assert not upward, f"{path} imports {upward}"
