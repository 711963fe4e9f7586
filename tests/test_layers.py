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
    "steps",
    "compression",
    "training",
    "scoring serving compression.gptq",
    "decoding",
    "trainable export predicting",
    "models",
    "encoders",
    "gguf patching adapters",
    "training_info",
    "data architectures",
    "labels chat writers",
    "readers nn sparse graph",
    "optim distributed quant config",
    "kernels",
    "formats",
    "precision",
    "hub",
    "notices paths shell storage json_schema",
    "errors",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
SOURCES = sorted(path for path in (ROOT / "lowprec").rglob("*.py") if path != ROOT / "lowprec" / "__init__.py")
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES}
RECIPES = sorted((ROOT / "recipes").glob("[a-z]*.py"))


def imports(path: Path) -> Iterator[tuple[str, str | None]]:
    """Every (module, name) that a file takes from lowprec: inside functions and by a string too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            found = [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # One word, or "lowprec." and one, is as likely to be a key of a GGUF file.
            found = [
                (name, None)
                for name in (node.value, f"lowprec.{node.value}")
                if name in MODULES and name.count(".") > 1
            ]
        else:
            found = [(alias.name, None) for alias in node.names] if isinstance(node, ast.Import) else []
        yield from ((module, name) for module, name in found if module.partition(".")[0] == "lowprec")


def layer_of(module: str) -> str | None:
    parts = module.split(".")[1:]
    return next((name for name in (".".join(parts[:2]), *parts[:1]) if name in DEPTH), None)


def test_imports_point_downwards():
    from lowprec import _HOMES

    upward = []
    for own_module, path in MODULES.items():
        own = layer_of(own_module)
        assert own, f"give {own_module} a place in LAYERS"
        for module, name in imports(path):
            target = layer_of(module if "." in module else f"lowprec.{_HOMES.get(name, name)}")
            if target and target != own and DEPTH[target] <= DEPTH[own]:
                upward.append(f"{path.relative_to(ROOT)} imports {target}")
    assert upward == []


def test_an_import_by_a_string_is_seen(tmp_path):
    (path := tmp_path / "a.py").write_text('HOMES = ["decoding.backends"]\nimport_module("lowprec.cli.runner")')
    assert sorted(imports(path)) == [("lowprec.cli.runner", None), ("lowprec.decoding.backends", None)]


def test_no_modules_import_each_other_even_inside_functions():
    known = MODULES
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
    assert sum(map(len, listed.values())) <= 60


@pytest.mark.parametrize("path", [*RECIPES, *sorted((ROOT / "examples").glob("*.py"))], ids=lambda path: path.stem)
def test_recipes_and_examples_import_only_public_names(path):
    listed = public_names()
    for module, name in imports(path):
        assert name is None or name in listed.get(module, ()) or f"{module}.{name}" in listed, f"{module}.{name}"
