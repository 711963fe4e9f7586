"""The one training loop."""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lowprec.config.output import Output
from lowprec.distributed.ddp import replicate
from lowprec.distributed.world import SharedError
from lowprec.kernels.memory import reusing
from lowprec.kernels.random import make_key
from lowprec.kernels.threads import following_load
from lowprec.notices import notice
from lowprec.precision.device import computing_on
from lowprec.precision.kinds import kind_of
from lowprec.scoring.scores import Scores
from lowprec.trainable.base import Trainable
from lowprec.trainable.blueprint import stored_tensors
from lowprec.training import samples
from lowprec.training.checkpoints import save_checkpoint, set_aside_later
from lowprec.training.interrupts import offer_resume, stop_requests
from lowprec.training.metrics import Line, open_metrics
from lowprec.training.objectives.base import Objective, Selection
from lowprec.training.optimizers import own_embedding
from lowprec.training.passes import Groups, Pass
from lowprec.training.run import Run
from lowprec.training.sums import as_floats, over_ranks, pass_sums
from lowprec.training.updater import Updater, not_finite
from lowprec.training.validation import MetricFailed, Validation


@dataclass(frozen=True)
class History:
    """What `train` hands to `save_results`."""

    metrics: list[Line]
    samples: list[dict[str, str]]  # held-out prompts, with the answers before and after
    best_step: int | None = None  # of a run with `keep_best` or `patience`
    scores: Scores | None = None  # of the model to save
    initial_scores: dict[str, Any] | None = None  # the summary of the untuned model's
    answers: list[dict[str, Any]] = field(default_factory=list)  # the objective's, over time
    suspects: list[dict[str, Any]] | None = None  # training rows whose labels may be wrong


@contextlib.contextmanager
def offering_resume(output: Output | None, run: Run) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if output:
            offer_resume(output, run.world)
        raise


def train_steps(model: Trainable, run: Run, output: Output | None, objective: Objective | None = None) -> History:
    """All of `train` but what follows the last step."""
    with computing_on(run.device), run.world.connected(run.device):
        run.settle_objective(objective)
        model.shares_prefixes &= run.cfg.share_prefixes
        on_our_kernels = kind_of(run.device).is_cpu and run.dtype.itemsize == 2
        with offering_resume(output, run):
            saved = run.checkpoint.objective_state() if run.checkpoint else {}
            run.objective.start(model, run.setup, saved)
            with torch.enable_grad(), reusing(), following_load(on_our_kernels), contextlib.ExitStack() as stack:
                stack.callback(run.objective.finish)
                updater = stack.enter_context(contextlib.closing(_make_updater(model, run)))
                return _train(model, updater, run, output)


def _make_updater(model: Trainable, run: Run) -> Updater:
    # The order of these numbers the parameters, and their numbers key the random bits of rounding.
    trained = {name: tensor for name, tensor in stored_tensors(model.model).items() if tensor.requires_grad}
    replica, lazy = None, model.lazy_tables(is_alone=run.strategy is None)
    if run.strategy == "ddp":
        shortest = int(run.examples.lengths.argmin())
        replica = replicate(model, run.wire_dtype, run.trial_loss(model, shortest))
    return Updater(run.cfg, trained, run.dtype, replica, own_embedding(run.cfg, model.model), lazy)


def _train(model: Trainable, updater: Updater, run: Run, output: Output | None) -> History:
    cfg, last = run.cfg, run.plan.steps
    if run.objective.kept_together > 1 and not model.packs:
        raise SharedError("This objective needs several examples in one pass, which this model cannot keep apart.")
    if run.checkpoint:
        run.checkpoint.restore(updater, run.source.wrapper)
        done, earlier, before = (run.checkpoint.state[key] for key in ("step", "metrics", "samples"))
        notice(f"Resuming from {run.checkpoint.path}.")
        if output and run.world.is_main:
            set_aside_later(output, done)
    else:
        done, earlier, before = 0, [], samples.before_training(model, run)
    count = sum(parameter.numel() for parameter in updater.parameters.values())
    spread = f", on {run.world.size} ranks with {run.strategy}" if run.strategy else ""
    size = f"{run.plan.examples_per_step // run.examples.per_row} {run.objective.form.rows}"
    notice(f"Training {count:,} parameters for {last:,} steps of {size}{spread}.")

    signals = stop_requests() if output else contextlib.nullcontext(threading.Event())
    with open_metrics(cfg, output, earlier, done, last, run.objective.headline) as metrics, signals as stop:
        validation, step = Validation(model, updater.parameters, run, metrics, output), done
        with contextlib.closing(validation):
            if validation.is_due(step):  # also one that an interrupt left out
                validation.validate(step)
            saved_at = time.monotonic()
            while step < last and not validation.is_out_of_patience:
                step += 1
                metrics.record(step, **train_step(model, updater, run, step))
                is_overdue = (time.monotonic() - saved_at) / 60 >= (cfg.save_every_n_minutes or math.inf)
                stopping, is_overdue = run.world.any(stop.is_set(), is_overdue)
                is_last = step == last
                state = {"step": step, "metrics": metrics.lines, "samples": before}
                if validation.is_due(step) and not stopping:
                    try:
                        validation.validate(step)
                    except MetricFailed:  # the weights are sound, and the steps since the last checkpoint are kept
                        if output:
                            _save(model, updater, run, output, state, validation)
                        raise
                    is_last = is_last or validation.is_out_of_patience
                is_due = is_last or is_overdue or step % (cfg.save_every_n_steps or math.inf) == 0
                saves = stopping or (is_due and cfg.keep_last_n_checkpoints > 0)
                if saves or is_last:
                    updater.check_weights()
                if output and saves:
                    _save(model, updater, run, output, state, validation)
                    saved_at = time.monotonic()
                if stopping:
                    raise KeyboardInterrupt
            if step < last:
                notice(f"Stopping at step {step}: patience={cfg.patience}, and step {validation.best_step} was better.")
            scores = validation.conclude(step)
    best_step = validation.best_step if cfg.keep_best or cfg.patience else None
    after = samples.after_training(model, run, before)
    return History(metrics.lines, after, best_step, scores, validation.initial, run.objective.answers_over_time())


def train_step(model: Trainable, updater: Updater, run: Run, step: int) -> dict[str, Any]:
    """One update, on the mean loss of the whole step however its examples fall into ranks and passes."""
    began, cfg, objective = time.perf_counter(), run.cfg, run.objective
    # Dropout follows from the step, so it needs no saved state.
    torch.manual_seed(make_key(cfg.seed, step, run.world.rank))
    selection = objective.select(model, run.examples, run.plan.indices(step))
    lr_factor = cfg.lr_scheduler.factor(step, run.plan.steps)
    idle = {"loss": 0.0, "grad_norm": 0.0, "tokens": 0, "computed_tokens": 0}
    line = _update(model, updater, run, selection, step, lr_factor) if len(selection.indices) else idle
    return line | selection.metrics | {"lr": cfg.optimizer.lr * lr_factor, "seconds": time.perf_counter() - began}


def _update(
    model: Trainable, updater: Updater, run: Run, selection: Selection, step: int, lr_factor: float
) -> dict[str, Any]:
    objective = run.objective
    weight = objective.weight(selection.examples, selection.indices)
    groups = Groups(selection, objective.kept_together, model.shares_prefixes)
    passes = _passes(model, run, groups)

    updater.begin(step, lr_factor)
    if objective.dropout:
        model.train()
    else:
        model.train_without_dropout()
    logged: dict[str, float] = collections.defaultdict(float)
    for number, (indices, counted) in enumerate(passes, 1):
        last = number == len(passes)
        forward = functools.partial(updater.forward, model, last=last)
        batch = groups.batch(indices, model)
        logged["computed_tokens"] += batch.input_ids.numel() * counted
        sums = pass_sums(forward, objective, selection.examples, batch)
        shares = {name: value * counted / weight for name, value in sums.items()}
        for name, share in as_floats(shares).items():
            logged[name] += share
        if last:  # before this backward pass, in which weights may change already
            logged = over_ranks(logged, run.world)
            if not math.isfinite(logged["loss"]):
                raise not_finite("loss", step, run.dtype)
        updater.backward(shares["loss"], last)
    norm = updater.finish()
    model.weights_changed()
    return logged | {"grad_norm": norm, "tokens": groups.tokens, "computed_tokens": int(logged["computed_tokens"])}


def _passes(model: Trainable, run: Run, groups: Groups) -> list[Pass]:
    if not model.packs:
        budget = 1  # which gives each example a pass to itself
    elif run.cfg.optimizer_in_bwd:
        budget = groups.tokens
    else:
        budget = run.budget
    passes = groups.training_passes(budget, run.world)
    if run.cfg.optimizer_in_bwd and len(passes) > 1:
        raise SharedError("optimizer_in_bwd needs a batch in one pass, which this model cannot do. Use batch_size=1.")
    return passes


def _save(
    model: Trainable, updater: Updater, run: Run, output: Output, state: dict[str, Any], validation: Validation
) -> None:
    state = state | {"identity": run.identity, "examples_per_step": run.plan.examples_per_step}
    state |= {"initial_scores": validation.initial} if validation.initial else {}
    if run.world.is_main:
        output.keep_private()
    folder, keep = output.path / "checkpoints", run.cfg.keep_last_n_checkpoints
    kept = run.objective.state()
    model.describe_in(run.blueprint.source)
    save_checkpoint(
        folder, model, run.blueprint, updater, run.dtype, state, kept, keep, run.world, validation.best_weights
    )
    run.world.barrier()  # torchrun ends every rank once one has stopped
