"""Recognise preference data, whose rejected answers must never be trained on as good ones."""

import re
from dataclasses import dataclass

from lowprec.chat.messages import as_flag
from lowprec.errors import ConfigError
from lowprec.readers.columns import NAMES
from lowprec.readers.text import Record
from lowprec.shell import quoted

_ANSWER_WORD = "(?:answer|completion|conversations?|messages|output|response|text)"
_VERDICTS = ("label", "kto_tag")


@dataclass(frozen=True)
class Pair:
    """The columns of a better and a worse answer to one prompt."""

    chosen: str
    rejected: str


def _column(columns: list[str], words: str) -> str | None:
    name = re.compile(rf"(?:{_ANSWER_WORD}[ _-])?(?:{words})(?:[ _-]{_ANSWER_WORD})?")
    return next((column for column in columns if name.fullmatch(column)), None)


def find_pair(columns: list[str]) -> Pair | None:
    """The pair among `columns`, if there is one."""
    chosen = _column(columns, "chosen|preferred|accepted")
    rejected = _column(columns, "rejected|dispreferred|non_preferred")
    return Pair(chosen, rejected) if chosen and rejected else None


def pair_refusal(pair: Pair, record: Record, where: str) -> ConfigError:
    """The error for a pair that was given to plain fine-tuning, with the `column_map` that takes its better half."""
    chosen = record[pair.chosen]
    is_conversation = isinstance(chosen, list) or str(chosen).lstrip().startswith("[{")
    has_prompt = not record.keys().isdisjoint((*NAMES["input"], *NAMES["messages"]))
    role = "output" if has_prompt else "messages" if is_conversation else "text"
    return ConfigError(
        f"{where} is preference data ({pair.chosen}, {pair.rejected}), and fine-tuning learns from good answers only. "
        f"To train on the chosen ones, set column_map.{role}={quoted(pair.chosen)} in the dataset's section. "
        "To learn from both, use --config dpo."
    )


def rejecting_column(record: Record, unread: list[str]) -> str | None:
    """The column among `unread` that marks this record's answer as a bad one, as in KTO's data."""
    for column in _VERDICTS:
        if column in unread and as_flag(record[column]) is False:
            # Beside other columns, a label of 0 is as likely to be a class.
            is_verdict = column == "kto_tag" or "completion" in record or str(record[column]).strip().isalpha()
            if is_verdict:
                return column
    return None
