"""Digests of questions and answers, by which rows are compared within a dataset and from one run to the next."""

import base64
import hashlib
import json
import unicodedata
from dataclasses import dataclass

import numpy as np

from lowprec.data.cases import Case
from lowprec.data.column_templates import input_frame, template_columns, unframed
from lowprec.data.labels import label_key
from lowprec.readers.columns import column_name

DIGEST = np.dtype("<u8")


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def text_digest(*texts: str) -> int:
    """The same whatever the letter case and the spacing."""
    plain = ("".join(unicodedata.normalize("NFC", text).casefold().split()) for text in texts)
    return digest("\n".join(plain).encode(errors="backslashreplace"))


def question_digest(case: Case, input_template: str | None = None) -> int:
    """Of what the user said. A system prompt or a template's own words may be edited, and it is the same question."""
    columns = template_columns(input_template or "")
    cells = [str(cell) for name, cell in sorted(case.record.items()) if column_name(name) in columns]
    said = [message["content"] for message in case.messages if message["role"] not in ("system", "assistant")]
    if frame := input_frame(input_template):
        said = [unframed(text, frame) for text in said]
    return text_digest(*(cells or said))


def system_digest(case: Case) -> int:
    return text_digest(*(message["content"] for message in case.messages if message["role"] == "system"))


def answer_digest(case: Case) -> int:
    calls = [json.dumps(call.get("function"), sort_keys=True, default=str) for call in case.expected_calls]
    return text_digest(label_key(case.expected), *calls)


def _packed(digests: np.ndarray) -> str:
    return base64.b64encode(digests.astype(DIGEST).tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), DIGEST)


@dataclass(frozen=True)
class Seen:
    """The questions that a model and its ancestors were trained on, with their answers, and those last held out.

    Each field is 64-bit digests in base64. A guessed question can be checked against them, so they are never uploaded.
    """

    questions: str = ""
    answers: str = ""
    held_out: str = ""

    def __post_init__(self) -> None:
        if len(_unpacked(self.questions)) != len(_unpacked(self.answers)):
            raise ValueError("its questions and answers do not pair up")
        _unpacked(self.held_out)

    def has_learned(self, questions: np.ndarray) -> np.ndarray:
        return np.isin(questions, _unpacked(self.questions))

    def has_held_out(self, questions: np.ndarray) -> np.ndarray:
        return np.isin(questions, _unpacked(self.held_out))

    def is_corrected_by(self, questions: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """For each row, whether the model learned its question with another answer."""
        pairs = _unpacked(self.questions) ^ (_unpacked(self.answers) >> 1)
        return self.has_learned(questions) & ~np.isin(questions ^ (answers >> 1), pairs)

    def after(self, questions: np.ndarray, answers: np.ndarray, held_out: np.ndarray | None) -> "Seen":
        """Once these rows are learned too. With no `held_out` of its own, a run leaves the earlier ones."""
        old_questions, old_answers = _unpacked(self.questions), _unpacked(self.answers)
        kept = ~np.isin(old_questions, questions)
        held = np.setdiff1d(_unpacked(self.held_out) if held_out is None else held_out, questions)
        return Seen(
            _packed(np.concatenate([old_questions[kept], questions])),
            _packed(np.concatenate([old_answers[kept], answers])),
            _packed(held),
        )
