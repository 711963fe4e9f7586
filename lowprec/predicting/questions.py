"""What each row of a table asks."""

from dataclasses import dataclass
from typing import Any

from lowprec.chat.messages import as_text
from lowprec.config.schema import setting
from lowprec.data.column_templates import empty_fields, fill, template_columns
from lowprec.data.config import Template
from lowprec.data.roles import MATERIAL, ROW_NUMBER
from lowprec.errors import ConfigError
from lowprec.readers.columns import KNOWN, LABELS, NAMES, column_name
from lowprec.readers.text import Record
from lowprec.shell import quoted
from lowprec.training_info.info import TrainingInfo

_ROLES = ("input", "pair", "messages", "system")


@dataclass
class TableConfig:
    """Where the rows are, and which of their columns to read."""

    source: str = setting("sample_task", "A table, a workbook, JSON or a text file", common=True)
    name: str | None = setting(None, "A workbook's sheet")
    column_map: dict[str, str] | None = setting(
        None, "Which column holds the text, as in column_map.input=Message", common=True
    )
    template: Template | None = setting(None, "A text built from several columns")

    def __post_init__(self) -> None:
        unknown = [role for role in self.column_map or {} if role not in _ROLES]
        if unknown or (self.template and self.template.output):
            raise ConfigError(f"predict reads no {(*unknown, 'output')[0]}. Its roles are {', '.join(_ROLES)}.")


@dataclass(frozen=True)
class Question:
    prompt: str | Record  # a record has `messages` or a `prompt`, with any `system` and `tools`; "" if it is blank
    pair: str | None = None


class QuestionReader:
    """Reads the columns that the user names, or else those that the model was trained on, or else by their names."""

    def __init__(self, cfg: TableConfig, info: TrainingInfo) -> None:
        self._given = {role: column_name(column) for role, column in (cfg.column_map or {}).items()}
        self._trained = {role: column_name(column) for role, column in info.column_map.items()}
        self._own_template = cfg.template.input if cfg.template else None
        self._trained_template = None if "input" in self._given else info.template.get("input")
        templated = template_columns(self._own_template or self._trained_template or "")
        self.expected = KNOWN.union(LABELS, self._given.values(), self._trained.values(), templated, ["premise"])

    def _column(self, role: str, record: Record, where: str, usual: tuple[str, ...]) -> str | None:
        if role in self._given and self._given[role] not in record:
            raise ConfigError(
                f"{where}: column_map.{role} names {self._given[role]!r}, but the columns are {', '.join(record):.300}."
            )
        chosen = self._given.get(role) or self._trained.get(role)
        if chosen in record:
            return chosen
        found = [name for name in usual if name in record]
        if len(rivals := [name for name in found if name == found[0] or name not in MATERIAL]) > 1:
            raise ConfigError(
                f"{where}: the {role} could be any of the columns {', '.join(rivals)}. "
                f"Choose one, as in dataset.column_map.{role}={rivals[0]}."
            )
        return found[0] if found else None

    def _template(self, record: Record) -> str | None:
        columns = template_columns(self._trained_template or "")
        return self._own_template or (self._trained_template if not columns.isdisjoint(record) else None)

    def _text(self, record: Record, where: str) -> str:
        if template := self._template(record):
            is_blank = empty_fields(template, record) >= template_columns(template) & record.keys()
            text = fill(template, record, where)
            return "" if is_blank else text
        column = self._column("input", record, where, (*NAMES["input"], "premise"))
        column = column or next((name for name in NAMES["text"] if name in record), None)
        if column is None:
            answers = (*LABELS, *NAMES["output"], self._trained.get("output"))
            others = [name for name in record if name not in answers and not ROW_NUMBER.fullmatch(name)]
            if len(others) != 1:
                longest = max(others or record, key=lambda name: len(str(record[name])), default="NAME")
                raise ConfigError(
                    f"{where}: which of the columns ({', '.join(record):.300}) holds the text? "
                    f"Name it, as in dataset.column_map.input={quoted(longest)}."
                )
            column = others[0]
        is_named = column in (self._given.get("input"), self._trained.get("input")) or column not in NAMES["input"]
        material = [] if is_named else [name for name in MATERIAL if name in record and name != column]
        cells = [as_text(record[name], where, name) for name in (column, *material)]
        return "\n\n".join(cell for cell in cells if cell.strip())

    def of(self, record: Record, where: str) -> Question:
        asked: dict[str, Any] = {}
        has_own_input = "input" in self._given or self._own_template
        if not has_own_input and (column := self._column("messages", record, where, NAMES["messages"])):
            asked = {"messages": record[column]} if record[column] else {}
        elif text := self._text(record, where):
            asked = {"prompt": text}
        if not asked:
            return Question("")
        if column := self._column("system", record, where, NAMES["system"]):
            asked["system"] = as_text(record[column], where, column)
        if record.get("tools"):
            asked["tools"] = record["tools"]
        pair = self._column("pair", record, where, ("hypothesis",))
        if pair is None and "pair" in self._trained:
            raise ConfigError(f"{where}: the model takes pairs of texts. Set dataset.column_map.pair=COLUMN.")
        return Question(
            asked["prompt"] if list(asked) == ["prompt"] else asked, pair and as_text(record[pair], where, pair)
        )
