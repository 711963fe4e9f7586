"""Tokenized examples, kept in a temporary file so that memory does not grow with the text."""

import datetime
import hashlib
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from lowprec.data.cases import Case, CaseFile
from lowprec.data.labels import AnswerTally
from lowprec.data.questions import DIGEST, Seen, answer_digest, digest, question_digest, system_digest
from lowprec.data.splits import held_out_rows
from lowprec.errors import ConfigError, RunError

IGNORED = -100


@dataclass(frozen=True)
class Example:
    """The token ids of one conversation or window of text, and which of them are trained."""

    input_ids: torch.Tensor
    labels: torch.Tensor  # unshifted; -100 where not trained, and always first


class TokenFile:
    """Examples end to end, as int32. An untrained token is stored as `~id`, so its sign is its label."""

    def __init__(self, keep_cases: bool = False, template_args: dict[str, Any] | None = None, per_row: int = 1) -> None:
        self.per_row = per_row  # examples that come from one row, one after another
        self.answers, self.cases = AnswerTally(template_args), CaseFile() if keep_cases else None
        self._file = tempfile.TemporaryFile(prefix="lowprec-tokens-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._digest = hashlib.sha256()
        self._lengths, self._trained = array("i"), array("i")
        self._questions, self._systems, self._answers = array("Q"), array("Q"), array("Q")  # digests

    def __len__(self) -> int:
        return len(self._lengths)

    def append(
        self, ids: Sequence[int], trained: np.ndarray, case: Case | None = None, question: int | None = None
    ) -> None:
        """Add an example. `trained` has a flag for each id. `question` is a digest: by default the case's."""
        tokens = np.asarray(ids, dtype="<i4")
        data = np.where(trained, tokens, ~tokens).tobytes()
        self._digest.update(len(tokens).to_bytes(4, "little") + data)
        if question is None:
            question = question_digest(case) if case else digest(tokens.tobytes())
        try:
            while data:
                data = data[self._file.write(data) :]
            if self.cases:
                self.cases.append(case)
        except OSError as error:
            raise RunError(
                f"Cannot keep the dataset's tokens in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to a larger disk."
            ) from None
        if len(self) % self.per_row == 0:
            self.answers.add(case, question)
        self._questions.append(question)
        self._systems.append(system_digest(case) if case else 0)
        self._answers.append(answer_digest(case) if case else 0)
        self._lengths.append(len(tokens))
        self._trained.append(int(np.count_nonzero(trained)))

    def finish(self, day: datetime.date | None = None) -> "Examples":
        """All that was appended."""
        lengths, trained = np.asarray(self._lengths), np.asarray(self._trained)
        starts = np.cumsum(lengths, dtype=np.int64)
        starts -= lengths
        digests = self._question_digests(), np.asarray(self._answers, DIGEST)
        return Examples(self, starts, lengths, trained, self._digest.hexdigest(), day, self.per_row, *digests)

    def _question_digests(self) -> np.ndarray:
        """Where all rows ask the same, as in "Summarize it.", their system prompts hold the questions."""
        questions, systems = np.asarray(self._questions, DIGEST), np.asarray(self._systems, DIGEST)
        if (questions == questions[:1]).all() and (systems != systems[:1]).any():
            return questions ^ systems
        return questions

    def rows_at(self, starts: np.ndarray) -> np.ndarray:
        """The numbers of the examples that begin at those tokens."""
        return np.searchsorted(np.cumsum(self._lengths, dtype=np.int64), starts, side="right")

    def read(self, start: int, length: int) -> Example:
        """The example of `length` tokens that begins at token `start`."""
        with self._lock:
            self._file.seek(4 * start)
            stored = torch.from_numpy(np.frombuffer(self._file.read(4 * length), dtype="<i4").astype(np.int64))
        return Example(torch.where(stored < 0, ~stored, stored), stored.masked_fill(stored < 0, IGNORED))


@dataclass(frozen=True, eq=False)
class Examples:
    """A tokenized dataset: a sequence of `Example`, read from disk as each is asked for."""

    _tokens: TokenFile
    _starts: np.ndarray
    lengths: np.ndarray  # tokens in each example
    trained: np.ndarray  # of which trained; at least 1
    fingerprint: str  # of the ids and labels, so it follows the content and not the path
    day: datetime.date | None = None  # the date that the chat template was given, if it reads one
    per_row: int = 1  # 2 where each example is followed by a worse answer to its prompt
    questions: np.ndarray = field(default_factory=lambda: np.empty(0, DIGEST))  # a digest for each example
    expected: np.ndarray = field(default_factory=lambda: np.empty(0, DIGEST))  # and one of its answer

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return self._tokens.read(int(self._starts[index]), int(self.lengths[index]))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @property
    def answers(self) -> AnswerTally:
        """Of the whole dataset that these examples are from."""
        return self._tokens.answers

    @property
    def has_cases(self) -> bool:
        return self._tokens.cases is not None

    def cases(self) -> list[Case | None]:
        """Each example's question and expected answer; None for plain text."""
        if (kept := self._tokens.cases) is None:
            raise ConfigError("This recipe cannot score answers: it must call load_examples with keep_cases=True.")
        return [kept.read(row) for row in self._tokens.rows_at(self._starts).tolist()]

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        """The examples at `indices`, in that order."""
        chosen = np.ascontiguousarray(indices, dtype="<i8")
        fingerprint = hashlib.sha256(self.fingerprint.encode() + chosen.tobytes()).hexdigest()
        arrays = ("_starts", "lengths", "trained", "questions", "expected")
        return replace(self, fingerprint=fingerprint, **{name: getattr(self, name)[chosen] for name in arrays})

    def firsts(self) -> "Examples":
        """One example of each row: of a pair, the chosen answer."""
        return self if self.per_row == 1 else replace(self.subset(range(0, len(self), self.per_row)), per_row=1)

    def divide(self, flags: np.ndarray) -> tuple["Examples", "Examples"]:
        """The rows whose flag is not set, and those whose flag is, each in the file's order."""
        rows = np.arange(len(self)).reshape(-1, self.per_row)
        return self.subset(rows[~flags].flatten()), self.subset(rows[flags].flatten())

    def new_and_learned(self, seen: Seen) -> tuple["Examples", "Examples"]:
        """The rows whose question a model has not been trained on, and the others."""
        return self.divide(seen.has_learned(self.firsts().questions))

    def split(self, fraction: float, seed: int, seen: Seen | None = None) -> tuple["Examples", "Examples"]:
        """Training and validation examples. Any fraction above 0 holds out at least one, and none that is `seen`."""
        rows = self.firsts()
        labels = rows.expected if self.answers.are_classes else None
        return self.divide(held_out_rows(rows.questions, labels, fraction, seed, seen or Seen()))
