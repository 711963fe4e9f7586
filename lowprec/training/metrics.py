"""Each step's numbers: in metrics.jsonl, on the progress bar and in the optional logger."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from lowprec.config.output import Output
from lowprec.notices import is_main_process, shows_bars
from lowprec.scoring.report import Line
from lowprec.training.loggers import Logger, open_logger
from lowprec.training.settings import TrainingConfig


def tokens_per_second(lines: list[Line]) -> float | None:
    steps = [line for line in lines if "seconds" in line]
    return sum(line["tokens"] for line in steps) / sum(line["seconds"] for line in steps) if steps else None


class Metrics:
    def __init__(
        self, lines: list[Line], file: TextIO, bar: tqdm, logger: Logger, every: int, headline: str | None
    ) -> None:
        self.lines, self._file, self._bar, self._logger, self._every = lines, file, bar, logger, every
        self._headline = headline  # a number for the bar, beside the loss
        self._file.writelines(json.dumps(line) + "\n" for line in lines)

    def record(self, step: int, **values: float | None) -> None:
        self.lines.append({"step": step, **values})
        print(json.dumps(self.lines[-1]), file=self._file, flush=True)
        if "loss" not in values or step % self._every == 0:
            self._logger(step, {key: value for key, value in values.items() if value is not None})
        if "loss" in values:
            speed = tokens_per_second(self.lines[-10:])
            shown = ", ".join(f"{name} {values[name]:.3f}" for name in ("loss", self._headline) if name in values)
            self._bar.set_postfix_str(f"{shown}, {speed:,.0f} tokens/s", refresh=False)
            self._bar.update()

    def ends_with_validation(self, step: int) -> bool:
        """Whether the latest line is the validation of `step`, as in a finished run that is resumed."""
        return bool(self.lines) and self.lines[-1]["step"] == step and "val_loss" in self.lines[-1]


@contextlib.contextmanager
def open_metrics(
    cfg: TrainingConfig, output: Output | None, earlier: list[Line], done: int, steps: int, headline: str | None
) -> Iterator[Metrics]:
    """The file starts again from `earlier`, a checkpoint's lines, so a step that is repeated appears once."""
    look = "Step {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"
    interval = 0.1 if shows_bars() else 10  # a log file needs few updates
    writes = output is not None and is_main_process()
    path = output.path / "metrics.jsonl" if output and writes else Path(os.devnull)
    first_step = done + 1 if done else 0  # a new run begins with the validation of step 0
    with (
        open_logger(cfg.metric_logger if writes else None, output, first_step) as logger,
        path.open("w", encoding="utf-8") as file,
        tqdm(
            total=steps,
            initial=done,
            bar_format=look,
            mininterval=interval,
            smoothing=0.1,
            dynamic_ncols=True,
            disable=not is_main_process(),
        ) as bar,
    ):
        yield Metrics(list(earlier), file, bar, logger, cfg.log_every_n_steps, headline)
