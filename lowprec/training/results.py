"""What a finished run leaves in its output folder."""

from typing import Any

from lowprec.config import Output
from lowprec.kernels import kernel_set
from lowprec.models.causal_lm import CausalLM
from lowprec.models.gguf import write_gguf, write_modelfile
from lowprec.models.save import Merge, lend_weights, own_weights, save_adapter, save_folder, trained_adapter
from lowprec.notices import notice
from lowprec.precision import dtype_name
from lowprec.storage import publish_into, staging
from lowprec.training.loop import History
from lowprec.training.metrics import tokens_per_second
from lowprec.training.page import write_page
from lowprec.training.run import Run

_MARKER = "config.json"  # a folder that has one is taken for a whole model


def _summary(run: Run, history: History) -> dict[str, Any]:
    steps = [line for line in history.metrics if "loss" in line]
    report = {
        "steps": len(steps),
        "loss": steps[-1]["loss"],
        "tokens": sum(line["tokens"] for line in steps),
        "tokens_per_second": tokens_per_second(steps),
        "skipped_steps": sum(line["grad_norm"] is None for line in steps),
        "device": str(run.device),
        "dtype": dtype_name(run.dtype),
        "kernels": kernel_set(run.device),
    }
    if run.strategy:
        report |= {"ranks": run.world.size, "strategy": run.strategy}
    if held_out := [line for line in history.metrics if "val_loss" in line]:
        report["val_loss"] = held_out[-1]["val_loss"]
        if held_out[0]["step"] == 0:
            report["initial_val_loss"] = held_out[0]["val_loss"]
    return report


def save_results(model: CausalLM, run: Run, history: History, output: Output) -> dict[str, Any]:
    """Write the model, report.html and report.json, and return the report. Every rank calls it; rank 0 writes."""
    if run.world.is_main:
        return run.world.broadcast(_write(model, run, history, output))
    if run.strategy == "fsdp":  # the same gathers as in `_write`, in its order
        if run.blueprint.lora:
            trained_adapter(model, run.blueprint)
        if run.blueprint.qat_format:
            lend_weights(model, run.blueprint)
        if not run.cfg.save_adapter_weights_only:
            lend_weights(model, run.blueprint)
    return run.world.broadcast(None)


def _write(model: CausalLM, run: Run, history: History, output: Output) -> dict[str, Any]:
    blueprint, report, merge = run.blueprint, _summary(run, history), None
    if blueprint.lora:  # first, since it is all that was learned and is quick to write
        adapter = trained_adapter(model, blueprint)
        with staging(output.path, "the adapter") as stage:
            save_adapter(stage / "adapter", adapter, blueprint)
            publish_into(stage, output.path, _MARKER)
        merge = Merge(model, blueprint, adapter, run.dtype)
    if blueprint.qat_format:  # rounded by the function that training used, so these are the trained bytes
        report |= write_gguf(
            output.path / "model.gguf", run.source, own_weights(model, blueprint), blueprint.qat_format
        )
        write_modelfile(output.path, run.source, run.system)
    if not run.cfg.save_adapter_weights_only:
        with staging(output.path, "the model") as stage:
            save_folder(stage, model, blueprint, merge or own_weights(model, blueprint), run.dtype)
            publish_into(stage, output.path, _MARKER)
        if merge:
            report["merge_drift"] = merge.drift
            advice = " To keep all of it, use adapter/ with dtype=fp32." if merge.drift > 0.5 else ""
            notice(f"Rounding the merged weights moved them by {merge.drift:.1%} of the adapter's update.{advice}")
    if report["skipped_steps"]:
        notice(f"{report['skipped_steps']} of {report['steps']} steps overflowed fp16 and were skipped.")
    write_page(output.path / "report.html", report, history.metrics, history.samples, output.config)
    output.write_report(report)
    return report
