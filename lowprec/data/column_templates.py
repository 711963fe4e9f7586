"""`{column}` fields in a dataset's template. Only keys and indices are followed, never attributes."""

import contextlib
import json
import re
from typing import Any

from lowprec.chat.messages import as_text, is_missing
from lowprec.data.config import QUESTION_FIELD
from lowprec.errors import ConfigError
from lowprec.readers.columns import column_name
from lowprec.readers.tables import Struct
from lowprec.readers.text import Record

# A brace followed by a quote or a space is the template's own text, so JSON needs no escaping.
_FIELD = re.compile(r"\{\{(\w[^{}\"\n]*)\}\}|\{(\w[^{}\"\n]*)\}")
_AS_JSON = re.compile(r"\s*\|\s*(?:to)?json\s*$")
_STEP = re.compile(r"[^.\[\]]+")


def template_columns(template: str) -> set[str]:
    """The names of the columns that a template may read."""
    fields = [column_name(_AS_JSON.sub("", found[2])) for found in _FIELD.finditer(template) if found[2]]
    return {*fields, *(_STEP.findall(field)[0] for field in fields)}


def _lookup(record: Record, field: str, where: str) -> Any:
    if column_name(field) in record:  # a column whose own name holds a dot
        return record[column_name(field)]
    value: Any = record
    for step in _STEP.findall(field):
        if isinstance(value, dict):
            fields = value.with_nulls if isinstance(value, Struct) else value
            children = {column_name(str(name)): child for name, child in fields.items()}
            if column_name(step) in children:
                value = children[column_name(step)]
                continue
            found = ", ".join(children)
        elif isinstance(value, list):
            if re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
                value = value[int(step)]
                continue
            found = f"a list of {len(value)}, indexed from [0]"
        else:
            found = f"{value!r:.40}"
        raise ConfigError(
            f"{where}: the template's {{{field}}} finds no {step!r}; there is {found:.200}. "
            f"Correct it, or write {{{{{field}}}}} to keep the braces."
        )
    return value


def fill(template: str, record: Record, where: str) -> str:
    """`template` with the record's values in its fields. `{name|json}` writes one as JSON, quotes and all."""

    def replace(found: re.Match) -> str:
        if found[1]:
            return f"{{{found[1]}}}"
        field = _AS_JSON.sub("", found[2])
        value = _lookup(record, field, where)
        if isinstance(value, list | dict) or field != found[2]:
            return json.dumps(None if is_missing(value) else value, ensure_ascii=False, default=str)
        return as_text(value, where, found[2])

    return _FIELD.sub(replace, template)


def input_frame(template: str | None) -> tuple[str, str] | None:
    """The texts before and after the field of a template that has just one, which a bare prompt can then fill."""
    before, found, after = (template or "").partition(QUESTION_FIELD)
    if found:
        return before, after
    columns = template_columns(template or "")
    with contextlib.suppress(ConfigError):  # the field picks a part of its column
        parts = fill(template or "", dict.fromkeys(columns, "\0"), "").split("\0")
        return (parts[0], parts[1]) if len(columns) == 1 and len(parts) == 2 else None
    return None


def unframed(text: str, frame: tuple[str, str]) -> str:
    before, after = frame
    is_framed = text.startswith(before) and text.endswith(after) and len(text) >= len(before + after)
    return text[len(before) : len(text) - len(after)] if is_framed else text


def framed(text: str, frame: tuple[str, str]) -> str:
    """`text` in the frame, once."""
    return frame[0] + unframed(text, frame) + frame[1]


def empty_fields(template: str, record: Record) -> set[str]:
    """The columns that `template` reads and that hold nothing, which its own words would hide."""
    read = template_columns(template) & record.keys()
    return {column for column in read if is_missing(record[column]) or record[column] == ""}


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def breaks_json(template: str, record: Record, where: str) -> bool:
    """Whether a template is shaped as JSON, and the record's values make it invalid or change their meaning."""
    if not _is_json(_FIELD.sub("0", template)):
        return False
    values = [
        fill(found[0], record, where) for found in _FIELD.finditer(template) if not _AS_JSON.search(found[0][:-1])
    ]
    read_as_escape = any("\\" in value and not _is_json(value) for value in values)  # as in C:\new
    return read_as_escape or not _is_json(fill(template, record, where))
