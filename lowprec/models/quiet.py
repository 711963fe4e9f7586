"""Keep the Hugging Face libraries' chatter out of a run's output."""

import contextlib
import os
from collections.abc import Iterator

_undoing: list[contextlib.ExitStack] = []  # one for each `loudness_kept` that is open


def quiet() -> None:
    """Silence warnings and progress bars, unless TRANSFORMERS_VERBOSITY asks for them. Downloads keep their bars."""
    import huggingface_hub.utils
    from transformers.utils import logging

    if "TRANSFORMERS_VERBOSITY" in os.environ:
        return
    undo = _undoing[-1] if _undoing else contextlib.ExitStack()
    for library in (logging, huggingface_hub.utils.logging):
        undo.callback(library.set_verbosity, library.get_verbosity())
        library.set_verbosity_error()
    if logging.is_progress_bar_enabled():
        undo.callback(logging.enable_progress_bar)
        logging.disable_progress_bar()  # which turns off the hub's too
        if not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
            huggingface_hub.utils.enable_progress_bars()


@contextlib.contextmanager
def loudness_kept() -> Iterator[None]:
    """Undo any `quiet` afterwards, for a program that uses those libraries itself."""
    with contextlib.ExitStack() as undo:
        _undoing.append(undo)
        undo.callback(_undoing.remove, undo)
        yield
