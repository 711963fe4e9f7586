"""Each example as a question and its expected answer, for scoring."""

import pickle
import tempfile
import weakref
from array import array
from dataclasses import dataclass
from typing import Any

from lowprec.chat.messages import Conversation, Message, is_answer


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
