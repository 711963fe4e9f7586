"""Read held-out data as the training data was read."""

from dataclasses import replace

from lowprec.data.columns import column_name
from lowprec.data.files import TEXT_SUFFIXES, is_hub_name, read_records, suffix
from lowprec.data.forms import Continuation, Form, reader_for
from lowprec.data.hub import read_hub
from lowprec.data.sources import list_files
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


def inherit_settings(cfg: DatasetConfig, trained: DatasetConfig, form: Form = "examples") -> DatasetConfig:
    """`cfg`, with those of `trained`'s column_map, template, system and template_args that it lacks and that fit it.

    A notice names the ones that were taken.
    """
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
