"""Find the file or folder that a model's name stands for."""

import os
import re
from pathlib import Path

from lowprec.errors import ConfigError, RunError
from lowprec.gguf.names import is_gguf, models_among
from lowprec.notices import notice_once
from lowprec.paths import split_revision, user_path

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_SIGNS_OF_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json", "adapter_config.json")


def locate(name: str, trust_remote_code: bool) -> tuple[Path, str | None]:
    """The file or folder for `name`, and its hub repository if it has one."""
    if not name.strip():
        raise ConfigError("model is empty. Give a hub name, a model folder or a .gguf file.")
    path = user_path(name)
    if os.path.exists(path):  # noqa: PTH110, Path's raises on a name that is too long
        return _model_in(name, path), None
    from lowprec import hub  # only now, since its HTTP client is slow to import
    from lowprec.gguf.repos import Choice, fetch_gguf, holds_only_ggufs, parse_choice

    choice, bare = parse_choice(name), split_revision(name)[0]
    is_a_path = name.startswith((".", "/", "~")) or (is_gguf(name) and os.path.isdir(path.parts[0]))  # noqa: PTH112
    if is_a_path or (not choice and (is_gguf(bare) or bare.count("/") > 1)):
        raise ConfigError(f"Model {name!r} does not exist. Give a hub name, a model folder or a .gguf file.")
    if choice:
        return fetch_gguf(choice), choice.repo
    try:
        folder = hub.fetch_description(name, with_code=trust_remote_code)
        # A repository of GGUF files may have a config too, so only the absence of other weights tells.
        files = [] if any(any(folder.glob(pattern)) for pattern in _SIGNS_OF_WEIGHTS) else hub.list_files(name)
    except (ConfigError, RunError):  # a GGUF that was fetched before still opens with no connection
        if not holds_only_ggufs(files := hub.cached_files(name)):
            raise
    return (fetch_gguf(Choice(name)) if holds_only_ggufs(files) else folder), name


def locate_adapter(name: str, trust_remote_code: bool) -> tuple[Path, str | None]:
    """As `locate`, for `adapter=`. What is neither here nor a hub name is given back as a path."""
    path, bare = user_path(name), split_revision(name)[0]
    # `runs/typo` is a mistaken path, where `runs` is a folder here.
    if not _HUB_NAME.fullmatch(bare) or os.path.exists(bare.partition("/")[0]):  # noqa: PTH110
        return path, None
    from lowprec import hub

    try:
        return hub.fetch_description(name, with_code=trust_remote_code), name
    except ConfigError as error:
        raise ConfigError(f"Cannot open adapter={name}. {error}") from error


def may_name_a_gguf(name: str) -> bool:
    """Told without asking the hub, so a bare repository does not count."""
    return os.path.exists(user_path(name)) or ":" in name or is_gguf(split_revision(name)[0])  # noqa: PTH110


def _model_in(name: str, path: Path) -> Path:
    """The GGUF file that a folder stands for, if any; else `path` itself."""
    if (path / "model.gguf").is_file():
        if (path / "config.json").is_file() and not (path / "recipe.yaml").is_file():  # a run's two are one model
            notice_once(f"{name} is read from its model.gguf. To use its other weights, move that file.")
        return path / "model.gguf"
    found = [] if (path / "config.json").is_file() else models_among(file.name for file in path.glob("*.gguf"))
    if len(found) > 1:
        raise ConfigError(f"{name} holds several models: {', '.join(found)}. Name one.")
    return path / found[0] if found else path
