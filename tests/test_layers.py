"""Imports point downwards and form no cycle, and the public names are those that the docs list."""

import ast
import graphlib
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "__main__",
    "cli",
    "recipes testing",
    "compression",
    "training",
    "config",  # below training, whose settings extend RecipeConfig and whose loop writes to an Output
    "scoring serving calibration",
    "decoding",
    "models",
    "encoders",
    "gguf patching",
    "data architectures",
    "nn sparse graph",
    "optim distributed quant",
    "kernels",
    "formats",
    "precision",
    "hub",
    "notices paths shell storage",
    "errors",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
SOURCES = sorted(path for path in (ROOT / "lowprec").rglob("*.py") if path != ROOT / "lowprec" / "__init__.py")
RECIPES = sorted((ROOT / "recipes").glob("[a-z]*.py"))


def imports(path: Path) -> Iterator[tuple[str, str | None]]:
    """Every (module, name) that a file takes from lowprec, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            found = [(node.module, alias.name) for alias in node.names]
        else:
            found = [(alias.name, None) for alias in node.names] if isinstance(node, ast.Import) else []
        yield from ((module, name) for module, name in found if module.partition(".")[0] == "lowprec")


def test_imports_point_downwards():
    from lowprec import _HOMES

    upward = []
    for path in SOURCES:
        own = path.relative_to(ROOT / "lowprec").parts[0].removesuffix(".py")
        assert own in DEPTH, f"give lowprec/{own} a place in LAYERS"
        for module, name in imports(path):
            target = (module.partition(".")[2] or _HOMES.get(name, name) or "").partition(".")[0]
            if target in DEPTH and target != own and DEPTH[target] <= DEPTH[own]:
                upward.append(f"{path.relative_to(ROOT)} imports {target}")
    assert upward == []


def test_no_modules_import_each_other_even_inside_functions():
    def dotted(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    known = {dotted(path): path for path in SOURCES}
    needs = {
        own: {f"{module}.{name}" if f"{module}.{name}" in known else module for module, name in imports(path)} - {own}
        for own, path in known.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) >= len(known)  # it raises on a cycle


def public_names() -> dict[str, list[str]]:
    section = (ROOT / "docs" / "python.md").read_text(encoding="utf-8").partition("## Public names")[2]
    rows = [re.findall(r"`([\w.]+)`", row) for row in section.splitlines() if row.startswith("| `")]
    return {module: names for module, *names in rows}


def test_every_public_name_has_a_docstring():
    listed, undescribed = public_names(), []
    for module, names in listed.items():
        source = importlib.import_module(module)
        assert sorted(getattr(source, "__all__", names)) == sorted(names), module
        for name in names:
            text = getattr(source, name).__doc__
            if not text or text.startswith(f"{name}("):  # the latter is what a dataclass makes up
                undescribed.append(f"{module}.{name}")
    assert undescribed == []


@pytest.mark.parametrize("path", [*RECIPES, *sorted((ROOT / "examples").glob("*.py"))], ids=lambda path: path.stem)
def test_recipes_and_examples_import_only_public_names(path):
    listed = public_names()
    for module, name in imports(path):
        assert name is None or name in listed.get(module, ()) or f"{module}.{name}" in listed, f"{module}.{name}"
