"""`tune run` with torchrun's options."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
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


def _ranks(options: list[str]) -> tuple[int, int]:
    """How many ranks torchrun will start on this machine, and at most on all."""
    from torch.distributed.run import determine_local_world_size, get_args_parser, parse_min_max_nnodes

    parsed = get_args_parser().parse_args([*options, "recipe"])
    try:
        local = determine_local_world_size(parsed.nproc_per_node)
        return local, local * parse_min_max_nnodes(parsed.nnodes)[1]
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"tune run: check --nproc_per_node and --nnodes ({error}).") from None


@contextlib.contextmanager
def expecting_ranks(options: list[str]) -> Iterator[None]:
    """Let a check see the ranks to come, since steps, memory and the devices needed depend on their number."""
    local, size = _ranks(options)
    before = dict(os.environ)
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(local), LOCAL_RANK=str(local - 1))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def hand_over(options: list[str], words: list[str]) -> NoReturn:
    """Become torchrun, so that signals reach it and this process's memory is freed."""
    import torch

    # torchrun would give each rank one thread, and leave most of a large CPU idle.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // _ranks(options)[0])))
    sys.stdout.flush()
    sys.stderr.flush()
    torchrun = [sys.executable, "-m", "lowprec.cli.supervisor"]
    command = [*torchrun, *options, "-m", "lowprec", "run", *words]
    if sys.platform == "win32":  # whose exec returns to the shell at once, and splits words at their spaces
        with subprocess.Popen(command) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl-C to the child as well
            sys.exit(child.wait())
    os.execv(sys.executable, command)
