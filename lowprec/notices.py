"""Progress and notices. They go to stderr, since stdout holds results only."""

import functools
import os
import sys
import time
from collections.abc import Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def is_main_process() -> bool:
    """Whether this process speaks and writes for the run: rank 0 under torchrun, else the only one."""
    return os.environ.get("RANK", "0") == "0"


def shows_bars() -> bool:
    """Whether someone watches this process in a terminal or a notebook, where a bar can redraw itself."""
    return is_main_process() and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))


def notice(message: str) -> None:
    """Print a line for the user without tearing a progress bar."""
    if is_main_process():
        tqdm.write(message, file=sys.stderr)


@functools.lru_cache(maxsize=1024)  # a server's requests could otherwise fill it without end
def notice_once(message: str) -> None:
    notice(message)


def progress_if_slow(items: Iterator[Item], title: str, total: int | None, unit: str) -> Iterator[Item]:
    """A bar appears only once the work proves slow. tqdm's own `delay` leaves a stray bar behind a notice."""
    patience = time.monotonic() + 2
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() > patience and is_main_process():
            interval = 0.2 if shows_bars() else 10
            yield from tqdm(items, title, total, leave=False, initial=done, unit=unit, mininterval=interval)
