"""Find a recipe, build its config, and run it."""

import contextlib
import dataclasses
import hashlib
import importlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from lowprec.cli import torchtune
from lowprec.cli.catalog import RECIPES, config_path, unknown
from lowprec.cli.streams import plain_log
from lowprec.config import RecipeConfig
from lowprec.config.common import command_line
from lowprec.config.parse import as_override, escaped, merge, parse_config, to_yaml
from lowprec.config.schema import Key, Tree, keys, to_tree
from lowprec.config.yaml_text import read_yaml
from lowprec.errors import ConfigError, OpenAgain
from lowprec.notices import notice
from lowprec.paths import user_path
from lowprec.storage import ignore_in_uploads, whole_file

# Runs in several threads take turns, since torch has one default dtype and one random generator for them all.
_TURN = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Job:
    name: str  # a built-in recipe's, or a file's absolute path
    module: ModuleType
    cfg: Any

    def check(self) -> dict[str, Any]:
        """Every check that needs no weights, and the facts that they found."""
        self._check_ranks()
        return (self.module.check(self.cfg) or {}) if hasattr(self.module, "check") else {}

    def run(self) -> dict[str, Any]:
        from lowprec.kernels.threads import thread_count

        self._check_ranks()
        threads = self.cfg.threads if isinstance(self.cfg, RecipeConfig) else None
        with _TURN, plain_log(), _callers_settings_kept(), thread_count(threads), self._on_its_device():
            try:
                return self.module.main(self.cfg) or {}
            except OpenAgain:
                return self.module.main(self.cfg) or {}

    def _on_its_device(self) -> contextlib.AbstractContextManager[None]:
        from lowprec.precision.device import computing_on, get_device

        if isinstance(self.cfg, RecipeConfig):
            with contextlib.suppress(ConfigError):  # a recipe that uses the device reports that itself
                return computing_on(get_device(self.cfg.device))
        return contextlib.nullcontext()

    def _check_ranks(self) -> None:
        if self.name in RECIPES and self.name != "finetune" and _is_one_of_several():
            raise ConfigError(f"{self.name} runs in one process, and every rank would repeat it. Start it alone.")


@contextlib.contextmanager
def _callers_settings_kept() -> Iterator[None]:
    import torch

    from lowprec.models.quiet import loudness_kept

    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), loudness_kept():
        yield


def _is_one_of_several() -> bool:
    # Schedulers set WORLD_SIZE for a whole job, single processes included; only torchrun sets the local one.
    return "LOCAL_WORLD_SIZE" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _import_file(path: Path) -> ModuleType:
    name = f"_lowprec_recipe_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up by name
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:  # last, so that a neighbour is importable but shadows no library
        sys.path.append(str(path.parent))
    try:
        # Compiled afresh: Python's bytecode cache misses a same-sized edit made within a second.
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}. A recipe must be valid Python.") from None
    exec(code, vars(module))
    if not dataclasses.is_dataclass(getattr(module, "Config", None)) or not callable(getattr(module, "main", None)):
        raise ConfigError(f"{path} is not a recipe: it needs a dataclass `Config` and a function `main(cfg)`.")
    return module


def load_recipe(recipe: str) -> tuple[str, ModuleType]:
    if recipe in RECIPES:
        return recipe, importlib.import_module(f"lowprec.recipes.{recipe}")
    for path in (user_path(recipe), user_path(f"{recipe}.py")):
        if path.suffix in (".yaml", ".yml"):
            raise ConfigError(f"{recipe} is a config. Name the recipe first, as in: finetune --config {recipe}")
        if path.is_file():
            return str(path.resolve()), _import_file(path.resolve())
    for owner, configs in RECIPES.items():
        if recipe in configs:
            raise ConfigError(f"{recipe} is a config, not a recipe. Use: tune run {owner} --config {recipe}")
    raise unknown("recipe", recipe, RECIPES)


def _translated(recipe: str, tree: Tree, overrides: list[str]) -> Job:
    """The job for a torchtune config, after printing its equivalent."""
    name, module = load_recipe(recipe)
    translation = torchtune.Translation(torchtune.recipe_of(tree), module.Config, tree, overrides)
    given = {"recipe": name} | {key: value for key, value in translation.ours.items() if value is not None}
    given = merge(Key(module.Config), given, ())
    cfg = parse_config(module.Config, escaped(given, module.Config))

    def only(values: Any, shape: Any) -> Any:
        return {key: only(values[key], shape[key]) for key in shape} if isinstance(shape, dict) else values

    notice("# The equivalent of this torchtune config:" + "".join(f"\n# {note}" for note in translation.notes))
    notice(to_yaml(only(to_tree(cfg), given), module.Config))
    return Job(name, module, cfg)


def prepare(recipe: str | None, config: str | None, overrides: Iterable[str], otherwise: str | None = None) -> Job:
    """With no `recipe`, the one that the config names, or else `otherwise`."""
    shards = recipe in torchtune.ALIASES and recipe.endswith("_distributed")
    if recipe in torchtune.ALIASES:
        if config and "/" in config and not Path(config).suffix and not user_path(config).exists():
            raise ConfigError(f"No config {config!r}. torchtune's own are not bundled: give its YAML file's path.")
        recipe, config = "finetune", config or torchtune.ALIASES[recipe]
    if config is None and recipe in RECIPES:
        config = recipe
    tree: Tree = {} if config is None else read_yaml(config_path(config))
    if shards and isinstance(section := tree.setdefault("distributed", {}), dict):  # as those recipes do in torchtune
        section.setdefault("strategy", "fsdp")
    foreign = torchtune.is_torchtune(tree)
    named = torchtune.recipe_of(tree) if foreign else tree.pop("recipe", None) or otherwise
    overrides = list(overrides)
    for override in [override for override in overrides if override.startswith("recipe=")]:
        named = override.removeprefix("recipe=")
        overrides.remove(override)
    if recipe is None:
        if not isinstance(named, str):
            raise ConfigError(f"{config} does not name its recipe. Add a line such as `recipe: finetune`.")
        recipe = str(named)
    elif recipe in RECIPES and isinstance(named, str) and named in RECIPES and named != recipe:
        raise ConfigError(f"{config} is for {named}, not {recipe}. Use: {command_line(named, '--config', config)}")
    if foreign:
        return _translated(recipe, tree, overrides)
    name, module = load_recipe(recipe)
    if "recipe" in keys(module.Config):
        tree["recipe"] = name
    return Job(name, module, parse_config(module.Config, tree, overrides))


def _with_files(key: str, value: Any, beside: Path) -> Any:
    """A table in memory is saved beside the runs, so that a run can be resumed and its held-out rows found again."""
    from lowprec.readers.frames import as_json_lines, is_table

    if isinstance(value, dict):
        return {name: _with_files(name, item, beside) for name, item in value.items()}
    if key.rpartition(".")[2] not in ("source", "prompts_file"):
        return value
    if not is_table(value) and isinstance(value, list | tuple):
        return [os.fspath(_with_files(key, item, beside)) for item in value]
    if not is_table(value):
        return value
    content = as_json_lines(value)
    path = beside / ".tables" / f"{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    ignore_in_uploads(path.parent, ["*"])
    with whole_file(path) as file:
        file.write(content)
    return path


def run(
    recipe: str | os.PathLike,
    config: str | os.PathLike | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
) -> dict[str, Any]:
    """What `tune run RECIPE --config CONFIG key=value ...` does. Returns the report; a mistake raises ConfigError."""
    if isinstance(overrides, str):
        raise TypeError('overrides must be a dict, or a list of "key=value" strings')
    if isinstance(overrides, Mapping):
        beside = user_path(overrides.get("output_dir") or "runs/new").parent
        overrides = [as_override(path, _with_files(path, value, beside)) for path, value in overrides.items()]
    with _TURN:  # importing transformers from two threads at once fails too
        return prepare(os.fspath(recipe), None if config is None else os.fspath(config), overrides).run()
