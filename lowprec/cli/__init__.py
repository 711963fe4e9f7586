"""The `tune` command. Nothing here imports torch until a command needs it."""

from lowprec.cli.commands import main

__all__ = ["main"]
