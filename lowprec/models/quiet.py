"""Keep the Hugging Face libraries' chatter out of a run's output."""

import os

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
