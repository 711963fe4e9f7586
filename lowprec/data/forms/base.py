"""What a data form is, and what its readers share."""

import dataclasses
import datetime
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lowprec.chat.messages import Conversation
from lowprec.data.cells import parsed
from lowprec.data.config import DatasetConfig
from lowprec.data.examples import Examples
from lowprec.data.records import RecordReader
from lowprec.data.summary import Summary
from lowprec.readers.columns import NAMES, column_name
from lowprec.readers.text import Record, Records

SIDES = ("chosen", "rejected")


class Continuation(NamedTuple):
    """Plain text, of which all from `start` on is the answer."""

    text: str
    start: int


Item = Conversation | Continuation | str


class Reader(Protocol):
    """Turns records into a form's items."""

    expected: frozenset[str]  # the column names by which to find a table's header

    def read(self, records: Records) -> Iterator[tuple[str, Any]]: ...


@dataclass(frozen=True)
class Form:
    name: str  # of its rows, as the summary counts them and `Objective.reads` names them
    reader: Callable[[DatasetConfig, Summary], Reader]
    encode: Callable[["Reading"], tuple[Examples, Summary]]
    per_row: int = 1  # examples that come from one row
    own_roles: tuple[str, ...] = ()  # of `column_map`, which no other form takes
    advice: str = ""  # for a user who gives those roles to another form
    is_supervised: bool = False  # whether each row is an answer to learn as it stands
    trains_answers: bool = True  # False where no token is trained: the model writes its own, or is an encoder
    takes_documents: bool = False  # whether a text file is one document, and not a row a line
    unread_columns: str = "not using"  # how the summary introduces those
    row_name: str = ""  # in messages, where `name` would mislead

    @property
    def rows(self) -> str:
        return self.row_name or self.name


@dataclass(frozen=True)
class Reading:
    """One reading of a dataset: `load_examples` describes the fields."""

    cfg: DatasetConfig
    form: Form
    tokenizer: Any
    max_length: int | None
    keep_template: bool
    day: datetime.date
    keep_cases: bool
    files: list[Path] | None
    labels: Collection[str] | None
    schema: dict[str, Any] | None
    earlier_schema: dict[str, Any] | None


def reader_with_roles(cfg: DatasetConfig, summary: Summary, heeds_verdicts: bool = False, **roles: str) -> RecordReader:
    """A reader of ordinary examples, for which the user's `column_map` has these roles too."""
    kept = {role: column for role, column in (cfg.column_map or {}).items() if role not in SIDES}
    if "output" in roles and (conversation := kept.pop("messages", None) or kept.pop("text", None)):
        kept["input"] = conversation
    return RecordReader(dataclasses.replace(cfg, column_map=kept | roles), summary, heeds_verdicts)


def read_conversations(reader: RecordReader, record: Record, where: str) -> list[Conversation]:
    """Here, a prompt that spells messages is those messages."""
    mapped = column_name((reader.cfg.column_map or {}).get("input", ""))
    columns = record.keys() & {*NAMES["input"], mapped}
    prompts = {column: parsed(record[column], where, column) for column in columns}
    return [item for _, item in reader.read(iter([(where, record | prompts)])) if isinstance(item, Conversation)]
