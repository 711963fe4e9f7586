"""A config's dataset section."""

from dataclasses import dataclass
from typing import Any

from lowprec.chat.templates import check_template_args
from lowprec.config.schema import setting
from lowprec.errors import ConfigError
from lowprec.paths import listed_sources

SEARCH_ROLES = ("query", "document", "negative")
ROLES = ("system", "input", "pair", "output", "messages", "text", "chosen", "rejected", *SEARCH_ROLES)
QUESTION_FIELD = "{_question}"  # in template.input: each of the user's messages, however the record holds them


@dataclass
class Template:
    """Texts with `{column}` fields, from which a record's input and output are built."""

    # Verbatim, so that "${price}" is a dollar sign and a column.
    input: str | None = setting(None, "The question, with {column} fields", verbatim=True)
    output: str | None = setting(None, "The answer, with {column} fields", verbatim=True)


@dataclass
class DatasetConfig:
    """Where a dataset is and how to read it. docs/data.md describes each key."""

    source: str = setting(
        "sample", "A file, [several], a folder, a glob or a hub dataset", common=True, takes_list=True
    )
    name: str | None = setting(None, "A workbook's sheet, or a hub dataset's configuration")
    split: str | None = setting(None, "A hub dataset's split, or a word in the files' paths")
    revision: str | None = setting(None, "A hub dataset's branch, tag or commit")
    column_map: dict[str, str] | None = setting(
        None, "Which column is what, as in column_map.input=Message", common=True
    )
    template: Template | None = setting(None, "Texts built from several columns")
    system: str | None = setting(None, "A system prompt for every example", verbatim=True)
    label_separator: str | None = setting(None, "What parts several labels in one cell, such as ;", verbatim=True)
    max_seq_len: int | None = setting(None, "Longer examples are truncated")
    max_examples: int | None = setting(None, "Use only the first so many")
    train_on_input: bool = setting(False, "Train on the prompts too")
    template_args: dict[str, Any] | None = setting(None, "Variables for the chat template")

    def __post_init__(self) -> None:
        if not any(name.strip() for name in listed_sources(self.source)):
            raise ConfigError("A dataset's source is empty. Give a file, a folder, a glob or a hub name.")
        if self.max_seq_len is not None and self.max_seq_len < 2:
            raise ConfigError(f"max_seq_len must be at least 2, not {self.max_seq_len}.")
        if self.max_examples is not None and self.max_examples < 1:
            raise ConfigError(f"max_examples must be at least 1, not {self.max_examples}.")
        if "pair" in (self.column_map or {}) and "input" in self.templates:
            raise ConfigError("template.input is the whole input, so column_map.pair cannot be set with it.")
        check_template_args(self.template_args)
        for role in self.column_map or {}:
            if role not in ROLES:
                raise ConfigError(
                    f"column_map has no role {role!r}. It maps a role ({', '.join(ROLES)}) to one of the file's "
                    f"columns, as in column_map.input={role}."
                )
        chosen = {*(self.column_map or {}), *self.templates} - {"system", "chosen", "rejected", *SEARCH_ROLES}
        if len(chosen) > 1 and not chosen <= {"input", "pair", "output"}:
            raise ConfigError(
                f"column_map and template name {' and '.join(sorted(chosen))} together. "
                "Use input with output, or messages alone, or text alone."
            )

    @property
    def all_templates(self) -> dict[str, str]:
        """The templates that are set, by role."""
        return {role: text for role, text in vars(self.template or Template()).items() if text is not None}

    @property
    def templates(self) -> dict[str, str]:
        """Those that build a text from columns."""
        return {role: text for role, text in self.all_templates.items() if QUESTION_FIELD not in text}

    @property
    def frame(self) -> tuple[str, str] | None:
        """The text to put before and after each of the user's messages, if the input template only does that."""
        before, found, after = self.all_templates.get("input", "").partition(QUESTION_FIELD)
        return (before, after) if found else None
