"""Let Ctrl-C or SIGTERM ask for a stop at the end of the step."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

from lowprec.config.common import command_line
from lowprec.config.output import Output
from lowprec.distributed.world import SharedError, World
from lowprec.notices import is_main_process, notice


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second Ctrl-C interrupts at once."""
    requested = threading.Event()

    def handle(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()
        if is_main_process():
            with contextlib.suppress(RuntimeError):  # the signal may have come in the middle of another write
                print("\nFinishing this step, then saving. Ctrl-C again stops without saving.", file=sys.stderr)

    catches = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in catches}
    try:
        yield requested
    except RuntimeError as error:
        # Once a rank has died torchrun signals the others, which must live to say why they stop.
        if previous and "TORCHELASTIC_RUN_ID" in os.environ and not isinstance(error, SharedError):
            previous[signal.SIGTERM] = signal.SIG_IGN
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def offer_resume(output: Output, world: World) -> None:
    if any((output.path / "checkpoints").glob("step-*")):
        config = ("--config", output.path / "recipe.yaml")
        words = (output.config["recipe"], *config, f"output_dir={output.path}", "resume_from_checkpoint=true")
        ranks = ("--nproc_per_node", world.local_size) if world.size > 1 else ()
        machines = " (on each machine, with the same rendezvous options)" if world.size > world.local_size else ""
        notice(f"To resume{machines}: {command_line(*ranks, *words)}")
