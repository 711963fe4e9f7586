"""The account of a dataset: which files and columns were read, and what became of the records."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from lowprec.readers.sources import Listing

_MOST_NAMED = 40


def _some(names: list[str]) -> str:
    """`names`, or the first of very many and a count."""
    shown = ", ".join(f"{name:.80}" for name in names[:_MOST_NAMED])
    return shown if len(names) <= _MOST_NAMED else f"{shown} and {len(names) - _MOST_NAMED:,} more"


@dataclass
class Summary:
    """Filled in as a dataset is read. The dicts stand for sets that keep their order."""

    listing: Listing = field(default_factory=Listing)
    opened: list[Path] = field(default_factory=list)
    readings: dict[str, None] = field(default_factory=dict)  # as in "input=question, output=answer"
    unread_columns: dict[str, None] = field(default_factory=dict)
    unread_keys: dict[str, None] = field(default_factory=dict)  # of messages
    advice: dict[str, None] = field(default_factory=dict)
    tally: Counter[str] = field(default_factory=Counter)  # of examples that were cut or dropped, by cause
    text_columns: dict[str, str] = field(default_factory=dict)  # the first file's input and pair, by role
    max_length: int | None = None  # where a form has a limit of its own
    _flaws: Counter[str] = field(default_factory=Counter)
    _first_flawed: dict[str, str] = field(default_factory=dict)
    _in_this_pair: set[str] | None = None

    def begin_pair(self) -> None:
        """Both sides of a pair are one record, so from here each flaw counts once."""
        self._in_this_pair = set()

    def flaw(self, what: str, where: str) -> None:
        """Count a record that is used, but not whole. `what` follows "in 3 records,"."""
        if self._in_this_pair is not None:
            if what in self._in_this_pair:
                return
            self._in_this_pair.add(what)
        self._flaws[what] += 1
        self._first_flawed.setdefault(what, where)

    def note_respellings(self, respellings: dict[str, str]) -> None:
        changes = _some([f"{spelling!r} as {label!r}" for spelling, label in sorted(respellings.items())])
        self.advice[f"Each label has one spelling, so these are read as another: {changes}."] = None

    def losses(self, max_length: int | None) -> list[str]:
        """The examples that were cut or dropped."""
        max_length = self.max_length or max_length
        phrases = {
            "truncated": f"truncated to {max_length} tokens",
            "cut off": f"dropped, as no answer starts within {max_length} tokens (raise max_seq_len)",
            "empty": "dropped for an empty input or answer",
            "untrained": "dropped, as each answer is marked not to be trained",
            "alike": "dropped, as both answers are the same" + (f" within {max_length} tokens" if max_length else ""),
            "unlabelled": "more with no label",
            "rejected": "dropped as rejected answers",
        }
        return [f"{self.tally[kind]:,} {phrase}" for kind, phrase in phrases.items() if self.tally[kind]]

    def columns(self, others: str = "not using") -> str:
        """Which columns were read as what, and which were not read."""
        unread = [f"{others} {_some(list(self.unread_columns))}"] if self.unread_columns else []
        return "; ".join([*self.readings, *unread])

    def _file_lines(self) -> list[str]:
        listing = self.listing

        def names(paths: list[Path]) -> str:
            return _some([str(path.relative_to(listing.folder) if listing.folder else path) for path in paths])

        passed_over = listing.passed_over | dict.fromkeys(listing.files[len(self.opened) :], "past max_examples")
        if not listing.folder and not passed_over and len(self.opened) < 2:
            return []
        lines = [f"Read: {names(self.opened)}."]
        for reason in dict.fromkeys(passed_over.values()):
            lines.append(f"Not read ({reason}): {names([path for path, why in passed_over.items() if why == reason])}.")
        return lines

    def details(self) -> list[str]:
        """The lines that follow the summary's first."""
        lines = self._file_lines()
        if self.unread_keys:
            lines.append(f"Not using these keys of messages: {_some(list(self.unread_keys))}.")
        for what, count in self._flaws.items():
            lines.append(f"In {count:,} record(s), {what} (first: {self._first_flawed[what]}).")
        return [*lines, *self.advice]
