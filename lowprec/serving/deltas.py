"""What is new in an answer, and what it cost, before either takes the form of any one endpoint."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lowprec.chat.tool_calls import Call

Finish = Literal["stop", "length", "tool_calls"]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON

    @classmethod
    def of(cls, call: Call) -> "ToolCall":
        identity = uuid.uuid4().hex[:9]  # Mistral's templates take back only nine letters or digits
        return cls(identity, call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False))


@dataclass
class Delta:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: Any = None  # as JSON: a chat's list of tokens, or a completion's lists
    finish: Finish | None = None
    index: int = 0  # of the answer


@dataclass(frozen=True)
class Usage:
    """Numbers of tokens."""

    prompt: int = 0
    written: int = 0
    cached: int = 0
    reasoning: int = 0
