"""Each example as a question and its expected answer, for scoring; and the labels among those answers."""

import pickle
import tempfile
import weakref
from array import array
from dataclasses import dataclass
from typing import Any

from lowprec.data.messages import Conversation, Message, is_answer
from lowprec.data.remembered import MAX_LABELS

_MAX_LABEL_LENGTH = 200
_FEW_LABELS = 32  # so few answers are labels even if they do not repeat


@dataclass(frozen=True)
class Case:
    """A conversation up to its last answer, that answer, and the row that they came from."""

    messages: list[Message]
    tools: list[dict]
    expected: str
    expected_calls: list[dict]
    record: dict[str, Any]
    where: str

    @classmethod
    def of(cls, conversation: Conversation, record: dict[str, Any], where: str) -> "Case":
        last = max(index for index, message in enumerate(conversation.messages) if is_answer(message))
        answer, asked = conversation.messages[last], conversation.messages[:last]
        return cls(asked, conversation.tools, answer["content"], answer.get("tool_calls", []), record, where)


class CaseFile:
    """Cases in a private temporary file, so that memory does not grow with them. Plain text has None."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="lowprec-cases-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")

    def append(self, case: Case | None) -> None:
        self._starts.append(self._file.tell())
        pickle.dump(case, self._file)

    def read(self, row: int) -> Case | None:
        self._file.seek(self._starts[row])
        return pickle.load(self._file)


class AnswerTally:
    """What a dataset's answers are like."""

    def __init__(self, template_args: dict[str, Any] | None = None) -> None:
        self.template_args = template_args or {}  # with which they were asked for
        self.calls_tools = False
        self._count = 0
        self._distinct: set[str] | None = set()  # None once they cannot be labels

    def add(self, case: Case | None) -> None:
        self._count += 1
        self.calls_tools |= bool(case and case.expected_calls)
        label = case.expected.strip() if case and not case.expected_calls else ""
        if self._distinct is None or not 0 < len(label) <= _MAX_LABEL_LENGTH or len(self._distinct) > MAX_LABELS:
            self._distinct = None
        else:
            self._distinct.add(label)

    @property
    def labels(self) -> list[str] | None:
        """The distinct answers, if they are short, and few or repeated. Others are the user's data, and stay so."""
        most = min(MAX_LABELS, max(_FEW_LABELS, self._count // 2))
        return sorted(self._distinct) if self._distinct and len(self._distinct) <= most else None
