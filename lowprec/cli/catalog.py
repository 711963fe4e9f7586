"""The built-in recipes and configs: `tune ls`, `cat` and `cp`."""

import difflib
import shutil
import sys
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from lowprec.config.common import command_line
from lowprec.errors import ConfigError
from lowprec.notices import notice
from lowprec.paths import user_path
from lowprec.shell import quoted

# Each recipe's configs; the first is its default.
RECIPES = {
    "finetune": ("full", "lora", "qlora", "qat", "task", "embedding", "dpo", "distillation", "grpo"),
    "quantize": ("quantization",),
    "generate": ("generation",),
    "predict": ("prediction",),
    "evaluate": ("evaluation",),
    "serve": ("server",),
}
CONFIGS = {config: recipe for recipe, configs in RECIPES.items() for config in configs}


def unknown(kind: str, name: str, known: Iterable[str]) -> ConfigError:
    near = difflib.get_close_matches(Path(name).stem, known, n=1)
    remedy = f"Did you mean {near[0]!r}?" if near else f"Give a file's path, or one of {', '.join(known)}."
    return ConfigError(f"No {kind} {name!r}: it is neither built in nor a file. {remedy}")


def builtin_path(name: str) -> Path:
    package, file = ("recipes", f"{name}.py") if name in RECIPES else ("configs", f"{name}.yaml")
    return Path(str(resources.files(f"lowprec.{package}") / file))


def _find(name: str, kind: str, builtins: list[str]) -> Path:
    path = builtin_path(name) if name in builtins else user_path(name)
    if (path / "recipe.yaml").is_file():  # an earlier run's output_dir
        return path / "recipe.yaml"
    if not path.exists() or path.is_dir():
        raise unknown(kind, name, builtins)
    return path


def config_path(name: str) -> Path:
    """A recipe's name stands for its default config."""
    return _find(RECIPES[name][0] if name in RECIPES else name, "config", list(CONFIGS))


def list_builtins() -> None:
    print(f"{'RECIPE':<10}{'CONFIG':<14}WHAT IT DOES")
    for config, recipe in CONFIGS.items():
        opening = builtin_path(config).read_text(encoding="utf-8").partition("\n")[0]
        print(f"{recipe:<10}{config:<14}{opening[1:].strip() if opening.startswith('#') else ''}".rstrip())


def cat(name: str) -> None:
    path = _find(name, "recipe or config", [*RECIPES, *CONFIGS])
    sys.stdout.write(path.read_text(encoding="utf-8-sig", errors="replace"))


def copy(name: str, destination: str, *, force: bool, no_clobber: bool, make_parents: bool) -> None:
    if name not in RECIPES and name not in CONFIGS:
        raise ConfigError(f"{name!r} is not built in. Copy one of {', '.join([*RECIPES, *CONFIGS])}.")
    source, target = builtin_path(name), user_path(destination)
    if target.is_dir() or destination.endswith("/"):
        target /= source.name
    elif not target.suffix:
        target = target.with_suffix(source.suffix)
    if target.exists() and no_clobber:
        notice(f"{target} exists, and is left as it is.")
        return
    if target.exists() and not force:
        raise ConfigError(f"{target} exists. Choose another name, or replace it with --force.")
    if not target.parent.is_dir() and not make_parents:
        raise ConfigError(f"The folder {quoted(str(target.parent))} does not exist. Add --make-parents.")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    recipe, config = (target, RECIPES[name][0]) if name in RECIPES else (CONFIGS[name], target)
    notice(f"Copied {name} to {target}. Next: {command_line(recipe, '--config', config)}")
