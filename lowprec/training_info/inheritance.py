"""Read held-out data as the training data was read."""

from collections.abc import Collection
from dataclasses import replace

from lowprec.chat.messages import Conversation, own_system
from lowprec.data.column_templates import input_frame
from lowprec.data.config import QUESTION_FIELD, ROLES, DatasetConfig, Template
from lowprec.data.corrections import with_corrections
from lowprec.data.forms.base import Continuation
from lowprec.data.forms.table import FORMS
from lowprec.data.hub import read_hub
from lowprec.data.summary import Summary
from lowprec.errors import ConfigError
from lowprec.notices import notice
from lowprec.readers.columns import column_name
from lowprec.readers.files import TEXT_SUFFIXES, is_hub_name, read_records, suffix
from lowprec.readers.sources import list_files
from lowprec.readers.text import Record

_INHERITED = ("column_map", "template", "system", "template_args", "label_separator")
# The roles to do without, in turn, until the data can be read.
_LEFT_OUT_ROLES = ((), ("output",), ("input", "pair"), ("input", "pair", "output"), ROLES)


def _first_record(cfg: DatasetConfig, expected: frozenset[str]) -> Record | None:
    """None for text files, and for a source with no records."""
    files = list_files(cfg.source, cfg.split).files
    if files and suffix(files[0]) not in TEXT_SUFFIXES:
        records = with_corrections(read_records(files[0], expected, cfg.name), cfg)
    elif not files and is_hub_name(cfg.source):
        records = read_hub(cfg)
    else:
        return None
    return next((record for _, record in records), None)


def _first_item(cfg: DatasetConfig, record: Record, form: str) -> object:
    """What `cfg` makes of a record, such as a `str` for plain text; None if it cannot read it."""
    try:
        items = [item for _, item in FORMS[form].reader(cfg, Summary()).read(iter([("", record)]))]
    except ConfigError:
        return None
    return items[0] if items else Conversation([])


def _with_columns(cfg: DatasetConfig, trained: DatasetConfig, left_out: Collection[str]) -> DatasetConfig:
    """`cfg` with the training data's column or template for each role that it does not set itself."""
    own = {*(cfg.column_map or {}), *cfg.all_templates, *left_out}
    taken = {column_name(column) for column in (cfg.column_map or {}).values()}
    columns = {
        role: column
        for role, column in (trained.column_map or {}).items()
        if role not in own and column_name(column) not in taken
    }
    templates = {role: text for role, text in trained.all_templates.items() if role not in own}
    if "input" in own and (frame := input_frame(trained.all_templates.get("input"))):
        templates["input"] = QUESTION_FIELD.join(frame)  # its words stay, around whatever holds the question
    try:
        return replace(
            cfg,
            column_map=columns | (cfg.column_map or {}) if columns else cfg.column_map,
            template=Template(**templates | cfg.all_templates) if templates else cfg.template,
        )
    except ConfigError:  # the two sections name roles that do not go together
        return cfg


def inherit_settings(
    cfg: DatasetConfig, trained: DatasetConfig, form: str = "examples", keeps_own_system: bool = False
) -> DatasetConfig:
    """`cfg`, with those of `trained`'s column_map, template, system and template_args that it lacks and that fit it.

    A notice names the ones that were taken. With `keeps_own_system`, the data's system prompts are not replaced.
    """
    if not any(getattr(trained, key) for key in _INHERITED):
        return cfg
    candidates = [_with_columns(cfg, trained, left_out) for left_out in _LEFT_OUT_ROLES]
    expected = frozenset().union(*(_expected_names(each, form) for each in (cfg, *candidates)))
    if (record := _first_record(cfg, expected)) is None:
        return cfg
    result = next((each for each in candidates if _first_item(each, record, form) is not None), cfg)
    if result.label_separator is None:
        result = replace(result, label_separator=trained.label_separator)
    item = _first_item(result, record, form)
    if isinstance(item, str | Continuation):
        result = replace(result, template=cfg.template)
    else:
        has_own = keeps_own_system and isinstance(item, Conversation) and own_system(item.messages) is not None
        arguments = (trained.template_args or {}) | (cfg.template_args or {})
        system = trained.system if cfg.system is None and not has_own else cfg.system
        result = replace(result, system=system, template_args=arguments or cfg.template_args)
    if taken := [key for key in _INHERITED if getattr(result, key) != getattr(cfg, key)]:
        notice(f"{cfg.source} is read with the training data's {', '.join(taken)}.")
    return result


def _expected_names(cfg: DatasetConfig, form: str) -> frozenset[str]:
    try:
        return FORMS[form].reader(cfg, Summary()).expected
    except ConfigError:  # pairs have no output
        return frozenset()
