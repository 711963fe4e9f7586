"""Each layer imports only from the layers below it, and built-in recipes only public names."""

import ast
import importlib
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "__main__",
    "cli testing",
    "recipes",
    "compression",
    "training",
    "config",  # below training, whose settings extend RecipeConfig and whose loop writes to an Output
    "decoding",
    "models",
    "gguf patching",
    "data architectures",
    "nn sparse graph",
    "optim distributed quant",
    "kernels",
    "formats",
    "precision",
    "hub notices paths storage",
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


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_recipes_import_only_public_documented_names(path):
    rows = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8").splitlines()
    for module, name in imports(path):
        if name is None:
            continue
        listed = any(row.startswith(f"| `{module}` |") and f"`{name}`" in row for row in rows)
        assert listed, f"docs/recipes.md does not list {module}.{name}"
        source = importlib.import_module(module)
        if hasattr(source, "__path__"):  # a package
            assert name in source.__all__, f"{module}.{name} is not public"
