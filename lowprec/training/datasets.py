"""A fine-tune's data: read as the starting model's was, checked, split, and noted for the result to remember."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

from lowprec.config.output import check_output
from lowprec.config.schema import setting
from lowprec.data import DatasetConfig, Examples
from lowprec.data.column_templates import input_frame
from lowprec.data.forms.base import Form
from lowprec.data.load import load_examples
from lowprec.data.search_pairs import SearchPairs
from lowprec.data.texts import LabelledTexts
from lowprec.decoding.generation import Generation
from lowprec.errors import ConfigError
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.paths import is_local, user_path
from lowprec.trainable.blueprint import TRAINABLES
from lowprec.training.auto_model import choose_model, keys_that_are_set, names_an_encoder
from lowprec.training.identity import chat_template_date, split_examples
from lowprec.training.objectives.base import Objective
from lowprec.training.objectives.table import objective_of
from lowprec.training.settings import TrainingConfig
from lowprec.training_info.answer_defaults import CONSTRAINTS
from lowprec.training_info.history import seen_by
from lowprec.training_info.info import TrainingInfo
from lowprec.training_info.inheritance import inherit_settings

USUAL_VAL_FRACTION = 0.1


@dataclass
class FinetuneConfig(TrainingConfig):
    """The keys of `finetune`."""

    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    dataset_val: DatasetConfig | None = setting(None, "Held-out data")
    val_fraction: float | None = setting(
        0.0, "The share to hold out; null is a tenth, unless dataset_val or folds give the score", common=True
    )
    as_trained: bool = setting(True, "Read the data as the starting model's was read")
    unlabelled: DatasetConfig | None = setting(None, "Texts with no label, from which a classifier learns too")
    for_encoder: dict[str, Any] | None = setting(None, "Keys that replace the config's where the model is an encoder")

    def settle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Choose the model for `model=auto`, and then the keys for its kind."""
        model, decided = self.model, {}
        if model == "auto":
            model, reason = choose_model(self)
            decided["model"] = model
            notice(f"Model: {model}, {reason}.")
        if self.for_encoder is None:
            return {}, decided
        return self.for_encoder if names_an_encoder(model) else {}, decided | {"for_encoder": None}


@dataclass(frozen=True)
class TrainingData:
    """What `Run` trains on."""

    examples: Examples
    validation: Examples | None = None
    info: TrainingInfo = TrainingInfo()  # how the result is to be asked
    keeps_labels: bool = False  # whether it has all of the starting model's


def _val_fraction(cfg: FinetuneConfig, objective: Objective) -> float:
    if cfg.dataset_val and cfg.val_fraction:
        raise ConfigError("dataset_val and val_fraction are both set. Choose one.")
    if cfg.dataset_val and cfg.dataset_val.source == DatasetConfig.source != cfg.dataset.source:
        raise ConfigError("dataset_val has no source of its own. Set dataset_val.source, or use val_fraction.")
    if cfg.val_fraction is None:
        validates = cfg.keep_best or cfg.patience or cfg.run_val_every_n_steps or cfg.folds == 0
        return 0.0 if cfg.dataset_val or (objective.cross_validates and not validates) else USUAL_VAL_FRACTION
    return cfg.val_fraction


def _own_answer_keys(cfg: FinetuneConfig, objective: Objective) -> dict[str, Any]:
    """Those by which the run scores its answers, and the constraint under which its objective samples them."""
    keys = cfg.generation.plain_keys() if cfg.generation else {}
    sampled = getattr(objective, "generation", None)
    if isinstance(sampled, Generation) and keys.keys().isdisjoint(CONSTRAINTS):
        keys |= {key: value for key, value in sampled.plain_keys().items() if key in CONSTRAINTS}
    return keys


def _inherited_answer_keys(earlier: TrainingInfo, examples: Examples, labels: list[str] | None) -> dict[str, Any]:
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


def _with_earlier_columns(
    info: TrainingInfo, earlier: TrainingInfo, dataset: DatasetConfig, form: Form
) -> TrainingInfo:
    """The first run's files stay readable: pairs and prompts name no output, and a frame no column."""
    columns, templates = dict(info.column_map), dict(info.template)
    if dataset.frame and dataset.frame == input_frame(earlier.template.get("input")):
        templates["input"] = earlier.template["input"]
    if not form.is_supervised:
        named = {*columns, *templates}
        is_open = named.isdisjoint(("messages", "text"))
        kept = {"input", "output"} - named if is_open else set()
        columns |= {role: column for role, column in earlier.column_map.items() if role in kept}
        templates |= {role: text for role, text in earlier.template.items() if role in kept and role == "output"}
    return dataclasses.replace(info, column_map=columns, template=templates)


def _with_answers(
    info: TrainingInfo, earlier: TrainingInfo, own: dict[str, Any], examples: Examples, form: Form
) -> TrainingInfo:
    """With what the result is to know of its answers: their labels, their length and their constraint."""
    answers = examples.answers
    labels = answers.labels_after(earlier.labels) if answers.has_any else earlier.labels
    if own.get("choices") == ["labels"]:  # then the user says that they are
        labels = labels or answers.choices
    inherited = _inherited_answer_keys(earlier, examples, labels)
    # A reward may want other text around a label, so only learning the labels themselves holds a model to them.
    if labels and (form.is_supervised or earlier.generation.get("choices") == ["labels"]):
        inherited = {"choices": ["labels"]} | inherited if "json_schema" not in inherited else inherited
    if not own.keys().isdisjoint((*CONSTRAINTS, "stop", "min_new_tokens")):
        inherited = {key: value for key, value in inherited.items() if key not in CONSTRAINTS}
    if not own.keys().isdisjoint(CONSTRAINTS):
        inherited = {key: value for key, value in inherited.items() if key not in ("stop", "min_new_tokens")}
    longest = int(examples.trained.max()) if answers.has_any and form.trains_answers else 0
    return dataclasses.replace(
        info,
        labels=labels,
        calls_tools=answers.calls_tools or earlier.calls_tools,
        generation=inherited | own,
        longest_answer=max(longest, earlier.longest_answer),
    )


def _with_texts(info: TrainingInfo, earlier: TrainingInfo, examples: LabelledTexts) -> TrainingInfo:
    """With what a classifier is to know: where its texts are, and whether one may have several labels."""
    if len(info.labels or ()) < 2:
        raise ConfigError("A classifier needs at least two labels, and this data has one. Add rows with another.")
    columns = info.column_map if "input" in info.template else examples.columns | info.column_map
    is_multi_label = examples.is_multi_label or earlier.multi_label
    if is_multi_label != earlier.multi_label and (
        lost := {*(earlier.labels or ())} - {*(examples.answers.choices or ())}
    ):
        raise ConfigError(
            f"The model gives one label a text, and this data has several, so its head starts afresh and would lose "
            f"{min(lost)!r}. Add the earlier rows, as in dataset.source=[old.csv,new.csv], or set as_trained=false."
        )
    return dataclasses.replace(info, column_map=columns, multi_label=is_multi_label, system=None)


def _unlabelled_section(cfg: FinetuneConfig, info: TrainingInfo) -> DatasetConfig:
    assert cfg.unlabelled
    if cfg.unlabelled.source == DatasetConfig.source:
        raise ConfigError("unlabelled has no source of its own. Set unlabelled.source.")
    return inherit_settings(cfg.unlabelled, info.section(), "texts")


def _with_unlabelled(examples: LabelledTexts, more: Any, validation: Examples | None) -> LabelledTexts:
    """Each text once, and none that is labelled or held out, which the score would then no longer be."""
    if more and more.has_pairs != examples.has_pairs:
        raise ConfigError("Only one of dataset and unlabelled holds pairs of texts. Set column_map.pair in both.")
    rows = [*examples.unlabelled, *(more.rows if more else ())]
    taken = (
        {tuple(each.input_ids.tolist()) for part in (examples, validation or ()) for each in part} if rows else set()
    )
    distinct = {ids: row for row in rows if (ids := tuple(row.encoded.ids)) not in taken}
    if rows:
        repeats = f"; {len(rows) - len(distinct):,} more repeat another row" if len(distinct) < len(rows) else ""
        notice(f"Learning also from {len(distinct):,} text(s) with no label{repeats}.")
    return examples.with_unlabelled(list(distinct.values()))


def load_training_data(cfg: FinetuneConfig, source: ModelSource, split: bool = True) -> TrainingData:
    """Read and tokenize the run's data. What the config leaves open is as the starting model was trained."""
    if split:
        check_output(cfg, resume=bool(cfg.resume_from_checkpoint))
    source = source.whole
    objective = objective_of(cfg, source.kind)
    if unsupported := keys_that_are_set(cfg, TRAINABLES[source.kind].unsupported):
        raise ConfigError(
            f"{unsupported[0]} is for causal language models, and {source.name} is an encoder. Remove it."
        )
    fraction, form, own = _val_fraction(cfg, objective), objective.form, _own_answer_keys(cfg, objective)
    earlier = source.training_info if cfg.as_trained else TrainingInfo()
    dataset = inherit_settings(cfg.dataset, earlier.section(), form.name, keeps_own_system=True)
    load = functools.partial(
        load_examples,
        tokenizer=source.tokenizer,
        context_length=source.context_length,
        day=chat_template_date(cfg, source),
        form=form.name,
        keep_cases=bool(cfg.metric),
    )
    earlier_schema = earlier.generation.get("json_schema") if own.keys().isdisjoint(CONSTRAINTS) else None
    # A head's labels are rows of its weights, so they keep their spelling.
    known = earlier.labels if form.name == "labels" else None
    examples = load(dataset, labels=known, schema=own.get("json_schema"), earlier_schema=earlier_schema)
    source.training_info = seen_by(source.training_info, source.tokenizer, source.context_length, dataset, examples)
    earlier = source.training_info if cfg.as_trained else earlier

    held_out = cfg.dataset_val and inherit_settings(cfg.dataset_val, dataset, form.name)
    info = _with_earlier_columns(TrainingInfo.of(dataset, held_out), earlier, dataset, form)
    info = _with_answers(info, earlier, own, examples, form)
    validation = None
    if held_out and split:
        validation = load(held_out, keep_template=True, labels=info.labels, schema=examples.answers.schema)
    elif fraction and split:
        examples, validation = split_examples(cfg, source, examples, fraction)
    if isinstance(examples, SearchPairs):
        if cfg.unlabelled or cfg.folds:
            raise ConfigError("unlabelled and folds are for classifiers, and this run tunes an embedder.")
        untuned = str(user_path(source.name).resolve()) if is_local(source.name) else source.name
        record = dataclasses.replace(info.run, untuned_model=untuned)
        info = dataclasses.replace(info, labels=None, generation={}, run=record)
    elif isinstance(examples, LabelledTexts):
        info = _with_texts(info, earlier, examples)
        unlabelled = cfg.unlabelled and load(_unlabelled_section(cfg, info), form="texts", keep_template=True)
        examples = _with_unlabelled(examples, unlabelled, validation)
    elif cfg.unlabelled or cfg.folds or dataset.label_separator:
        raise ConfigError(f"unlabelled, folds and label_separator are for encoders, and {source.name} is not one.")
    info = info if form.is_supervised else info.of_prompts_only()
    return TrainingData(
        examples, validation, info, bool(earlier.labels) and {*(earlier.labels or ())} <= {*(info.labels or ())}
    )
