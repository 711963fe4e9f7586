"""Replies in the form of OpenAI's chat and completions endpoints: a chunk for each step of a stream, or one whole."""

import abc
import json
import time
import uuid
from collections.abc import Iterator

from lowprec.serving.bodies import Generating, Json
from lowprec.serving.deltas import Delta, Usage
from lowprec.serving.refusal import Refusal


def event(value: Json, name: str = "") -> str:
    """A server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(value)}\n\n"


class Reply(abc.ABC):
    """`count` answers from a model called `name`. A stream is an opening, steps, and a closing or failure."""

    def __init__(self, body: Generating, name: str, count: int) -> None:
        self._body, self._name, self._count = body, name, count
        self._id, self._created = uuid.uuid4().hex, int(time.time())

    @abc.abstractmethod
    def opening(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def step(self, delta: Delta) -> Iterator[str]: ...

    @abc.abstractmethod
    def closing(self, usage: Usage) -> Iterator[str]: ...

    @abc.abstractmethod
    def failure(self, refusal: Refusal) -> Iterator[str]:
        """The status has been sent by then, so clients look for this."""

    @abc.abstractmethod
    def whole(self, answers: list[Delta], usage: Usage) -> Json: ...


class _ChoicesReply(Reply):
    prefix: str
    kind: str

    @abc.abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    def _with(self, choices: list[Json]) -> Json:
        heading = {"id": f"{self.prefix}-{self._id}", "object": self.kind, "created": self._created}
        return heading | {"model": self._name, "choices": choices}

    def _choice(self, delta: Delta) -> Json:
        return {"index": delta.index, "finish_reason": delta.finish} | self._content(delta)

    def _usage(self, usage: Usage) -> Json:
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.written,
            "total_tokens": usage.prompt + usage.written,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def opening(self) -> Iterator[str]:
        yield from ()

    def step(self, delta: Delta) -> Iterator[str]:
        yield event(self._with([self._choice(delta)]))

    def closing(self, usage: Usage) -> Iterator[str]:
        if self._body.stream_options.include_usage:
            yield event(self._with([]) | {"usage": self._usage(usage)})
        yield "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> Iterator[str]:
        yield event(refusal.body())
        yield "data: [DONE]\n\n"

    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        in_order = sorted(answers, key=lambda answer: answer.index)
        return self._with(list(map(self._choice, in_order))) | {"usage": self._usage(usage)}


class ChatReply(_ChoicesReply):
    prefix = "chatcmpl"

    def __init__(self, body: Generating, name: str, count: int) -> None:
        super().__init__(body, name, count)
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"

    def opening(self) -> Iterator[str]:
        """Each answer begins with its role alone. OpenAI's client would count anything more twice."""
        opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return (event(self._with([{"index": index} | opening])) for index in range(self._count))

    def _content(self, delta: Delta) -> Json:
        streams = self._body.stream
        message: Json = {} if streams else {"role": "assistant", "reasoning_content": None}
        message["content"] = None if delta.calls and not delta.text else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        for place, call in enumerate(delta.calls):
            written = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            message.setdefault("tool_calls", []).append({"index": place} | written if streams else written)
        logprobs = None if delta.logprobs is None else {"content": delta.logprobs, "refusal": None}
        return {"delta" if streams else "message": message, "logprobs": logprobs}


class CompletionReply(_ChoicesReply):
    prefix, kind = "cmpl", "text_completion"

    def _content(self, delta: Delta) -> Json:
        return {"text": delta.text, "logprobs": delta.logprobs}
