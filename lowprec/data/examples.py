"""Tokenized examples, kept in a temporary file so that memory does not grow with the text."""

import datetime
import hashlib
import tempfile
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lowprec.data.cases import AnswerTally, Case, CaseFile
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

    def __len__(self) -> int:
        return len(self._lengths)

    def append(self, ids: Sequence[int], trained: np.ndarray, case: Case | None = None) -> None:
        """Add an example. `trained` has a flag for each id."""
        tokens = np.asarray(ids, dtype="<i4")
        data = np.where(trained, tokens, ~tokens).tobytes()
        self._digest.update(len(tokens).to_bytes(4, "little") + data)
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
            self.answers.add(case)
        self._lengths.append(len(tokens))
        self._trained.append(int(np.count_nonzero(trained)))

    def finish(self, day: datetime.date | None = None) -> "Examples":
        """All that was appended."""
        lengths, trained = np.asarray(self._lengths), np.asarray(self._trained)
        starts = np.cumsum(lengths, dtype=np.int64)
        starts -= lengths
        return Examples(self, starts, lengths, trained, self._digest.hexdigest(), day, self.per_row)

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

    def cases(self) -> list[Case | None]:
        """Each example's question and expected answer; None for plain text."""
        if (kept := self._tokens.cases) is None:
            raise ConfigError("This recipe cannot score answers: it must call load_examples with keep_cases=True.")
        return [kept.read(row) for row in self._tokens.rows_at(self._starts).tolist()]

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        """The examples at `indices`, in that order."""
        chosen = np.ascontiguousarray(indices, dtype="<i8")
        fingerprint = hashlib.sha256(self.fingerprint.encode() + chosen.tobytes()).hexdigest()
        starts, lengths, trained = self._starts[chosen], self.lengths[chosen], self.trained[chosen]
        return replace(self, _starts=starts, lengths=lengths, trained=trained, fingerprint=fingerprint)

    def firsts(self) -> "Examples":
        """One example of each row: of a pair, the chosen answer."""
        return self if self.per_row == 1 else replace(self.subset(range(0, len(self), self.per_row)), per_row=1)

    def count_also_in(self, others: "Examples") -> int:
        """How many of these have the very tokens of one of `others`."""
        own = Counter(hash(each.input_ids.numpy().tobytes()) for each in self)
        return sum(own.pop(hash(each.input_ids.numpy().tobytes()), 0) for each in others)

    def split(self, fraction: float, seed: int) -> tuple["Examples", "Examples"]:
        """Training and validation examples, each in the file's order. Any fraction above 0 holds out at least one."""
        if not 0 <= fraction < 1:
            raise ConfigError(f"val_fraction must be at least 0 and below 1, not {fraction}.")
        rows = np.arange(len(self)).reshape(-1, self.per_row)
        held = max(1, round(fraction * len(rows))) if fraction else 0
        if held >= len(rows):
            raise ConfigError(f"val_fraction={fraction} leaves none of {len(rows)} example(s) to train on. Lower it.")
        # NumPy promises a stable stream for its bit generators only, and a resumed run must get the same split.
        order = np.argsort(np.random.PCG64(seed).random_raw(len(rows)), kind="stable")
        return self.subset(rows[np.sort(order[held:])].flatten()), self.subset(rows[np.sort(order[:held])].flatten())
