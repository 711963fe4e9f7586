"""Read held-out data as the training data was read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lowprec.data.columns import KNOWN, LABELS, NAMES, column_name
from lowprec.data.examples import Examples
from lowprec.data.files import TEXT_SUFFIXES, is_hub_name, read_records, suffix
from lowprec.data.forms import Continuation, Form, reader_for
from lowprec.data.hub import read_hub
from lowprec.data.load import load_examples
from lowprec.data.remembered import Remembered, StoredData
from lowprec.data.sources import BUNDLED, list_files
from lowprec.data.spec import DatasetConfig, Template
from lowprec.data.summary import Summary
from lowprec.data.text import Record
from lowprec.errors import ConfigError
from lowprec.notices import notice

_INHERITED = ("column_map", "template", "system", "template_args")


def _first_record(cfg: DatasetConfig, expected: frozenset[str]) -> Record | None:
    """None for text files, and for a source with no records."""
    files = list_files(cfg.source, cfg.split).files
    if files and suffix(files[0]) not in TEXT_SUFFIXES:
        records = read_records(files[0], expected, cfg.name)
    elif not files and is_hub_name(cfg.source):
        records = read_hub(cfg)
    else:
        return None
    return next((record for _, record in records), None)


def _reads_as(cfg: DatasetConfig, record: Record, form: Form) -> type | None:
    """The type of what `cfg` makes of a record: `str` for plain text, and None if it cannot read it."""
    try:
        items = [item for _, item in reader_for(form, cfg, Summary()).read(iter([("", record)]))]
    except ConfigError:
        return None
    return type(items[0]) if items else object


def _with_columns(cfg: DatasetConfig, trained: DatasetConfig) -> DatasetConfig:
    """`cfg` with the training data's column or template for each role that it does not set itself."""
    own = {*(cfg.column_map or {}), *cfg.templates}
    taken = {column_name(column) for column in (cfg.column_map or {}).values()}
    columns = {
        role: column
        for role, column in (trained.column_map or {}).items()
        if role not in own and column_name(column) not in taken
    }
    templates = {role: text for role, text in trained.templates.items() if role not in own}
    try:
        return replace(
            cfg,
            column_map=columns | (cfg.column_map or {}) if columns else cfg.column_map,
            template=Template(**templates | cfg.templates) if templates else cfg.template,
        )
    except ConfigError:  # the two sections name roles that do not go together
        return cfg


def _name_shared_files(cfg: DatasetConfig, trained: DatasetConfig) -> None:
    """A folder or a glob of training data can take in the held-out file too."""
    if trained.source in BUNDLED or cfg.name != trained.name:
        return
    held, read = ({path.resolve() for path in list_files(each.source, each.split).files} for each in (cfg, trained))
    if shared := sorted(held & read):
        notice(
            f"{len(shared)} held-out file(s), such as {shared[0].name}, are in the training data too, which flatters "
            "their scores. Move them, or narrow dataset.source."
        )


def inherit_settings(cfg: DatasetConfig, trained: DatasetConfig, form: Form = "examples") -> DatasetConfig:
    """`cfg`, with those of `trained`'s column_map, template, system and template_args that it lacks and that fit it.

    A notice names the ones that were taken.
    """
    _name_shared_files(cfg, trained)
    if not any(getattr(trained, key) for key in _INHERITED):
        return cfg
    mapped = _with_columns(cfg, trained)
    record = _first_record(cfg, reader_for(form, mapped, Summary()).expected)
    if record is None:
        return cfg
    result = mapped if _reads_as(mapped, record, form) else cfg
    if _reads_as(result, record, form) not in (str, Continuation):
        arguments = (trained.template_args or {}) | (cfg.template_args or {})
        system = trained.system if cfg.system is None else cfg.system
        result = replace(result, system=system, template_args=arguments or cfg.template_args)
    if taken := [key for key in _INHERITED if getattr(result, key) != getattr(cfg, key)]:
        notice(f"{cfg.source} is read with the training data's {', '.join(taken)}.")
    return result


def with_label_as_answer(cfg: DatasetConfig) -> DatasetConfig:
    """For a run that is scored, and so cannot mean plain text: a table's one column of labels is its output."""
    record = None if cfg.column_map or cfg.templates else _first_record(cfg, KNOWN.union(LABELS))
    if record is None or _reads_as(cfg, record, "examples") not in (str, None):
        return cfg
    labels = [column for column in record if column in LABELS]
    others = [column for column in record if column not in labels]
    texts = [column for column in others if column in (*NAMES["text"], *NAMES["input"])] or others
    return replace(cfg, column_map={"input": texts[0], "output": labels[0]}) if len(texts) == len(labels) == 1 else cfg


def name_trained_files(cfg: DatasetConfig, remembered: Remembered) -> None:
    """Say so if a model is about to be measured on a file that it was trained on, under whatever name."""
    trained = remembered.training_data.files if remembered.training_data else []
    for path in list_files(cfg.source, cfg.split).files:
        if any(replace(file, path=str(path.absolute())).is_in_place() for file in trained):
            notice(f"The model was trained on {path.name}, which flatters these results. Measure on other data.")


def remembered_examples(
    remembered: Remembered, tokenizer: Any, context_length: int | None
) -> tuple[Examples | None, Examples | None]:
    """The examples that a model was trained on, and those that were held out, where their files are as they were."""

    def load(data: StoredData | None) -> Examples | None:
        if data is None:
            return None
        if not all(file.is_in_place() for file in data.files):
            notice(f"The run's data, {data.files[0].path!r:.200}, has moved or changed, so it is not used.")
            return None
        files = [Path(file.path) for file in data.files]
        return load_examples(
            data.dataset(), tokenizer, context_length, keep_template=True, keep_cases=True, files=files
        )

    trained = load(remembered.training_data)
    if trained and remembered.val_fraction:
        return trained.split(remembered.val_fraction, remembered.seed)
    return trained, load(remembered.validation_data)
