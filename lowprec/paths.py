"""Paths and hub names as users type them."""

import json
import os
from pathlib import Path

from lowprec.errors import ConfigError


def user_path(text: str | os.PathLike[str]) -> Path:
    """The path with a leading `~` expanded."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ConfigError(f"{text} starts with the home folder of an unknown user. For your own, write ~/.") from None


def is_local(name: str) -> bool:
    """Whether a model's name is a path, and no hub name."""
    return name.startswith((".", "/", "~")) or os.path.exists(name)  # noqa: PTH110, Path's raises on a long name


def split_revision(name: str) -> tuple[str, str | None]:
    """The two parts of a hub name such as `OWNER/NAME@v2`. A path has no revision."""
    bare, _, revision = name.partition("@")
    return (name, None) if is_local(name) else (bare, revision or None)


def at_revision(name: str, revision: str | None) -> str:
    """The name of that branch, tag or commit of a hub model."""
    if not revision:
        return name
    if is_local(name):
        raise ConfigError(f"revision applies to a model on the hub, and {name} is local. Remove it.")
    return f"{split_revision(name)[0]}@{revision}"


def listed_sources(source: str) -> list[str]:
    """The names in `[a.csv, b.xlsx]`, or else the one. In JSON's quotes, a name may hold a comma."""
    if not (source.startswith("[") and source.endswith("]")) or os.path.exists(source):  # noqa: PTH110
        return [source]
    try:
        return [str(name) for name in json.loads(source)]
    except ValueError:
        return [name.strip().strip("'\"") for name in source[1:-1].split(",") if name.strip()]
