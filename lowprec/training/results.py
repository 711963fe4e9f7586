"""What a finished run leaves in its output folder."""

from typing import Any

import torch

from lowprec.config.output import Output
from lowprec.distributed.world import World
from lowprec.export.card import write_card
from lowprec.export.files import write_gguf, write_modelfile
from lowprec.kernels import kernel_set
from lowprec.nn.lora import as_merged
from lowprec.notices import notice
from lowprec.precision import dtype_name
from lowprec.scoring.report import write_page
from lowprec.scoring.suspects import SUSPECTS_FILE, write_suspects
from lowprec.storage import publish_into, staging
from lowprec.trainable.base import Trainable
from lowprec.trainable.saving import Merge, lend_weights, own_weights, save_adapter, save_folder, trained_adapter
from lowprec.training.evaluation import means
from lowprec.training.loop import History
from lowprec.training.metrics import tokens_per_second
from lowprec.training.run import Run

_MARKER = "config.json"  # a folder that has one is taken for a whole model
_MERGE_EXAMPLES = 8
_MERGE_TOLERANCE = 0.02  # of the loss, or in nats if that is below 1; computing in bf16 moves it less than this


def _summary(run: Run, history: History) -> dict[str, Any]:
    steps = [line for line in history.metrics if "loss" in line]
    report = {
        "steps": len(steps),
        "loss": steps[-1]["loss"],
        "tokens": sum(line["tokens"] for line in steps),
        "computed_tokens": sum(line["computed_tokens" if "computed_tokens" in line else "tokens"] for line in steps),
        "tokens_per_second": tokens_per_second(steps),
        "skipped_steps": sum(line["grad_norm"] is None for line in steps),
        "device": str(run.device),
        "dtype": dtype_name(run.dtype),
        "kernels": kernel_set(run.device),
    }
    if run.strategy:
        report |= {"ranks": run.world.size, "strategy": run.strategy}
    if held_out := [line for line in history.metrics if "val_loss" in line]:
        kept = history.best_step if run.cfg.keep_best else held_out[-1]["step"]
        result = next(line for line in held_out if line["step"] == kept)
        report["val_loss"] = result["val_loss"]
        if "val_corrections" in result:
            report["corrections_score"] = result["val_corrections"]
        if held_out[0]["step"] == 0:
            report["initial_val_loss"] = held_out[0]["val_loss"]
    if history.best_step is not None:
        report["best_step"] = history.best_step
    if history.scores:
        report |= history.scores.summary()
    if history.suspects is not None:
        report["suspects"] = len(history.suspects)
    if history.scores and (initial := history.initial_scores):
        report |= {"initial_scores": initial["scores"], "initial_intervals": initial["intervals"]}
    return report


def save_results(model: Trainable, run: Run, history: History, output: Output) -> dict[str, Any]:
    """Write the model, report.html and report.json, and return the report. Every rank calls it; rank 0 writes."""
    dtype, rounding = _lossless_merge(model, run)
    run.blueprint.source.training_info = run.source.training_info  # with its calibration
    model.describe_in(run.blueprint.source)
    if run.world.is_main:
        return run.world.broadcast(_write(model, run, history, output, dtype, rounding))
    if run.strategy == "fsdp":  # the same gathers as in `_write`, in its order
        if run.blueprint.lora:
            trained_adapter(model, run.blueprint)
        if run.blueprint.qat_format:
            lend_weights(model, run.blueprint)
        if not run.cfg.save_adapter_weights_only:
            lend_weights(model, run.blueprint)
    return run.world.broadcast(None)


@torch.no_grad()
def _lossless_merge(model: Trainable, run: Run) -> tuple[torch.dtype, str]:
    """The dtype and the rounding in which the merged weights keep what the adapter learned.

    Rounding to nearest drops an update that is under half of a weight's last place. Stochastic rounding keeps it on
    average, in a model that can still be loaded in 16 bits.
    """
    if not run.blueprint.lora or run.cfg.save_adapter_weights_only or run.dtype == torch.float32:
        return run.dtype, "nearest"
    if not run.objective.form.trains_answers:  # there is no answer to measure the loss of
        return run.dtype, "stochastic"
    examples = (run.validation or run.examples).firsts()
    examples = examples.subset(range(min(len(examples), _MERGE_EXAMPLES)))
    adapted = means(model, run.default_objective, examples, run.budget, World())["loss"]
    for rounding in ("nearest", "stochastic"):
        with as_merged(model, rounding):
            merged = means(model, run.default_objective, examples, run.budget, World())["loss"]
        is_kept = merged - adapted <= _MERGE_TOLERANCE * max(adapted, 1)
        if not run.world.any(not is_kept)[0]:
            return run.dtype, rounding
    notice(
        f"The merged model is saved in fp32, since {dtype_name(run.dtype)} would raise the loss from {adapted:.3f} to "
        f"{merged:.3f}, on {len(examples)} examples. Run it with dtype=fp32, or quantize it."
    )
    return torch.float32, "nearest"


def _retire_earlier_result(output: Output, writes_gguf: bool) -> None:
    """Loaders prefer one file to shards, and a GGUF to both, so none may outlive the result that it belongs to."""
    for path in (
        output.path / "report.json",
        output.path / "predictions.jsonl",
        output.path / SUSPECTS_FILE,
        output.path / _MARKER,
        *output.weight_files(),
    ):
        path.unlink(missing_ok=True)
    if not writes_gguf and (gguf := output.path / "model.gguf").exists():
        notice(f"{gguf} is of earlier weights, and is now in {output.set_aside([gguf])}.")


def _write(
    model: Trainable, run: Run, history: History, output: Output, dtype: torch.dtype, rounding: str
) -> dict[str, Any]:
    blueprint, report, merge = run.blueprint, _summary(run, history), None
    _retire_earlier_result(output, bool(blueprint.qat_format))
    output.keep_private()
    run.source.training_info.run.save(output.path)
    if blueprint.lora:  # first, since it is all that was learned and is quick to write
        adapter = trained_adapter(model, blueprint)
        with staging(output.path, "the adapter") as stage:
            save_adapter(stage / "adapter", adapter, blueprint)
            publish_into(stage, output.path, _MARKER)
        merge = Merge(model, blueprint, adapter, dtype, rounding)
    if blueprint.qat_format:  # rounded by the function that training used, so these are the trained bytes
        report |= write_gguf(
            output.path / "model.gguf", run.source, own_weights(model, blueprint), blueprint.qat_format
        )
        write_modelfile(output.path, run.source)
    if not run.cfg.save_adapter_weights_only:
        with staging(output.path, "the model") as stage:
            save_folder(stage, model, blueprint, merge or own_weights(model, blueprint), dtype)
            publish_into(stage, output.path, _MARKER)
        if merge:
            report["merge_drift"] = merge.drift
    if report["skipped_steps"]:
        notice(f"{report['skipped_steps']} of {report['steps']} steps overflowed fp16 and were skipped.")
    if history.scores:
        history.scores.write_predictions(output.path)
    if history.suspects is not None:
        write_suspects(output.path, history.suspects)
    write_page(
        output.path / "report.html",
        report,
        history.metrics,
        history.samples,
        output.config,
        history.scores,
        history.answers,
        (history.initial_scores or {}).get("first_scores", ()),
    )
    write_card(output.path, run.source, report)
    output.write_report(report)
    return report
