"""Imports run down the table in docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "halfwise"


def documented_layers():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)


def modules():
    """The files, by module name."""
    names = {path: path.relative_to(PACKAGE.parent).with_suffix("").parts for path in PACKAGE.rglob("*.py")}
    return {".".join(parts).removesuffix(".__init__"): path for path, parts in names.items()}


def imported(path, nodes):
    """The full name of each thing that these statements of the file import."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(name):
    package, layer, *_ = *name.split("."), ""
    return layer if package == "halfwise" and not layer.startswith("__") else ""


def test_the_table_lists_every_layer():
    assert set(documented_layers()) == set(map(layer_of, modules())) - {""}


def test_imports_run_downward():
    layers = documented_layers()
    for name, path in modules().items():
        if layer := layer_of(name):
            used = set(map(layer_of, imported(path, ast.walk(ast.parse(path.read_text())))))
            upward = used - {"", *layers[layers.index(layer) :]}
            assert not upward, f"{path} imports {upward}"


def statements(name, path):
    """Those at the top level. In the checker and its users, those in functions and branches too."""
    tree = ast.parse(path.read_text())
    return ast.walk(tree) if layer_of(name) in ("_cli", "_checker", "_keep_fp32") else tree.body


def test_no_modules_of_one_layer_import_each_other():
    files = modules()
    needs = {
        name: {
            each if each in files else each.rpartition(".")[0]
            for each in imported(path, statements(name, path))
            if layer_of(each)
        }
        for name, path in files.items()
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) == set(files)  # a cycle raises


def test_a_stage_of_the_checker_imports_no_later_one():
    stages = ["running", "tracing", "judging", "suggesting", "output"]
    for at, stage in enumerate(stages):
        later = tuple(f"halfwise._checker.{each}." for each in stages[at + 1 :])
        paths = list((PACKAGE / "_checker" / stage).glob("*.py"))
        assert paths, stage
        for path in paths:
            used = imported(path, ast.walk(ast.parse(path.read_text())))
            assert not [each for each in used if each.startswith(later)], path
