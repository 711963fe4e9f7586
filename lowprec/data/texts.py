"""An encoder's data: texts, or pairs of them, with their labels."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from lowprec.data.cases import Case
from lowprec.data.examples import IGNORED, Example, Examples
from lowprec.data.labels import AnswerTally
from lowprec.data.questions import DIGEST, answer_digest, question_digest
from lowprec.errors import ConfigError

PAIR_JOINER = "\n\n"  # between the two texts of a pair, where they must be one message
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}  # as in sentence-transformers
_CHARACTERS_A_TOKEN = 200  # far more than any has, so that a huge text is not tokenized only to be cut
_BATCH_TEXTS = 1024


class Encoded(NamedTuple):
    """A text's tokens, with the special ones."""

    ids: list[int]
    types: list[int]
    prompt_length: int
    is_truncated: bool


@dataclass
class EncoderTokenizer:
    """Tokenizes as sentence-transformers does, except that a special token which a text spells stays text."""

    backend: Tokenizer
    max_tokens: int
    prompts: dict[str, str] = field(default_factory=dict)  # by name
    default_prompt_name: str | None = None
    lower_case: bool = False
    stock: Any = None  # transformers' tokenizer, of a model in a folder
    chat_template = None

    def __post_init__(self) -> None:
        self.backend = Tokenizer.from_str(self.backend.to_str())  # a copy, since its settings change
        self.backend.no_padding()
        self.backend.encode_special_tokens = True

    def _prompt(self, kind: str | None) -> str:
        if kind is not None and kind not in _PROMPT_NAMES:
            raise ConfigError(f"kind must be {' or '.join(_PROMPT_NAMES)}, not {kind!r:.40}.")
        names = (*_PROMPT_NAMES.get(kind or "", ()), self.default_prompt_name or "")
        return next((self.prompts[name] for name in names if self.prompts.get(name)), "")

    def _cased(self, text: str) -> str:
        return text.lower() if self.lower_case else text

    def count(self, texts: Sequence[str], kind: str | None = None) -> list[int]:
        """The tokens of each whole text."""
        self.backend.no_truncation()
        return list(map(len, self.backend.encode_batch_fast([self._cased(self._prompt(kind) + t) for t in texts])))

    def encode(self, texts: Sequence[str | tuple[str, str]], kind: str | None = None) -> list[Encoded]:
        """Of a pair that is too long, the longer text is cut first."""
        prompt, most = self._prompt(kind), self.max_tokens * _CHARACTERS_A_TOKEN
        prompt_length = self.count([""], kind)[0] - 1 if prompt else 0  # all but the closing token
        self.backend.enable_truncation(self.max_tokens)
        results = []
        for start in range(0, len(texts), _BATCH_TEXTS):
            batch = [(text,) if isinstance(text, str) else text for text in texts[start : start + _BATCH_TEXTS]]
            cut = [[self._cased(part[:most]) for part in (prompt + first, *rest)] for first, *rest in batch]
            encodings = self.backend.encode_batch_fast([each[0] if len(each) == 1 else tuple(each) for each in cut])
            for parts, each in zip(batch, encodings, strict=True):
                is_truncated = bool(each.overflowing) or max(map(len, parts)) > most
                results.append(Encoded(each.ids, each.type_ids, min(prompt_length, len(each) - 1), is_truncated))
        return results

    def decode(self, ids: Sequence[int], **_: Any) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def save_pretrained(self, folder: Any) -> None:
        self.stock.save_pretrained(folder)


@dataclass(frozen=True, eq=False)
class TextRow:
    encoded: Encoded
    labels: tuple[str, ...] | None  # None where they are not known, and () where the text has none
    case: Case


@dataclass(frozen=True, eq=False)
class LabelledTexts(Examples):
    """Rows in memory, which take less than the embeddings that a run holds of them. No token is predicted."""

    rows: tuple[TextRow, ...] = ()
    tally: AnswerTally = field(default_factory=AnswerTally)
    is_multi_label: bool = False
    has_pairs: bool = False
    columns: dict[str, str] = field(default_factory=dict)  # that the texts were found in, by role
    unlabelled: tuple[TextRow, ...] = ()  # beside these

    @classmethod
    def of(cls, rows: Sequence[TextRow], input_template: str | None = None, **more: Any) -> "LabelledTexts":
        digest = hashlib.sha256()
        for row in rows:
            digest.update(json.dumps([row.encoded.ids, row.encoded.types, row.labels]).encode())
        lengths = np.array([len(row.encoded.ids) for row in rows], dtype=np.int32)
        return cls(
            None,  # type: ignore[arg-type]
            np.arange(len(rows)),
            lengths,
            np.zeros_like(lengths),
            digest.hexdigest(),
            questions=np.array([question_digest(row.case, input_template) for row in rows], DIGEST),
            expected=np.array([answer_digest(row.case) for row in rows], DIGEST),
            rows=tuple(rows),
            **more,
        )

    def with_unlabelled(self, rows: Sequence[TextRow]) -> "LabelledTexts":
        added = LabelledTexts.of(rows).fingerprint if rows else ""
        fingerprint = hashlib.sha256((self.fingerprint + added).encode()).hexdigest()
        return dataclasses.replace(self, unlabelled=tuple(rows), fingerprint=fingerprint)

    def __getitem__(self, index: int) -> Example:
        ids = torch.tensor(self.rows[index].encoded.ids)
        return Example(ids, torch.full_like(ids, IGNORED))

    @property
    def answers(self) -> AnswerTally:
        return self.tally

    @property
    def has_cases(self) -> bool:
        return True

    def cases(self) -> list[Case | None]:
        return [row.case for row in self.rows]

    def subset(self, indices: Sequence[int] | np.ndarray) -> "LabelledTexts":
        chosen: Any = super().subset(indices)
        return dataclasses.replace(chosen, rows=tuple(self.rows[index] for index in indices))


def label_flags(rows: Sequence[TextRow], labels: Sequence[str]) -> np.ndarray:
    """[rows, labels], set where the row has the label."""
    places, flags = {label: place for place, label in enumerate(labels)}, np.zeros((len(rows), len(labels)), bool)
    for index, row in enumerate(rows):
        flags[index, [places[label] for label in row.labels or () if label in places]] = True
    return flags
