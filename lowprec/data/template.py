"""`{column}` fields in a dataset's template. Only keys and indices are followed, never attributes."""

import json
import re
from typing import Any

from lowprec.data.columns import column_name
from lowprec.data.messages import as_text
from lowprec.data.text import Record
from lowprec.errors import ConfigError

# A brace followed by a quote or a space is the template's own text, so JSON needs no escaping.
_FIELD = re.compile(r"\{\{(\w[^{}\"\n]*)\}\}|\{(\w[^{}\"\n]*)\}")
_STEP = re.compile(r"[^.\[\]]+")


def template_columns(template: str) -> set[str]:
    fields = [column_name(found[2]) for found in _FIELD.finditer(template) if found[2]]
    return {*fields, *(_STEP.findall(field)[0] for field in fields)}


def _lookup(record: Record, field: str, where: str) -> Any:
    if column_name(field) in record:  # a column whose own name holds a dot
        return record[column_name(field)]
    value: Any = record
    for step in _STEP.findall(field):
        if isinstance(value, dict):
            children = {column_name(str(name)): child for name, child in value.items()}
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
    def replace(found: re.Match) -> str:
        if found[1]:
            return f"{{{found[1]}}}"
        value = _lookup(record, found[2], where)
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return as_text(value, where, found[2])

    return _FIELD.sub(replace, template)
