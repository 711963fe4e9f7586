"""From a dataset section to examples, with a summary of what became of the records."""

import datetime
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lowprec.data.config import DatasetConfig
from lowprec.data.examples import Examples
from lowprec.data.forms.base import Reading
from lowprec.data.forms.table import FORMS
from lowprec.errors import ConfigError
from lowprec.notices import notice


def _max_length(cfg: DatasetConfig, context_length: int | None) -> int | None:
    if cfg.max_seq_len and context_length and cfg.max_seq_len > context_length:
        notice(f"max_seq_len={cfg.max_seq_len} is beyond the model's context, so {context_length} is used.")
        return context_length
    return cfg.max_seq_len or context_length


def _check_roles(cfg: DatasetConfig, form: str) -> None:
    for other in FORMS.values():
        if roles := ((cfg.column_map or {}).keys() & other.own_roles) - set(FORMS[form].own_roles):
            raise ConfigError(f"column_map.{min(roles)} is for {other.name}. {other.advice}")


def load_examples(
    cfg: DatasetConfig,
    tokenizer: Any,
    context_length: int | None = None,
    *,
    keep_template: bool = False,
    day: datetime.date | None = None,
    keep_cases: bool = False,
    files: list[Path] | None = None,
    form: str = "examples",
    labels: Collection[str] | None = None,
    schema: dict[str, Any] | None = None,
    earlier_schema: dict[str, Any] | None = None,
) -> Examples:
    """Read, render and tokenize a dataset, and print a summary.

    `tokenizer` is left with the chat template that was used, so that a model is saved with it: its own, patched where
    the data needed that, or else the plain one. For data that is not trained on, `keep_template` leaves it as it was.
    A template that writes the date is given `day`, by default today. Scoring needs `keep_cases`. `files` are read in
    place of those that the section's source names. In the `form` "pairs", each chosen answer is followed by its
    rejected one; in "prompts", a row needs no answer. A label is spelled as in `labels`, which are a model's, or else
    in its commonest way. Each answer must fit `schema` or, if the answers are JSON, the model's `earlier_schema`.
    """
    _check_roles(cfg, form)
    row, max_length, day = FORMS[form], _max_length(cfg, context_length), day or datetime.date.today()
    reading = Reading(
        cfg, row, tokenizer, max_length, keep_template, day, keep_cases, files, labels, schema, earlier_schema
    )
    examples, summary = row.encode(reading)
    losses = summary.losses(max_length)
    if not len(examples):
        raise ConfigError(f"{cfg.source} gives no examples: {'; '.join(losses) or 'it holds no records'}.")

    total, trained = int(examples.lengths.sum()), int(examples.trained.sum())
    size = f"{total:,} tokens, {trained / total:.0%} trained" if row.trains_answers else f"{total - trained:,} tokens"
    headline = (
        f"Data: {cfg.source} ({summary.columns(row.unread_columns)}): {len(examples.firsts()):,} {row.rows}, {size}; "
        f"{'; '.join(losses) or 'none truncated or dropped'}."
    )
    notice("\n  ".join([headline, *summary.details()]))
    return examples
