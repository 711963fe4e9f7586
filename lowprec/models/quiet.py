"""Keep the Hugging Face libraries' chatter out of a run's output."""

import contextlib
import os
from collections.abc import Iterator

import huggingface_hub.utils
from transformers.utils import logging


def quiet() -> None:
    """Silence warnings and progress bars, unless TRANSFORMERS_VERBOSITY asks for them. Downloads keep their bars."""
    if "TRANSFORMERS_VERBOSITY" in os.environ:
        return
    logging.set_verbosity_error()
    huggingface_hub.utils.logging.set_verbosity_error()
    if logging.is_progress_bar_enabled():
        logging.disable_progress_bar()  # which turns off the hub's too
        if not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
            huggingface_hub.utils.enable_progress_bars()


@contextlib.contextmanager
def loudness_kept() -> Iterator[None]:
    """Undo any `quiet` afterwards, for a program that uses those libraries itself."""
    hub = huggingface_hub.utils.logging
    level, hub_level, had_bars = logging.get_verbosity(), hub.get_verbosity(), logging.is_progress_bar_enabled()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        hub.set_verbosity(hub_level)
        if had_bars and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()
