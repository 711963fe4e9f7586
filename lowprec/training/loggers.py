"""Copies of the metrics for TensorBoard or Weights & Biases, both optional extras."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from lowprec.config.output import Output
from lowprec.errors import ConfigError

Logger = Callable[[int, dict[str, Any]], None]


def require_logger(name: str | None) -> None:
    if name and importlib.util.find_spec(name) is None:
        raise ConfigError(f"metric_logger={name} needs that package. Install it with: pip install {name}")


@contextlib.contextmanager
def open_logger(name: str | None, output: Output | None, first_step: int) -> Iterator[Logger]:
    """A function that logs a step's values with the logger of this name. With none, it does nothing."""
    if name is None or output is None:
        yield lambda step, values: None
    elif name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        with SummaryWriter(str(output.path / "tensorboard"), purge_step=first_step) as writer:

            def log(step: int, values: dict[str, Any]) -> None:
                for key, value in values.items():
                    writer.add_scalar(key, value, step)

            yield log
    else:
        import wandb

        try:
            run = wandb.init(dir=str(output.path), name=output.path.name, config=output.config)
        except wandb.errors.Error as error:
            raise ConfigError(f"metric_logger=wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        with run:
            yield lambda step, values: run.log(values, step=step)
