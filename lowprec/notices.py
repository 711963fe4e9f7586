"""Progress and notices. They go to stderr, since stdout holds results only."""

import functools
import os
import sys

from tqdm import tqdm


def is_main_process() -> bool:
    """Whether this process speaks and writes for the run: rank 0 under torchrun, else the only one."""
    return os.environ.get("RANK", "0") == "0"


def notice(message: str) -> None:
    """Print a line for the user without tearing a progress bar."""
    if is_main_process():
        tqdm.write(message, file=sys.stderr)


@functools.lru_cache(maxsize=1024)  # a server's requests could otherwise fill it without end
def notice_once(message: str) -> None:
    notice(message)
