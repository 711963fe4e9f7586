"""Fine-tune a causal language model: all of it, a LoRA adapter, or through a block format."""

from dataclasses import dataclass
from typing import Any

import torch

from lowprec import get_device, get_dtype
from lowprec.config import announce, check_output, command_line
from lowprec.models import open_model
from lowprec.models.gguf import ollama_command
from lowprec.notices import is_main_process, notice
from lowprec.scoring import shown
from lowprec.training import FinetuneConfig, Run, load_training_data, save_results, train


@dataclass
class Config(FinetuneConfig):
    """The keys of `finetune`."""


def prepare(cfg: Config, device: torch.device, dtype: torch.dtype) -> Run:
    """Make every check that needs no weights, and tokenize the data."""
    check_output(cfg, resume=bool(cfg.resume_from_checkpoint))
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    data = load_training_data(cfg, source)
    return Run(
        cfg, source, data.examples, data.validation, device, dtype, data.remembered.system, remembered=data.remembered
    )


def check(cfg: Config) -> dict[str, Any]:
    """Make the checks that need no weights, and give the run's sizes."""
    device = get_device(cfg.device)
    return prepare(cfg, device, get_dtype(cfg.dtype, device)).facts()


def main(cfg: Config) -> dict[str, Any]:
    """Train, save the result, and give the report."""
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    announce(device, dtype)
    run = prepare(cfg, device, dtype)

    with run.start("finetune") as output:
        model = run.load_model()
        history = train(model, run, output)
        report = save_results(model, run, history, output)

    held_out = f", validation loss {report['val_loss']:.4f}" if "val_loss" in report else ""
    if is_main_process():
        pace = f" at {report['tokens_per_second']:,.0f} tokens/s" if report["tokens"] else " that changed no weight"
        print(f"{output.path}: {report['steps']:,} steps{pace}{held_out}")
        if history.scores:
            print(f"Held out: {history.scores}")
        for name, score in report.get("initial_scores", {}).items():
            print(f"Before training: {name} {shown(score)}")
        if "corrections_score" in report:
            print(f"On the corrected rows: {shown(report['corrections_score'])}")
    notice(f"Curves and answers: {output.path / 'report.html'}")
    if cfg.qat:
        if carried := run.source.remembered.texts_carried():
            notice(f"Whoever gets model.gguf can read, beside its chat template: {'; '.join(carried)}.")
        notice(f"For Ollama: {ollama_command(output.path)}")
    words = ["generate" if cfg.qat else "quantize", f"model={output.path}"]
    words += ["trust_remote_code=true"] if cfg.trust_remote_code else []
    notice(f"Next: {command_line(*words)}")
    if report.get("best_step") == 0 and cfg.keep_best and is_main_process():
        print(f"Training did not help on the held-out rows, so the result is the same as {cfg.model}.")
    elif not report["tokens"] and is_main_process():
        print(f"Training changed no weight, so the result is the same as {cfg.model}.")
    return report
