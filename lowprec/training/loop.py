"""The one training loop."""

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from lowprec.config import Output
from lowprec.distributed.ddp import replicate
from lowprec.distributed.world import SharedError
from lowprec.kernels.memory import reusing
from lowprec.kernels.random import make_key
from lowprec.models.assemble import stored_tensors
from lowprec.models.causal_lm import CausalLM
from lowprec.notices import notice
from lowprec.training import samples
from lowprec.training.checkpoints import save_checkpoint
from lowprec.training.evaluation import mean_loss
from lowprec.training.interrupts import offer_resume, stop_requests
from lowprec.training.metrics import Line, Metrics, open_metrics
from lowprec.training.optimizers import own_embedding
from lowprec.training.plan import deal, in_lockstep, pack, split_passes
from lowprec.training.run import Course, Run
from lowprec.training.updater import Updater, not_finite


@dataclass(frozen=True)
class History:
    metrics: list[Line]
    samples: list[dict[str, str]]  # held-out prompts, with the answers before and after


def make_updater(model: CausalLM, run: Run) -> Updater:
    trained = {name: tensor for name, tensor in stored_tensors(model.model).items() if tensor.requires_grad}
    replica = None
    if run.strategy == "ddp":
        replica = replicate(
            model, run.wire_dtype, model(pack(model, run.examples, [int(run.examples.lengths.argmin())]))
        )
    return Updater(run.cfg, trained, run.dtype, replica, own_embedding(run.cfg, model.model))


def train_step(model: CausalLM, updater: Updater, run: Course, step: int) -> dict[str, Any]:
    """One update, on the mean loss of all the step's trained tokens however they fall into ranks and passes."""
    began, cfg, examples, world = time.perf_counter(), run.cfg, run.examples, run.world
    indices = run.plan.indices(step)
    trained, tokens = int(examples.trained[indices].sum()), int(examples.lengths[indices].sum())
    budget = 1 if not model.packs else tokens if cfg.optimizer_in_bwd else run.budget
    shares = [split_passes(share, examples.lengths, budget) for share in deal(indices, examples.lengths, world.size)]
    passes = in_lockstep(shares, world.rank, int(indices[examples.lengths[indices].argmin()]))
    if cfg.optimizer_in_bwd and len(passes) > 1:
        raise SharedError("optimizer_in_bwd needs a batch in one pass, which this model cannot do. Use batch_size=1.")
    torch.manual_seed(make_key(cfg.seed, step, world.rank))  # dropout follows from the step, so it needs no saved state
    factor = cfg.lr_scheduler.factor(step, run.plan.steps)
    updater.begin(step, factor)
    model.train()
    total = 0.0
    for number, (chosen, counts) in enumerate(passes, 1):
        last = number == len(passes)
        loss = updater.forward(model, pack(model, examples, chosen), last) * counts / trained
        total += loss.item()
        if last and not math.isfinite(total := world.sum(total)[0]):
            raise not_finite("loss", step, run.dtype)
        updater.backward(loss, last)
    norm = updater.finish()
    model.weights_changed()
    seconds = time.perf_counter() - began
    return {"loss": total, "lr": cfg.optimizer.lr * factor, "grad_norm": norm, "tokens": tokens, "seconds": seconds}


def _validate(model: CausalLM, run: Run, metrics: Metrics, step: int) -> None:
    if run.validation is not None and not any(
        line["step"] == step and "val_loss" in line for line in metrics.lines[-1:]
    ):
        if not math.isfinite(loss := mean_loss(model, run.validation, run.budget, run.world)):
            raise not_finite("validation loss", step, run.dtype)
        metrics.record(step, val_loss=loss)
        notice(f"Validation loss at step {step}: {loss:.4f}")


def train(model: CausalLM, run: Run, output: Output) -> History:
    """Train to the last step, from the run's checkpoint if it has one.

    Ctrl-C or SIGTERM finishes the step, saves, and raises KeyboardInterrupt.
    """
    try:
        with (
            run.world.connected(run.device),
            torch.enable_grad(),
            reusing(),
            contextlib.closing(make_updater(model, run)) as updater,
        ):
            return _train(model, updater, run, output)
    except BaseException:
        offer_resume(output, run.world)
        raise


def _train(model: CausalLM, updater: Updater, run: Run, output: Output) -> History:
    cfg, last = run.cfg, run.plan.steps
    state: dict[str, Any] = {"step": 0, "metrics": [], "identity": run.identity}
    state["examples_per_step"] = run.plan.examples_per_step
    if run.checkpoint:
        run.checkpoint.restore(updater)
        state |= {key: run.checkpoint.state[key] for key in ("step", "metrics", "samples")}
        notice(f"Resuming from {run.checkpoint.path}.")
    else:
        before = zip(samples.questions(run), samples.answers(model, run), strict=True)
        state["samples"] = [question | {"before": answer} for question, answer in before]
    count = sum(parameter.numel() for parameter in updater.parameters.values())
    spread = f", on {run.world.size} ranks with {run.strategy}" if run.strategy else ""
    notice(f"Training {count:,} parameters for {last:,} steps of {run.plan.examples_per_step} examples{spread}.")

    def due(every: int | None, step: int) -> bool:
        return step == last or (every is not None and step % every == 0)

    with open_metrics(cfg, output, state["metrics"], state["step"], last) as metrics, stop_requests() as stop:
        if state["step"] in (0, last):
            _validate(model, run, metrics, state["step"])
        saved_at = time.monotonic()
        for step in range(state["step"] + 1, last + 1):
            metrics.record(step, **train_step(model, updater, run, step))
            overdue = time.monotonic() - saved_at >= 60 * (cfg.save_every_n_minutes or math.inf)
            stopping, overdue = run.world.any(stop.is_set(), overdue)
            if due(cfg.run_val_every_n_steps, step) and not stopping:
                _validate(model, run, metrics, step)
            saving = stopping or (cfg.keep_last_n_checkpoints and (overdue or due(cfg.save_every_n_steps, step)))
            if saving or step == last:
                updater.check_weights()
            if saving:
                state |= {"step": step, "metrics": metrics.lines}
                folder, keep = output.path / "checkpoints", cfg.keep_last_n_checkpoints
                save_checkpoint(folder, model, run.blueprint, updater, run.dtype, state, keep, run.world)
                run.world.barrier()  # torchrun ends every rank once one has stopped
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt

    before_by_prompt = {sample["prompt"]: sample["before"] for sample in state["samples"]}
    after = zip(samples.questions(run), samples.answers(model, run), strict=True)
    shown = [case | {"before": before_by_prompt.get(case["prompt"], ""), "after": answer} for case, answer in after]
    return History(metrics.lines, shown)
