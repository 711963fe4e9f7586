"""A fine-tune's data: read as the starting model's was, checked, split, and noted for the result to remember."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

from lowprec.data import DatasetConfig, Examples, Remembered, inherit_settings, load_examples, seen_by
from lowprec.data.answer_defaults import CONSTRAINTS
from lowprec.data.template import input_frame
from lowprec.decoding import Generation
from lowprec.errors import ConfigError
from lowprec.models import ModelSource
from lowprec.training.identity import first_day, split_examples
from lowprec.training.objectives.table import section_that_is_on
from lowprec.training.settings import TrainingConfig

USUAL_VAL_FRACTION = 0.1


@dataclass
class FinetuneConfig(TrainingConfig):
    """The keys of `finetune`."""

    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    dataset_val: DatasetConfig | None = None
    val_fraction: float | None = 0.0  # None: a tenth, unless there is a dataset_val
    as_trained: bool = True


@dataclass(frozen=True)
class TrainingData:
    """What `Run` trains on."""

    examples: Examples
    validation: Examples | None
    remembered: Remembered  # how the result is to be asked


def _val_fraction(cfg: FinetuneConfig) -> float:
    if cfg.dataset_val and cfg.val_fraction:
        raise ConfigError("dataset_val and val_fraction are both set. Choose one.")
    if cfg.dataset_val and cfg.dataset_val.source == DatasetConfig.source != cfg.dataset.source:
        raise ConfigError("dataset_val has no source of its own. Set dataset_val.source, or use val_fraction.")
    if cfg.val_fraction is None:
        return 0.0 if cfg.dataset_val else USUAL_VAL_FRACTION
    return cfg.val_fraction


def _own_answer_keys(cfg: FinetuneConfig) -> dict[str, Any]:
    """Those by which the run scores its answers, and the constraint under which its objective samples them."""
    keys = cfg.generation.plain_keys() if cfg.generation else {}
    section = section_that_is_on(cfg)
    sampled = getattr(getattr(cfg, section), "generation", None) if section else None
    if isinstance(sampled, Generation) and keys.keys().isdisjoint(CONSTRAINTS):
        keys |= {key: value for key, value in sampled.plain_keys().items() if key in CONSTRAINTS}
    return keys


def _inherited_answer_keys(earlier: Remembered, examples: Examples, labels: list[str] | None) -> dict[str, Any]:
    """The starting model's, without a constraint or a length that the new answers do not fit."""
    keys, answers = dict(earlier.generation), examples.answers
    if answers.has_any:
        choices = keys.get("choices")
        if choices != ["any"] and not (labels and isinstance(choices, list) and set(labels) <= set(choices)):
            keys.pop("choices", None)
        if answers.schema is None:
            keys.pop("json_schema", None)
        if keys.get("max_new_tokens", 0) < examples.trained.max():
            keys.pop("max_new_tokens", None)
    return keys


def _with_earlier_columns(remembered: Remembered, earlier: Remembered, dataset: DatasetConfig, form: str) -> Remembered:
    """The first run's files stay readable: pairs and prompts name no output, and a frame no column."""
    columns, templates = dict(remembered.column_map), dict(remembered.template)
    if dataset.frame and dataset.frame == input_frame(earlier.template.get("input")):
        templates["input"] = earlier.template["input"]
    if form != "examples":
        named = {*columns, *templates}
        is_open = named.isdisjoint(("messages", "text"))
        kept = {"input", "output"} - named if is_open else set()
        columns |= {role: column for role, column in earlier.column_map.items() if role in kept}
        templates |= {role: text for role, text in earlier.template.items() if role in kept and role == "output"}
    return dataclasses.replace(remembered, column_map=columns, template=templates)


def _with_answers(
    remembered: Remembered, earlier: Remembered, own: dict[str, Any], examples: Examples, form: str
) -> Remembered:
    """With what the result is to know of its answers: their labels, their length and their constraint."""
    answers = examples.answers
    labels = answers.labels_after(earlier.labels) if answers.has_any else earlier.labels
    if own.get("choices") == ["labels"]:  # then the user says that they are
        labels = labels or answers.choices
    inherited = _inherited_answer_keys(earlier, examples, labels)
    # A reward may want other text around a label, so only learning the labels themselves holds a model to them.
    if labels and (form == "examples" or earlier.generation.get("choices") == ["labels"]):
        inherited = {"choices": ["labels"]} | inherited if "json_schema" not in inherited else inherited
    if not own.keys().isdisjoint((*CONSTRAINTS, "stop", "min_new_tokens")):
        inherited = {key: value for key, value in inherited.items() if key not in CONSTRAINTS}
    if not own.keys().isdisjoint(CONSTRAINTS):
        inherited = {key: value for key, value in inherited.items() if key not in ("stop", "min_new_tokens")}
    longest = int(examples.trained.max()) if answers.has_any and form != "prompts" else 0
    return dataclasses.replace(
        remembered,
        labels=labels,
        calls_tools=answers.calls_tools or earlier.calls_tools,
        generation=inherited | own,
        longest_answer=max(longest, earlier.longest_answer),
    )


def load_training_data(cfg: FinetuneConfig, source: ModelSource, split: bool = True) -> TrainingData:
    """Read and tokenize the run's data. What the config leaves open is as the starting model was trained."""
    fraction, form, own = _val_fraction(cfg), cfg.data_form, _own_answer_keys(cfg)
    earlier = source.remembered if cfg.as_trained else Remembered()
    dataset = inherit_settings(cfg.dataset, earlier.section(), form, keeps_own_system=True)
    load = functools.partial(
        load_examples,
        tokenizer=source.tokenizer,
        context_length=source.context_length,
        day=first_day(cfg, source),
        form=form,
        keep_cases=bool(cfg.metric),
    )
    earlier_schema = earlier.generation.get("json_schema") if own.keys().isdisjoint(CONSTRAINTS) else None
    examples = load(dataset, schema=own.get("json_schema"), earlier_schema=earlier_schema)
    source.remembered = seen_by(source.remembered, source.tokenizer, source.context_length, dataset, examples)
    earlier = source.remembered if cfg.as_trained else earlier

    held_out = cfg.dataset_val and inherit_settings(cfg.dataset_val, dataset, form)
    remembered = _with_earlier_columns(Remembered.of(dataset, held_out), earlier, dataset, form)
    remembered = _with_answers(remembered, earlier, own, examples, form)
    validation = None
    if held_out and split:
        validation = load(held_out, keep_template=True, labels=remembered.labels, schema=examples.answers.schema)
    elif fraction and split:
        examples, validation = split_examples(cfg, source, examples, fraction)
    return TrainingData(examples, validation, remembered if form == "examples" else remembered.of_prompts_only())
