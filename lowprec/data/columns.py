"""The column names that lowprec recognises, and how names are compared."""

from collections.abc import Iterable

from lowprec.errors import ConfigError

NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "input": ("instruction", "prompt", "question", "input", "query", "problem", "user"),
    "output": ("output", "completion", "answer", "response", "solution", "assistant"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
}
LABELS = ("label", "category", "intent", "class", "sentiment", "topic")  # beside a text, what it is classified as
KNOWN = frozenset(name for names in NAMES.values() for name in names)


def column_name(name: str) -> str:
    """A name without case or padding."""
    return " ".join(name.split()).casefold()


def column_names(names: Iterable[str], where: str) -> list[str]:
    """Names without case or padding. Two that then match are an error, since either could be meant."""
    cleaned = [column_name(name) for name in names]
    seen = set()
    for name in filter(None, cleaned):
        if name in seen:
            raise ConfigError(f"{where}: two columns are named {name!r}. Rename one.")
        seen.add(name)
    return cleaned
