"""`tune run` with torchrun's options."""

import argparse
import os
import sys
from typing import NoReturn

from lowprec.errors import ConfigError


def split_options(words: list[str]) -> tuple[list[str], list[str]]:
    """torchrun's options, and the words from RECIPE on. Its own parser knows which options take a value."""
    from torch.distributed.run import get_args_parser

    def refuse(message: str) -> NoReturn:
        cause = "the recipe is missing" if "training_script" in message else message
        raise ConfigError(f"tune run: {cause}. Options before RECIPE are torchrun's; see `torchrun --help`.")

    parser: argparse.ArgumentParser = get_args_parser()
    parser.error = refuse  # type: ignore[method-assign]
    parsed = parser.parse_args(words)
    if parsed.module or parsed.no_python or parsed.run_path:
        raise ConfigError("tune run starts the recipe itself. Remove --module, --no-python and --run-path.")
    if not (parsed.nproc_per_node in ("auto", "cpu", "gpu", "xpu") or _is_count(parsed.nproc_per_node)):
        raise ConfigError(f"--nproc_per_node must be at least 1, or auto, not {parsed.nproc_per_node!r}.")
    start = len(words) - len(parsed.training_script_args) - 1
    options = words[:start]
    # Alone on one machine, a free port lets two runs start side by side.
    meets = any(word.startswith(("--rdzv", "--master", "--standalone")) for word in options)
    return [*options, *([] if meets or parsed.nnodes not in ("1", "1:1") else ["--standalone"])], words[start:]


def _is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def hand_over(options: list[str], words: list[str]) -> NoReturn:
    """Become torchrun, so that signals reach it and this process's memory is freed."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *options, "-m", "lowprec", "run", *words])
