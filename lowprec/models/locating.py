"""Find the file or folder that a model's name stands for."""

import os
from pathlib import Path

from lowprec.errors import ConfigError
from lowprec.paths import user_path


def locate(name: str, trust_remote_code: bool) -> tuple[Path, str | None]:
    """The file or folder for `name`, and its hub repository if it has one."""
    if not name.strip():
        raise ConfigError("model is empty. Give a hub name, a model folder or a .gguf file.")
    path = user_path(name)
    if os.path.exists(path):  # noqa: PTH110, Path's raises on a name that is too long
        found = [path / "model.gguf"] if (path / "model.gguf").is_file() else sorted(path.glob("*.gguf"))
        if len(found) == 1 and (found[0].name == "model.gguf" or not (path / "config.json").is_file()):
            path = found[0]
        elif found and not (path / "config.json").is_file():
            raise ConfigError(f"{name} holds several models: {', '.join(file.name for file in found)}. Name one.")
        return path, None
    if name.startswith((".", "/", "~")) or name.lower().endswith(".gguf") or name.count("/") > 1:
        raise ConfigError(f"Model {name!r} does not exist. Give a hub name, a model folder or a .gguf file.")
    from lowprec import hub  # only now, since its HTTP client is slow to import

    return hub.fetch_description(name, with_code=trust_remote_code), name
