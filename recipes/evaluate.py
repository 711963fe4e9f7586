"""Measure a model's loss on a dataset and, if asked, how often it is right and how far it is from a second model."""

from dataclasses import dataclass, field
from typing import Any

from lowprec import ConfigError, get_device, get_dtype
from lowprec.config import RecipeConfig, announce, check_output, command_line, open_output
from lowprec.data import (
    DatasetConfig,
    Examples,
    Remembered,
    Seen,
    inherit_settings,
    load_examples,
    new_questions,
    remembered_examples,
    seen_by,
)
from lowprec.models import ModelSource, load_for_decoding, load_model, open_model
from lowprec.notices import notice
from lowprec.scoring import Scorer, ScoringConfig
from lowprec.training import evaluate, write_scores

BUNDLED_DATA = "sample_val"


@dataclass
class Config(ScoringConfig, RecipeConfig):
    dataset: DatasetConfig = field(default_factory=lambda: DatasetConfig(BUNDLED_DATA))
    reference: str | None = None
    as_trained: bool = True
    share_prefixes: bool = field(default=True, kw_only=True)


def examples_to_measure(cfg: Config, source: ModelSource, context: int | None, is_scored: bool) -> Examples:
    dataset, remembered = cfg.dataset, source.remembered
    if cfg.as_trained and remembered.metric and not cfg.metric and dataset == DatasetConfig(BUNDLED_DATA):
        if (held_out := remembered_examples(remembered, source.tokenizer, context)[1]) is None:
            raise ConfigError("This model was trained for a task of its own. Give its test data as dataset.source.")
        notice("Measuring on the rows that training held out. dataset.source=FILE gives others.")
        return held_out
    if cfg.as_trained:
        dataset = inherit_settings(dataset, remembered.section())
    labels = remembered.labels if cfg.as_trained else None
    schemas = cfg.schemas(remembered if cfg.as_trained else Remembered())
    has_template = bool(source.tokenizer.chat_template)  # a base model is lent one
    examples = load_examples(
        dataset, source.tokenizer, context, keep_template=has_template, keep_cases=is_scored, labels=labels, **schemas
    )
    source.remembered = seen_by(remembered, source.tokenizer, context, dataset)
    return examples


def prepare(cfg: Config) -> tuple[list[ModelSource], Examples, Scorer | None]:
    """Make every check that needs no weights. The sources are the model and then any reference."""
    check_output(cfg)
    sources = [source := open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)]
    if cfg.reference is not None:
        sources.append(reference := open_model(cfg.reference, None, cfg.trust_remote_code))
        if not source.shares_vocabulary(reference):
            raise ConfigError(
                f"reference={cfg.reference} has another vocabulary than the model. Compare like with like."
            )
    context = min((each.context_length for each in sources if each.context_length), default=None)
    scoring = cfg.or_remembered(source.remembered if cfg.as_trained else Remembered())
    examples = examples_to_measure(cfg, source, context, is_scored=bool(scoring.metric))
    if not cfg.metric and scoring.metric and None in examples.cases():
        notice("This data is plain text, so it has no answers to score.")
        scoring = ScoringConfig()
    source.check_tokens((example.input_ids for example in examples), "The data")
    return sources, examples, scoring.scorer(source, examples, cfg.seed, cfg.as_trained)


def check(cfg: Config) -> dict[str, Any]:
    dtype = get_dtype(cfg.dtype, get_device(cfg.device))
    sources, examples, scorer = prepare(cfg)
    others = sum(each.parameter_count * dtype.itemsize for each in sources[1:])
    memory = sources[0].inference_bytes(dtype, scorer.cached_tokens if scorer else int(examples.lengths.max())) + others
    return {"parameters": sources[0].parameter_count, "peak_memory_bytes": memory}


def main(cfg: Config) -> dict[str, Any]:
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    announce(device, dtype)
    sources, examples, scorer = prepare(cfg)
    seen = sources[0].remembered.run.seen or Seen()
    new, learned = new_questions(examples, seen), examples.new_and_learned(seen)[1]

    with open_output(cfg, "evaluate", optional=scorer is None, models=sources) as output:
        scores = []
        if scorer:
            for source, name in zip(sources, ("predictions.jsonl", "reference_predictions.jsonl"), strict=False):
                scores.append(scorer.score(load_for_decoding(source, device, dtype), output.path, name))
        model, *reference = (load_model(source, device, dtype) for source in sources)
        measured = dict(evaluate(model, new, reference[0] if reference else None, cfg.share_prefixes))
        if learned:
            apart = measured if new is examples else evaluate(model, learned, None, cfg.share_prefixes)
            measured |= {"repeated_examples": len(learned), "repeated_loss": apart["loss"]}
        report = dict(measured)
        for prefix, each in zip(("", "reference_"), scores, strict=False):
            report |= {prefix + key: value for key, value in each.summary().items()}
        if scores:
            write_scores(output, report, scores[0])
        output.write_report(report)

    for name, value in measured.items():
        print(f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}")
    for title, each in zip(("score", "reference's score"), scores, strict=False):
        print(f"{title}: {each}")
    if scores:
        notice(f"Each label and the wrong answers: {output.path / 'report.html'}")
    notice(
        f"Next: {command_line('generate', f'model={cfg.model}', *([f'adapter={cfg.adapter}'] if cfg.adapter else []))}"
    )
    return report
