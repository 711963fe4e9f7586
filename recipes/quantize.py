"""Write a model as one GGUF file for llama.cpp and Ollama, and measure what that cost."""

import collections
import time
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lowprec import ConfigError, get_device, get_dtype
from lowprec.compression import (
    QuantizerConfig,
    calibration_windows,
    compare,
    measuring_windows,
    overlap,
    peak_memory,
    quantized_weights,
)
from lowprec.config import RecipeConfig, announce, check_output, command_line, open_output
from lowprec.data import DatasetConfig, Remembered, inherit_settings, load_examples, remembered_examples, seen_by
from lowprec.models import ModelSource, load_for_decoding, open_model
from lowprec.models.gguf import check_exportable, llama_server_command, ollama_command, write_gguf, write_modelfile
from lowprec.notices import notice
from lowprec.scoring import Scorer, ScoringConfig, shown


@dataclass
class Config(ScoringConfig, RecipeConfig):
    quantizer: QuantizerConfig = field(default_factory=QuantizerConfig)
    calibration: DatasetConfig | None = None
    dataset_val: DatasetConfig | None = None
    system: str | None = field(default=None, metadata={"verbatim": True})
    as_trained: bool = True


@dataclass
class Inputs:
    source: ModelSource
    system: str | None  # for the Modelfile
    calibration: Tensor | None
    held_out: Tensor
    scorer: Scorer | None


def system_prompt(cfg: Config, source: ModelSource) -> str | None:
    """The user's, or else the one that the model was trained with, if a Modelfile can hold it."""
    check_exportable(source, cfg.system)
    if cfg.system is not None or not (cfg.as_trained and source.remembered.system):
        return cfg.system
    try:
        check_exportable(source, source.remembered.system)
    except ConfigError:
        notice("A Modelfile cannot hold the system prompt that the model was trained with. Give it to Ollama yourself.")
        return None
    notice("The Modelfile gets the system prompt that the model was trained with.")
    return source.remembered.system


def prepare(cfg: Config) -> Inputs:
    """Make every check that needs no weights, and tokenize the text to calibrate, to measure and to score on."""
    check_output(cfg)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    system, tokenizer, context = system_prompt(cfg, source), source.tokenizer, source.context_length
    cfg.quantizer.check(source)
    source.remembered = seen_by(source.remembered, tokenizer, context)
    remembered = source.remembered if cfg.as_trained else Remembered()
    # The file is asked as it is scored here.
    passed_on = remembered if cfg.as_trained else Remembered(labels=source.remembered.labels, run=source.remembered.run)
    source.remembered = replace(passed_on, system=remembered.system if cfg.system is None else cfg.system or None)
    scoring = cfg.or_remembered(remembered)
    calibrating, measuring = (
        data and inherit_settings(data, remembered.section()) for data in (cfg.calibration, cfg.dataset_val)
    )

    trained, scored = None, None
    wants_training_data = calibrating is None and cfg.quantizer.calibrates
    if wants_training_data or (scoring.metric and measuring is None):
        trained, scored = remembered_examples(remembered, tokenizer, context)
    if scoring.metric and measuring:
        labels = remembered.labels
        scored = load_examples(
            measuring, tokenizer, context, keep_template=True, keep_cases=True, labels=labels, **cfg.schemas(remembered)
        )
    if scoring.metric and not cfg.metric and (scored is None or None in scored.cases()):
        notice("There are no held-out answers to score. dataset_val.source=FILE gives some.")
        scoring = ScoringConfig()
    if trained and wants_training_data:
        notice("Calibrating on the data that the model was trained on.")
    calibration = calibration_windows(source, trained if wants_training_data else calibrating)
    held_out = measuring_windows(source, measuring)
    source.check_tokens(() if calibration is None else calibration, "The calibration text")
    source.check_tokens(held_out, "The text to measure on")
    if calibration is not None and not cfg.quantizer.calibrates:
        notice("rtn takes no calibration text, so it is not used. quantizer.method=gptq would use it.")
    elif calibration is not None and overlap(calibration, held_out):
        raise ConfigError("dataset_val is the calibration text, which would flatter the result. Give other text.")
    return Inputs(source, system, calibration, held_out, scoring.scorer(source, scored, cfg.seed, cfg.as_trained))


def check(cfg: Config) -> dict[str, Any]:
    dtype = get_dtype(cfg.dtype, get_device(cfg.device))
    inputs = prepare(cfg)
    quantizing = peak_memory(inputs.source, cfg.quantizer, inputs.calibration, dtype)
    scoring = inputs.source.inference_bytes(dtype, inputs.scorer.cached_tokens) if inputs.scorer else 0
    return {"parameters": inputs.source.parameter_count, "peak_memory_bytes": max(quantizing, scoring)}


def main(cfg: Config) -> dict[str, Any]:
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    inputs = prepare(cfg)
    source, scorer = inputs.source, inputs.scorer
    announce(device, dtype)

    with open_output(cfg, "quantize", models=[source]) as output:
        began, path = time.perf_counter(), output.path / "model.gguf"
        format = cfg.quantizer.chosen_format
        report: dict[str, Any] = {"format": format or "mixed", "method": cfg.quantizer.chosen_method}
        notice(f"Quantizing {cfg.model} to {format or cfg.quantizer.max_size} with {report['method']}.")
        before = scorer and scorer.score(load_for_decoding(source, device, dtype)).summary()
        weights = quantized_weights(source, cfg.quantizer, inputs.calibration, device, dtype, cfg.seed)
        output.keep_private()
        source.remembered.run.save(output.path)
        report |= write_gguf(path, source, weights, format)
        write_modelfile(output.path, source, inputs.system)
        report |= compare(source, written := open_model(str(path)), inputs.held_out, device)
        if format is None:
            report["formats"] = written.stored_formats
        if scorer and before:
            scores = scorer.score(load_for_decoding(written, device, dtype), output.path)
            report |= scores.summary() | {"initial_scores": before["scores"], "initial_intervals": before["intervals"]}
        report["seconds"] = time.perf_counter() - began
        output.write_report(report)

    print(f"{path}: {report['bytes'] / 1e6:.1f} MB, {report['bits_per_weight']:.2f} bits per weight")
    print(
        f"Against the original on {report['measured_tokens']:,} tokens: KL divergence {report['kl_divergence']:.4f}, "
        f"same top token {report['top1_agreement']:.1%}"
    )
    if counts := collections.Counter(report.get("formats", {}).values()):
        print("Matrices:", ", ".join(f"{count} in {name}" for name, count in counts.most_common()))
    for name, score in report.get("scores", {}).items():
        change = f"{shown(report['initial_scores'][name])} before, {shown(score)} after"
        print(f"{name} on {report['scored_examples']:,} held-out examples: {change}")
    if "baselines" in report:
        print(f"Always giving the majority label scores {shown(report['baselines']['majority'])}.")
    if carried := source.remembered.texts_carried():
        print(f"Whoever gets this file can read, beside its chat template: {'; '.join(carried)}.")
    if wide := report["unquantized_tensors"]:
        print(f"Left in 16 bits, as their width is not a multiple of 32: {len(wide)} tensor(s), such as {wide[0]}")
    notice(f"For Ollama: {ollama_command(output.path)}")
    notice(f"For llama.cpp: {llama_server_command(output.path)}")
    notice(f"Next: {command_line('generate', f'model={output.path}')}")
    return report
