"""Paths as users type them."""

import os
from pathlib import Path

from lowprec.errors import ConfigError


def user_path(text: str | os.PathLike[str]) -> Path:
    """The path with a leading `~` expanded."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ConfigError(f"{text} starts with the home folder of an unknown user. For your own, write ~/.") from None
