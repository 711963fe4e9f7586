"""The steps of `quantize`."""

import collections
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lowprec.compression.quality import compare
from lowprec.compression.quantizer import QuantizerConfig, peak_memory, quantized_weights
from lowprec.compression.windows import calibration_windows, measuring_windows, overlap
from lowprec.config.common import RecipeConfig, command_line
from lowprec.config.output import Output, check_output
from lowprec.config.schema import setting
from lowprec.data import DatasetConfig, Examples
from lowprec.data.load import load_examples
from lowprec.decoding.backends import load_for_decoding
from lowprec.errors import ConfigError
from lowprec.export.files import announce_file, check_exportable, write_gguf, write_modelfile
from lowprec.models import open_model
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.quant import Blocks
from lowprec.scoring.scorer import ScoringConfig
from lowprec.scoring.scores import format_score
from lowprec.training_info.history import seen_by, trained_and_held_out
from lowprec.training_info.info import TrainingInfo
from lowprec.training_info.inheritance import inherit_settings


@dataclass
class QuantizeConfig(ScoringConfig, RecipeConfig):
    """The keys of `quantize`."""

    quantizer: QuantizerConfig = field(default_factory=QuantizerConfig)
    calibration: DatasetConfig | None = setting(None, "Data on which GPTQ is fitted")
    dataset_val: DatasetConfig | None = setting(None, "Data on which the result is measured")
    system: str | None = setting(None, "A system prompt for the Modelfile", verbatim=True)
    as_trained: bool = setting(True, "Ask a fine-tune as it was trained")


class Quantization:
    """Writes a model as a GGUF file, and measures what that cost. `Quantization.Config` has the keys."""

    Config: TypeAlias = QuantizeConfig

    def __init__(self, cfg: QuantizeConfig, source: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg)
        check_exportable(source, cfg.system)
        cfg.quantizer.check(source)
        self.cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        self._settle_training_info()
        self._prepare_data()
        self._began = time.perf_counter()

    def _settle_training_info(self) -> None:
        """The file is asked as it is scored here."""
        cfg, source = self.cfg, self.source
        info = seen_by(source.training_info, source.tokenizer, source.context_length)
        self._info = info if cfg.as_trained else TrainingInfo()
        if not cfg.as_trained:
            info = TrainingInfo(labels=info.labels, run=info.run)
        source.training_info = info if cfg.system is None else replace(info, system=cfg.system or None)

    def _prepare_data(self) -> None:
        """Tokenize the text to calibrate on, to measure on and to score on."""
        cfg, source, info = self.cfg, self.source, self._info
        scoring = cfg.with_trained_metric(info)
        calibration = cfg.calibration and inherit_settings(cfg.calibration, info.section())
        measured = cfg.dataset_val and inherit_settings(cfg.dataset_val, info.section())

        trained, scored = None, None
        calibrates_as_trained = calibration is None and cfg.quantizer.calibrates
        if calibrates_as_trained or (scoring.metric and measured is None):
            trained, scored = trained_and_held_out(info, source.tokenizer, source.context_length)
        if scoring.metric and measured:
            scored = self._examples_to_score(measured)
        if scoring.metric and not cfg.metric and (scored is None or None in scored.cases()):
            notice("There are no held-out answers to score. dataset_val.source=FILE gives some.")
            scoring = ScoringConfig()
        if trained and calibrates_as_trained:
            notice("Calibrating on the data that the model was trained on.")
        self._calibration = calibration_windows(source, trained if calibrates_as_trained else calibration)
        self._held_out = measuring_windows(source, measured)
        self._check_windows()
        self._scorer = scoring.scorer(source, scored, cfg.seed, cfg.as_trained)

    def _examples_to_score(self, dataset: DatasetConfig) -> Examples:
        return load_examples(
            dataset,
            self.source.tokenizer,
            self.source.context_length,
            keep_template=True,
            keep_cases=True,
            labels=self._info.labels,
            **self.cfg.schemas(self._info),
        )

    def _check_windows(self) -> None:
        self.source.check_tokens(self._held_out, "The text to measure on")
        if self._calibration is None:
            return
        self.source.check_tokens(self._calibration, "The calibration text")
        if not self.cfg.quantizer.calibrates:
            notice("rtn takes no calibration text, so it is not used. quantizer.method=gptq would use it.")
        elif overlap(self._calibration, self._held_out):
            raise ConfigError("dataset_val is the calibration text, which would flatter the result. Give other text.")

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints."""
        quantizing = peak_memory(self.source, self.cfg.quantizer, self._calibration, self.dtype)
        scoring = self.source.inference_bytes(self.dtype, self._scorer.cached_tokens) if self._scorer else 0
        return {"parameters": self.source.parameter_count, "peak_memory_bytes": max(quantizing, scoring)}

    def score_original(self) -> dict[str, Any]:
        """The scores before quantizing, if there is a metric."""
        if self._scorer is None:
            return {}
        summary = self._scorer.score(load_for_decoding(self.source, self.device, self.dtype)).summary()
        return {"initial_scores": summary["scores"], "initial_intervals": summary["intervals"]}

    def quantize(self) -> Iterable[tuple[str, Tensor | Blocks]]:
        """Each weight by its name. Some are rounded only as they are asked for."""
        quantizer = self.cfg.quantizer
        target = quantizer.chosen_format or quantizer.max_size
        notice(f"Quantizing {self.cfg.model} to {target} with {quantizer.chosen_method}.")
        return quantized_weights(self.source, quantizer, self._calibration, self.device, self.dtype, self.cfg.seed)

    def save(self, weights: Iterable[tuple[str, Tensor | Blocks]], output: Output) -> dict[str, Any]:
        """Write model.gguf and its Modelfile, and give the file's sizes."""
        format = self.cfg.quantizer.chosen_format
        output.keep_private()
        self.source.training_info.run.save(output.path)
        sizes = write_gguf(output.path / "model.gguf", self.source, weights, format)
        write_modelfile(output.path, self.source)
        return {"format": format or "mixed", "method": self.cfg.quantizer.chosen_method} | sizes

    def measure(self, output: Output) -> dict[str, Any]:
        """How far the saved file is from the original, and its scores."""
        written = open_model(str(output.path / "model.gguf"))
        report: dict[str, Any] = dict(compare(self.source, written, self._held_out, self.device))
        if self.cfg.quantizer.chosen_format is None:
            report["formats"] = written.stored_formats
        if self._scorer:
            report |= self._scorer.score(load_for_decoding(written, self.device, self.dtype), output.path).summary()
        return report | {"seconds": time.perf_counter() - self._began}

    def print_summary(self, report: dict[str, Any], output: Output) -> None:
        size = f"{report['bytes'] / 1e6:.1f} MB, {report['bits_per_weight']:.2f} bits per weight"
        print(f"{output.path / 'model.gguf'}: {size}")
        distance = f"KL divergence {report['kl_divergence']:.4f}, same top token {report['top1_agreement']:.1%}"
        print(f"Against the original on {report['measured_tokens']:,} tokens: {distance}")
        if counts := collections.Counter(report.get("formats", {}).values()):
            print("Matrices:", ", ".join(f"{count} in {name}" for name, count in counts.most_common()))
        for name, score in report.get("scores", {}).items():
            change = f"{format_score(report['initial_scores'][name])} before, {format_score(score)} after"
            print(f"{name} on {report['scored_examples']:,} held-out examples: {change}")
        if "baselines" in report:
            print(f"Always giving the majority label scores {format_score(report['baselines']['majority'])}.")
        if wide := report["unquantized_tensors"]:
            print(f"Left in 16 bits, as their width is not a multiple of 32: {len(wide)} tensor(s), such as {wide[0]}")
        announce_file(output.path, self.source)
        notice(f"Next: {command_line('generate', f'model={output.path}')}")
