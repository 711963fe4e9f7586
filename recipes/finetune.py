"""Fine-tune a causal language model: all of it, a LoRA adapter, or through a block format."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from lowprec import ConfigError, get_device, get_dtype
from lowprec.config import announce, check_output, command_line
from lowprec.data import DatasetConfig, Remembered, inherit_settings, load_examples, seen_by
from lowprec.models import open_model
from lowprec.models.gguf import ollama_command
from lowprec.notices import is_main_process, notice
from lowprec.scoring import shown
from lowprec.training import Run, TrainingConfig, first_day, save_results, split_examples, train

USUAL_VAL_FRACTION = 0.1


@dataclass
class Config(TrainingConfig):
    """The keys of `finetune`."""

    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    dataset_val: DatasetConfig | None = None
    val_fraction: float | None = 0.0  # None: a tenth, unless there is a dataset_val


def prepare(cfg: Config, device: torch.device, dtype: torch.dtype) -> Run:
    """Make every check that needs no weights, and tokenize the data."""
    check_output(cfg, resume=bool(cfg.resume_from_checkpoint))
    if cfg.dataset_val and cfg.val_fraction:
        raise ConfigError("dataset_val and val_fraction are both set. Choose one.")
    if cfg.dataset_val and cfg.dataset_val.source == DatasetConfig.source != cfg.dataset.source:
        raise ConfigError("dataset_val has no source of its own. Set dataset_val.source, or use val_fraction.")
    fraction = cfg.val_fraction if cfg.val_fraction is not None else 0.0 if cfg.dataset_val else USUAL_VAL_FRACTION
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    if source.remembered.system and cfg.dataset.system is None:
        notice(f"{cfg.model} was trained with a system prompt, and this run has none. dataset.system sets one.")
    day = first_day(cfg, source)
    form = cfg.data_form
    load = functools.partial(
        load_examples, tokenizer=source.tokenizer, context_length=source.context_length, day=day, form=form
    )
    dataset = cfg.dataset
    examples = load(dataset, keep_cases=bool(cfg.metric))
    source.remembered = seen_by(source.remembered, source.tokenizer, source.context_length, dataset, examples)
    held_out, validation = cfg.dataset_val and inherit_settings(cfg.dataset_val, dataset, form), None
    if held_out:
        labels = examples.answers.labels_after(source.remembered.labels)
        validation = load(held_out, keep_template=True, keep_cases=bool(cfg.metric), labels=labels)
    elif fraction:
        examples, validation = split_examples(cfg, source, examples, fraction)
    remembered = Remembered.of(dataset, held_out)
    remembered = remembered if form == "examples" else remembered.of_prompts_only()
    return Run(cfg, source, examples, validation, device, dtype, cfg.dataset.system, remembered=remembered)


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
