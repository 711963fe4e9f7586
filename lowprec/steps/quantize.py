"""The steps of `quantize`."""

import collections
import math
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lowprec.compression.budget import parse_size
from lowprec.compression.quality import compare
from lowprec.compression.quantizer import QuantizerConfig, peak_memory, quantized_weights
from lowprec.compression.windows import calibration_windows, measuring_windows, overlap
from lowprec.config.common import RecipeConfig, command_line
from lowprec.config.output import Output, check_output
from lowprec.config.schema import setting
from lowprec.data import DatasetConfig, Examples
from lowprec.data.load import load_examples
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.encoder import EncoderModel, head_outputs
from lowprec.encoders.gguf_file import write_encoder
from lowprec.encoders.modules import to_metadata
from lowprec.errors import ConfigError
from lowprec.export.card import write_card
from lowprec.export.files import announce_file, check_exportable, write_gguf, write_modelfile
from lowprec.labels.fitting import unit
from lowprec.models import open_model
from lowprec.models.encoder_source import EncoderGguf
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.quant import Blocks
from lowprec.scoring.scorer import ScoringConfig
from lowprec.scoring.scores import Scores, format_score
from lowprec.steps.search import search_pairs, untuned_model
from lowprec.storage import whole_file
from lowprec.training_info.history import examples_of_run, seen_by, trained_and_held_out
from lowprec.training_info.info import GGUF_KEY, TrainingInfo
from lowprec.training_info.inheritance import inherit_settings


@dataclass
class QuantizeConfig(ScoringConfig, RecipeConfig):
    """The keys of `quantize`."""

    quantizer: QuantizerConfig = field(default_factory=QuantizerConfig)
    calibration: DatasetConfig | None = setting(None, "Data on which GPTQ is fitted")
    dataset_val: DatasetConfig | None = setting(None, "Data on which the result is measured")
    system: str | None = setting(None, "A system prompt for the Modelfile", verbatim=True)
    as_trained: bool = setting(True, "Ask a fine-tune as it was trained")


def _print_scores(report: dict[str, Any]) -> None:
    for name, score in report.get("scores", {}).items():
        change = f"{format_score(report['initial_scores'][name])} before, {format_score(score)} after"
        count = report["scored_examples"]
        which = "examples that it was trained on" if report.get("repeated_examples") == count else "held-out examples"
        print(f"{name} on {count:,} {which}: {change}")
    if "baselines" in report:
        print(f"Always giving the majority label scores {format_score(report['baselines']['majority'])}.")


class Quantization:
    """Writes a model as a GGUF file, and measures what that cost. `Quantization.Config` has the keys."""

    Config: TypeAlias = QuantizeConfig

    @staticmethod
    def of(cfg: QuantizeConfig, source: Any, device: torch.device, dtype: torch.dtype) -> "Quantization":
        """The one for that kind of model."""
        return _BY_KIND[source.kind](cfg, source, device, dtype)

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

    def write_report(self, report: dict[str, Any], output: Output) -> None:
        """Write report.json and the model card."""
        write_card(output.path, self.source, report)
        output.write_report(report)

    def print_summary(self, report: dict[str, Any], output: Output) -> None:
        size = f"{report['bytes'] / 1e6:.1f} MB, {report['bits_per_weight']:.2f} bits per weight"
        print(f"{output.path / 'model.gguf'}: {size}")
        distance = f"KL divergence {report['kl_divergence']:.4f}, same top token {report['top1_agreement']:.1%}"
        print(f"Against the original on {report['measured_tokens']:,} tokens: {distance}")
        if counts := collections.Counter(report.get("formats", {}).values()):
            print("Matrices:", ", ".join(f"{count} in {name}" for name, count in counts.most_common()))
        _print_scores(report)
        if wide := report["unquantized_tensors"]:
            print(f"Left in 16 bits, as their width is not a multiple of 32: {len(wide)} tensor(s), such as {wide[0]}")
        announce_file(output.path, self.source)
        notice(f"Next: {command_line('generate', f'model={output.path}')}")


class EncoderQuantization(Quantization):
    """An encoder is rounded to nearest, and measured by its embeddings and its labels."""

    _FORMATS = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")  # among which max_size chooses, the largest first
    _MOST_COMPARED = 2000  # texts

    def __init__(self, cfg: QuantizeConfig, source: Any, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg)
        self.cfg, self.source, self.device, self.dtype = cfg, source.whole, torch.device("cpu"), dtype
        if cfg.quantizer.method not in (None, "rtn"):
            raise ConfigError(f"An encoder is rounded to nearest. Remove quantizer.method={cfg.quantizer.method}.")
        for key in ("calibration", "system"):
            if getattr(cfg, key):
                notice(f"{key} is not used, as {source.name} is an encoder.")
        self._encoder, self._began = source, time.perf_counter()
        info = source.training_info if cfg.as_trained else TrainingInfo()
        self._is_search = not source.head and bool(info.metric or cfg.metric)
        if self._is_search and (pairs := search_pairs(cfg.dataset_val, info, source)):
            self._scorer = cfg.scorer(source, pairs, cfg.seed)
            return
        self._is_search = False
        self._scorer, self._texts = None, self._texts_to_measure()
        if source.head and self._texts.answers.has_any:
            self._scorer = cfg.with_trained_metric(source.training_info, quietly=True).scorer(
                source, self._texts, cfg.seed
            )
        elif cfg.metric:
            raise ConfigError(
                "metric needs labelled texts, or queries with their documents. Set dataset_val.source, or remove it."
            )

    def _texts_to_measure(self) -> Any:
        source, info = self._encoder, self.source.training_info
        form = "labels" if source.head else "texts"
        if section := self.cfg.dataset_val:
            dataset = inherit_settings(section, info.section(), form) if self.cfg.as_trained else section
            return load_examples(dataset, source.tokenizer, source.context_length, form=form, labels=info.labels)
        if source.head and (examples := examples_of_run(info, source.tokenizer, source.context_length)):
            return examples.subset(range(0, len(examples), -(-len(examples) // self._MOST_COMPARED)))
        return load_examples(DatasetConfig("sample_task"), source.tokenizer, source.context_length, form="texts")

    def facts(self) -> dict[str, Any]:
        source = self.source
        return {"parameters": source.parameter_count, "peak_memory_bytes": source.inference_bytes(self.dtype, 0)}

    def _run(self, source: Any) -> tuple[np.ndarray, Scores | None]:
        scorer: Any = self._scorer
        texts = [row.encoded for row in (scorer.texts if self._is_search else self._texts.rows)]
        embeddings = EncoderModel(source).embed_tokens(texts)
        if self._is_search:
            return embeddings, scorer.judge_embeddings(embeddings)
        return embeddings, scorer and scorer.judge_outputs(head_outputs(source.head, embeddings, texts))

    def score_original(self) -> dict[str, Any]:
        self._original, self._original_scores = self._run(self._encoder)
        if self._original_scores is None:
            return {}
        summary = self._original_scores.summary()
        return {"initial_scores": summary["scores"], "initial_intervals": summary["intervals"]} | self._untuned_scores()

    def _untuned_scores(self) -> dict[str, Any]:
        info = self._encoder.training_info
        if not (self._is_search and self.cfg.as_trained and (untuned := untuned_model(info))):
            return {}
        untuned.training_info = info  # so that it leaves out the same queries
        scorer: Any = self.cfg.scorer(untuned, search_pairs(self.cfg.dataset_val, info, untuned), self.cfg.seed)
        summary = scorer.score(EncoderModel(untuned)).summary()
        return {"reference_scores": summary["scores"], "reference_intervals": summary["intervals"]}

    def quantize(self) -> Any:
        """The weights with all that goes beside them. They are rounded as they are saved."""
        source, quantizer = self._encoder, self.cfg.quantizer
        notice(f"Quantizing {self.cfg.model} to {quantizer.chosen_format or quantizer.max_size} with rtn.")
        metadata = to_metadata(source.tokenizer, source.head) | {GGUF_KEY: source.training_info.to_json()}
        return replace(source.encoder_weights(), metadata=metadata)

    def save(self, weights: Any, output: Output) -> dict[str, Any]:
        quantizer, path = self.cfg.quantizer, output.path / "model.gguf"
        most = parse_size(quantizer.max_size) if quantizer.max_size else math.inf
        for format in self._FORMATS if quantizer.max_size else [quantizer.format]:
            self._llama_cpp_lacks = write_encoder(path, weights.quantized(format))
            if (size := path.stat().st_size) <= most:
                output.keep_private()
                self.source.training_info.run.save(output.path)
                if not (self._llama_cpp_lacks or self._encoder.head):
                    with whole_file(output.path / "Modelfile") as file:
                        file.write(b"FROM ./model.gguf\n")
                bits = 8 * size / self.source.parameter_count
                return {"format": format, "method": "rtn", "bytes": size, "bits_per_weight": bits}
        path.unlink()
        raise ConfigError(f"The smallest file of this encoder has {size / 1e6:.1f} MB. Raise quantizer.max_size.")

    def measure(self, output: Output) -> dict[str, Any]:
        path = output.path / "model.gguf"
        embeddings, scores = self._run(EncoderGguf(str(path), path))
        cosines = (unit(embeddings) * unit(self._original)).sum(1)
        report: dict[str, Any] = {"measured_texts": len(cosines), "cosine_similarity": float(cosines.mean())}
        if scores and self._original_scores:
            pairs = zip(scores.predictions, self._original_scores.predictions, strict=True)
            report["top1_agreement"] = statistics.fmean(
                ours.answer.text == theirs.answer.text for ours, theirs in pairs
            )
            scores.write_predictions(output.path)
            report |= scores.summary()
        return report | {"seconds": time.perf_counter() - self._began}

    def print_summary(self, report: dict[str, Any], output: Output) -> None:
        path = output.path / "model.gguf"
        print(f"{path}: {report['bytes'] / 1e6:.1f} MB, {report['bits_per_weight']:.2f} bits per weight")
        same = f", same answer {report['top1_agreement']:.1%}" if "top1_agreement" in report else ""
        cosine = f"cosine similarity {report['cosine_similarity']:.4f}"
        print(f"Against the original on {report['measured_texts']:,} texts: {cosine}{same}")
        if report.get("repeated_examples") != report.get("scored_examples"):  # else it shows only what was memorized
            _print_scores(report)
        if untuned := report.get("reference_scores"):
            print("Untuned:", ", ".join(f"{name} {format_score(score)}" for name, score in untuned.items()))
        if carried := self.source.training_info.texts_carried():
            print(f"Whoever gets this file can read: {'; '.join(carried)}.")
        if self._llama_cpp_lacks:
            notice(f"llama.cpp cannot give this model's embeddings, as it lacks {self._llama_cpp_lacks}.")
        elif self._encoder.head:
            notice("llama.cpp and Ollama give this file's embeddings, and not its labels. For those, use lowprec.")
        notice(f"Next: {command_line('generate' if self._encoder.head else 'serve', f'model={output.path}')}")


_BY_KIND: dict[str, type[Quantization]] = {"causal_lm": Quantization, "encoder": EncoderQuantization}
