"""A run's validations: when they are due, which was the best, and whether to go on."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lowprec.config.output import Output
from lowprec.errors import RunError
from lowprec.notices import notice
from lowprec.optim.shards import local, shard_like, whole
from lowprec.scoring.scores import Scores, format_score
from lowprec.storage import link_or_copy, writing
from lowprec.trainable.base import Trainable
from lowprec.training.evaluation import means
from lowprec.training.metrics import Line, Metrics
from lowprec.training.run import Run
from lowprec.training.updater import not_finite

_BEST_FILE = ".best.safetensors"


class MetricFailed(RunError):
    """In a run of one process, which can still save a checkpoint. Several ranks would not all know of it."""


class Validation:
    """Which validation is the best follows from the lines of metrics, so a resumed run decides as an unbroken one."""

    def __init__(
        self, model: Trainable, trained: dict[str, Tensor], run: Run, metrics: Metrics, output: Output | None
    ) -> None:
        self._model, self._trained, self._run, self._metrics, self._output = model, trained, run, metrics, output
        self._metric = f"val_{run.answering.scorer.metrics[0].name}" if run.answering else None
        self._lines = [line for line in metrics.lines if (self._metric or "val_loss") in line]
        self._scores: dict[int, Scores] = {}  # of the best step and the latest, by step
        saved = run.checkpoint.state if run.checkpoint else {}
        self.initial: dict[str, Any] | None = saved.get("initial_scores")  # the summary of the untuned model's
        self.best_weights: Path | None = None  # a file of the trained tensors, which only rank 0 reads
        if run.checkpoint and run.cfg.keep_best and run.world.is_main and output:
            self.best_weights = output.path / _BEST_FILE
            link_or_copy(run.checkpoint.best_weights, self.best_weights)  # since that checkpoint will be removed

    def is_due(self, step: int) -> bool:
        cfg, plan = self._run.cfg, self._run.plan
        every = cfg.run_val_every_n_steps or (plan.steps_per_epoch if cfg.keep_best or cfg.patience else None)
        return step in (0, plan.steps) or (every is not None and step % every == 0)

    @property
    def best_step(self) -> int | None:
        """By the first metric. The loss decides between equal scores, and then the earlier wins.

        Held-out rows cannot show that corrections were learned. So the score on those is added, and the starting
        model, which has learned none, is never the best.
        """

        def merit(line: Line) -> tuple[float, float]:
            return line.get(self._metric or "", 0) + line.get("val_corrections", 0), -line["val_loss"]

        lines = [line for line in self._lines if line["step"] or not self._run.corrections]
        best = max(lines or self._lines, key=merit, default=None)
        return best["step"] if best else None

    @property
    def is_out_of_patience(self) -> bool:
        if (patience := self._run.cfg.patience) is None:
            return False
        best = self.best_step
        return sum(line["step"] > best for line in self._lines) >= patience

    def validate(self, step: int) -> None:
        run, model = self._run, self._model
        if run.validation is None or self._metrics.ends_with_validation(step):
            return
        measured = means(model, run.objective, run.validation, run.budget, run.world)
        if not math.isfinite(measured["loss"]):
            raise not_finite("validation loss", step, run.dtype)
        scored = f"; {words}" if (words := run.objective.describe(measured, run.validation)) else ""
        if run.answering:
            try:
                self._scores[step] = scores = run.answering.scores(model, run.world)
            except RunError as error:
                raise (error if run.strategy else MetricFailed(error)) from error.__cause__
            by_metric = scores.summary()["scores"]  # a user's function may be named as a number of the objective is
            measured = {f"objective_{name}" if name in by_metric else name: value for name, value in measured.items()}
            measured, scored = measured | by_metric, f"{scored}; {scores}"
            self.initial = scores.summary() | {"first_scores": scores.first_scores} if step == 0 else self.initial
        if run.answering_corrections:
            corrected = run.answering_corrections.scores(model, run.world).summary()["scores"]
            measured["corrections"] = next(iter(corrected.values()))
            scored += f"; {format_score(measured['corrections'])} on the corrected rows"
        self._metrics.record(step, **{f"val_{name}": value for name, value in measured.items()})
        self._lines.append(self._metrics.lines[-1])
        notice(f"Validation loss at step {step}: {measured['loss']:z.4f}{scored}")
        self._scores = {kept: scores for kept, scores in self._scores.items() if kept in (step, self.best_step)}
        if run.cfg.keep_best and self.best_step == step:
            self._keep_weights()

    def _keep_weights(self) -> None:
        is_main, output = self._run.world.is_main, self._output
        if not (is_main or self._run.strategy == "fsdp"):
            return
        gathered = ((name, whole(tensor).contiguous()) for name, tensor in self._trained.items())
        tensors = {name: tensor for name, tensor in gathered if is_main}
        if is_main and output:
            self.best_weights = output.path / _BEST_FILE
            with writing(output.path, "the best weights"):
                self.best_weights.unlink(missing_ok=True)  # checkpoints share the old file, which must not change
                save_file(tensors, self.best_weights)

    @torch.no_grad()
    def _restore_weights(self) -> None:
        file = safe_open(self.best_weights, "pt") if self.best_weights else None
        for name, tensor in self._trained.items():
            value = self._run.world.broadcast(file.get_tensor(name) if file else None)
            local(tensor).copy_(local(shard_like(tensor, value)))
        self._model.weights_changed()

    def conclude(self, step: int) -> Scores | None:
        """After the last `step`: with `keep_best`, go back to the best model. Gives the scores of the one to save."""
        run, best = self._run, self.best_step
        if run.cfg.keep_best and best is not None and best != step:
            self._restore_weights()
            notice(f"Keeping the model of step {best}" + ("." if best else ": training never improved on it."))
            step = best
        if run.answering is None:
            return None
        scores = self._scores.get(step) or run.answering.scores(self._model, run.world)
        candidates = sum(line["step"] > 0 for line in self._lines) if run.cfg.keep_best else 1
        return dataclasses.replace(scores, candidates=max(1, candidates))

    def close(self) -> None:
        if self.best_weights:
            self.best_weights.unlink(missing_ok=True)
