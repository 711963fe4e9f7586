"""The column names that lowprec recognises, and how names are compared."""

from collections.abc import Iterable
from typing import Any

from lowprec.errors import ConfigError

NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "input": ("instruction", "prompt", "question", "input", "query", "problem", "user"),
    "output": ("output", "completion", "answer", "response", "solution", "assistant"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
}
# Beside a text, what it is classified as.
LABELS = ("label", "labels", "category", "intent", "class", "sentiment", "topic", "target")
PAIRS = {"premise": "hypothesis", "sentence1": "sentence2", "text": "text_pair"}  # a first text, and its second
KNOWN = frozenset(name for names in NAMES.values() for name in names)


def column_name(name: str) -> str:
    """A name without case or padding."""
    return " ".join(name.split()).casefold()


class _Respelled(str):
    """A cleaned name that knows how its file spelled it."""

    spelled: str


def _cleaned(name: str) -> str:
    if isinstance(name, _Respelled) or (plain := column_name(name)) == name:
        return name
    cleaned = _Respelled(plain)
    cleaned.spelled = name.strip()
    return cleaned


class Row(dict[str, Any]):
    """A record with its columns as the file spelled them. `row[name]` finds one in any letter case."""

    def __missing__(self, name: str) -> Any:
        for spelled, value in self.items():
            if column_name(spelled) == column_name(str(name)):
                return value
        raise KeyError(name)


def as_spelled(record: dict[str, Any]) -> Row:
    return Row((getattr(name, "spelled", name), value) for name, value in record.items())


def column_names(names: Iterable[str], where: str) -> list[str]:
    """Names without case or padding. Two that then match are an error, since either could be meant."""
    cleaned = [_cleaned(name) for name in names]
    seen = set()
    for name in filter(None, cleaned):
        if name in seen:
            raise ConfigError(f"{where}: two columns are named {name!r}. Rename one.")
        seen.add(name)
    return cleaned
