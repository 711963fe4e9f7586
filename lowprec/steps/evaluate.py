"""The steps of `evaluate`."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from lowprec.config.common import RecipeConfig, command_line
from lowprec.config.output import JOURNAL, Output, check_output
from lowprec.config.schema import setting
from lowprec.data import DatasetConfig, Examples
from lowprec.data.load import load_examples
from lowprec.data.questions import Seen
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.encoder import EncoderModel, require_head
from lowprec.errors import ConfigError
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.predicting.journal import Journal, run_identity
from lowprec.scoring.baselines import with_tfidf_baseline
from lowprec.scoring.report import write_scores
from lowprec.scoring.scorer import ScoringConfig
from lowprec.scoring.scores import Scores
from lowprec.steps.search import search_pairs, untuned_model
from lowprec.training.evaluation import evaluate
from lowprec.training_info.history import examples_of_run, new_questions, seen_by, trained_and_held_out
from lowprec.training_info.info import TrainingInfo
from lowprec.training_info.inheritance import inherit_settings

BUNDLED_DATA = "sample_val"


@dataclass
class EvaluateConfig(ScoringConfig, RecipeConfig):
    """The keys of `evaluate`."""

    dataset: DatasetConfig = field(default_factory=lambda: DatasetConfig(BUNDLED_DATA))
    reference: str | None = setting(None, "A model to compare with", common=True)
    as_trained: bool = setting(True, "Ask a fine-tune as it was trained")
    share_prefixes: bool = setting(True, "Compute once the tokens with which several examples begin")
    resume_from_checkpoint: bool = setting(False, "Continue the interrupted run in output_dir")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume_from_checkpoint and self.output_dir is None:
            raise ConfigError("resume_from_checkpoint needs the output_dir of the run to continue.")


class Evaluation:
    """Measures a model's loss and scores, beside any reference model's. `Evaluation.Config` has the keys."""

    Config: TypeAlias = EvaluateConfig

    @staticmethod
    def of(cfg: EvaluateConfig, source: Any, device: torch.device, dtype: torch.dtype) -> "Evaluation":
        """The one for that kind of model."""
        return (SearchEvaluation if source.kind == "encoder" and not source.head else _BY_KIND[source.kind])(
            cfg, source, device, dtype
        )

    def __init__(self, cfg: EvaluateConfig, source: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg, cfg.resume_from_checkpoint)
        self.cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        self.reference = self._open_reference()
        self.models = [source, self.reference] if self.reference else [source]
        self._info = source.training_info if cfg.as_trained else TrainingInfo()
        scoring = cfg.with_trained_metric(self._info)
        self._examples = self._load_examples(keep_cases=bool(scoring.metric))
        if not cfg.metric and scoring.metric and None in self._examples.cases():
            notice("This data is plain text, so it has no answers to score.")
            scoring = ScoringConfig()
        source.check_tokens((example.input_ids for example in self._examples), "The data")
        self._scorer = scoring.scorer(source, self._examples, cfg.seed, cfg.as_trained)
        self.is_scored = self._scorer is not None
        self._scores: list[Scores] = []  # of each of `models`
        self._losses: dict[str, Any] = {}

    def _open_reference(self) -> ModelSource | None:
        if (name := self.cfg.reference) is None:
            return None
        reference = open_model(name, None, self.cfg.trust_remote_code)
        reference.require_causal("the reference of a causal one")
        if not self.source.shares_vocabulary(reference):
            raise ConfigError(f"reference={name} has another vocabulary than the model. Compare like with like.")
        return reference

    def _load_examples(self, keep_cases: bool) -> Examples:
        cfg, source, info = self.cfg, self.source, self._info
        context = min((each.context_length for each in self.models if each.context_length), default=None)
        if info.metric and not cfg.metric and cfg.dataset == DatasetConfig(BUNDLED_DATA):
            _, held_out = trained_and_held_out(info, source.tokenizer, context)
            if held_out is None:
                raise ConfigError("This model was trained for a task of its own. Give its test data as dataset.source.")
            notice("Measuring on the rows that training held out. dataset.source=FILE gives others.")
            return held_out
        dataset = inherit_settings(cfg.dataset, info.section())
        examples = load_examples(
            dataset,
            source.tokenizer,
            context,
            keep_template=bool(source.tokenizer.chat_template),  # a base model is lent one
            keep_cases=keep_cases,
            labels=info.labels,
            **cfg.schemas(info),
        )
        source.training_info = seen_by(source.training_info, source.tokenizer, context, dataset)
        return examples

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints."""
        tokens = self._scorer.cached_tokens if self._scorer else int(self._examples.lengths.max())
        reference = self.reference.parameter_count * self.dtype.itemsize if self.reference else 0
        memory = self.source.inference_bytes(self.dtype, tokens) + reference
        return {"parameters": self.source.parameter_count, "peak_memory_bytes": memory}

    def score(self, output: Output) -> dict[str, Any]:
        """Have each model answer, write the answers, and give their scores. With no metric there are none."""
        report: dict[str, Any] = {}
        if self._scorer is None:
            return report
        identity = run_identity(self.cfg, self.models, self._examples.fingerprint)
        self._scorer.journal = Journal(output.path / JOURNAL, identity)
        for prefix, source in zip(("", "reference_"), self.models, strict=False):
            backend = load_for_decoding(source, self.device, self.dtype)
            self._scores.append(self._scorer.score(backend, output.path, f"{prefix}predictions.jsonl"))
            if self._scores[-1].labels and not prefix:
                trained, _ = trained_and_held_out(self._info, source.tokenizer, source.context_length)
                self._scores[-1] = with_tfidf_baseline(self._scores[-1], trained)
            report |= {prefix + key: value for key, value in self._scores[-1].summary().items()}
            del backend  # before the next model loads
        return report

    def measure_loss(self) -> dict[str, Any]:
        """The loss on the examples that the model has not learned, and its distance from any reference."""
        seen = self.source.training_info.run.seen or Seen()
        new, learned = new_questions(self._examples, seen), self._examples.new_and_learned(seen)[1]
        model = load_model(self.source, self.device, self.dtype)
        reference = self.reference and load_model(self.reference, self.device, self.dtype)
        self._losses = dict(evaluate(model, new, reference, self.cfg.share_prefixes))
        if learned:
            apart = self._losses if new is self._examples else evaluate(model, learned, None, self.cfg.share_prefixes)
            self._losses |= {"repeated_examples": len(learned), "repeated_loss": apart["loss"]}
        return self._losses

    def save(self, report: dict[str, Any], output: Output) -> None:
        """Write report.json and, with scores, report.html."""
        if self._scores:
            write_scores(output, report, *self._scores)
        output.write_report(report)
        if self.is_scored:
            (output.path / JOURNAL).unlink(missing_ok=True)

    def print_summary(self, output: Output) -> None:
        for name, value in self._losses.items():
            print(f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}")
        for title, scores in zip(("score", "reference's score"), self._scores, strict=False):
            print(f"{title}: {scores}")
            if confidence := scores.describe_confidence():
                print(confidence)
        if self._scores:
            notice(f"The scores and the wrong answers: {output.path / 'report.html'}")
        adapter = [f"adapter={self.cfg.adapter}"] if self.cfg.adapter else []
        notice(f"Next: {command_line(self._next_recipe(), f'model={self.cfg.model}', *adapter)}")

    def _next_recipe(self) -> str:
        return "generate"


class ClassifierEvaluation(Evaluation):
    """Of an encoder. Any reference is another classifier, which reads the data with its own tokenizer."""

    def __init__(self, cfg: EvaluateConfig, source: Any, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg, cfg.resume_from_checkpoint)
        self.cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        self.models = [source, open_model(cfg.reference)] if cfg.reference else [source]
        if self.models[-1].kind != source.kind:
            raise ConfigError(f"reference={cfg.reference} is not an encoder, as the model is. Compare like with like.")
        self._scoring = cfg.with_trained_metric(source.training_info, quietly=True)
        self._scorers = [self._scorer_of(each) for each in self.models]
        self.is_scored, self._scores, self._losses = True, [], {}

    def _scorer_of(self, source: Any) -> Any:
        require_head(source)
        cfg, info = self.cfg, source.training_info
        if cfg.dataset == DatasetConfig(BUNDLED_DATA):
            examples = examples_of_run(self.source.training_info, source.tokenizer, source.context_length)
            if examples is None:
                raise ConfigError("This model was trained for a task of its own. Give its test data as dataset.source.")
        else:
            dataset = inherit_settings(cfg.dataset, info.section(), "labels") if cfg.as_trained else cfg.dataset
            examples = load_examples(
                dataset, source.tokenizer, source.context_length, form="labels", labels=info.labels
            )
        return self._scoring.scorer(source, examples, cfg.seed)

    def facts(self) -> dict[str, Any]:
        memory = max(each.inference_bytes(self.dtype, 0) for each in self.models)
        return {"parameters": self.source.parameter_count, "peak_memory_bytes": memory}

    def score(self, output: Output) -> dict[str, Any]:
        report: dict[str, Any] = {}
        trained, _ = trained_and_held_out(self.source.training_info, self.source.tokenizer, None, "labels")
        models: list[Any] = self.models
        for prefix, source, scorer in zip(("", "reference_"), models, self._scorers, strict=False):
            scores = scorer.score(EncoderModel(source), output.path, f"{prefix}predictions.jsonl")
            self._scores.append(scores if prefix else with_tfidf_baseline(scores, trained))
            report |= {prefix + key: value for key, value in self._scores[-1].summary().items()}
        return report

    def measure_loss(self) -> dict[str, Any]:
        """The cross-entropy of the calibrated probabilities."""
        self._losses = {"loss": self._scores[0].label_loss()}
        return self._losses


class SearchEvaluation(Evaluation):
    """Of an embedder. Its reference is by default the model that its run began with."""

    def __init__(self, cfg: EvaluateConfig, source: Any, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg, cfg.resume_from_checkpoint)
        self.cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        info = source.training_info if cfg.as_trained else TrainingInfo()
        reference = open_model(cfg.reference) if cfg.reference else untuned_model(info)
        if reference and reference.kind != source.kind:
            raise ConfigError(f"reference={cfg.reference} is not an encoder, as the model is. Compare like with like.")
        self.models = [source, reference] if reference else [source]
        section = None if cfg.dataset == DatasetConfig(BUNDLED_DATA) else cfg.dataset
        self._scorers: list[Any] = []
        for each in self.models:
            if (pairs := search_pairs(section, info, each)) is None:
                raise ConfigError("An embedder is scored on queries and their documents. Give them as dataset.source.")
            each.training_info = source.training_info  # so that both leave out the queries that this one learned
            self._scorers.append(cfg.scorer(each, pairs, cfg.seed))
        self.is_scored, self._scores, self._losses = True, [], {}

    def facts(self) -> dict[str, Any]:
        memory = max(each.inference_bytes(self.dtype, 0) for each in self.models)
        return {"parameters": self.source.parameter_count, "peak_memory_bytes": memory}

    def score(self, output: Output) -> dict[str, Any]:
        report: dict[str, Any] = {}
        models: list[Any] = self.models
        for prefix, source, scorer in zip(("", "reference_"), models, self._scorers, strict=False):
            self._scores.append(scorer.score(EncoderModel(source), output.path, f"{prefix}predictions.jsonl"))
            report |= {prefix + key: value for key, value in self._scores[-1].summary().items()}
        return report

    def measure_loss(self) -> dict[str, Any]:
        """A contrastive loss depends on the batch, so there is none."""
        return {}

    def _next_recipe(self) -> str:
        return "serve"


_BY_KIND: dict[str, type[Evaluation]] = {"causal_lm": Evaluation, "encoder": ClassifierEvaluation}
