"""The `tune` command. Nothing here imports torch until a command needs it."""

from lowprec.cli.program import main

__all__ = ["main"]
