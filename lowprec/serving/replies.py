"""Replies in the form of OpenAI's chat and completions endpoints: a chunk for each step of a stream, or one whole."""

import abc
import json
import time
import uuid
from collections.abc import Iterator

from lowprec.serving.bodies import Json
from lowprec.serving.deltas import Delta, Follower, Usage
from lowprec.serving.jobs import Job
from lowprec.serving.logprobs import LogprobWriter
from lowprec.serving.refusal import Refusal
from lowprec.serving.worker import Progress


def event(value: Json, name: str = "") -> str:
    """A server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(value)}\n\n"


class Reply(abc.ABC):
    """The reply to one job, from a model called `name`. A stream has an opening, steps, and a closing or failure."""

    lists_end_token = False

    def __init__(self, job: Job, name: str, logprobs: LogprobWriter) -> None:
        self.job, self.requests, self._name, self._logprobs = job, job.requests(), name, logprobs
        self._indices = {request: index for index, request in enumerate(self.requests)}
        self._followers = [
            Follower(job, index, request, self.lists_end_token) for request, index in self._indices.items()
        ]
        self._id, self._created = uuid.uuid4().hex, int(time.time())

    @property
    def usage(self) -> Usage:
        return Usage.of(self.job, self.requests)

    def _delta(self, progress: Progress) -> tuple[int, Delta | None]:
        index = self._indices[progress.request]
        return index, self._followers[index].delta(progress)

    @abc.abstractmethod
    def opening(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def step(self, progress: Progress) -> Iterator[str]: ...

    @abc.abstractmethod
    def closing(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def failure(self, refusal: Refusal) -> Iterator[str]:
        """The status has been sent by then, so clients look for this."""

    @abc.abstractmethod
    def whole(self, endings: list[Progress]) -> Json: ...


class _ChoicesReply(Reply):
    prefix: str
    kind: str

    @abc.abstractmethod
    def _choice(self, index: int, delta: Delta) -> Json: ...

    def _with(self, choices: list[Json]) -> Json:
        heading = {"id": f"{self.prefix}-{self._id}", "object": self.kind, "created": self._created}
        return heading | {"model": self._name, "choices": choices}

    def _choices(self, progress: Progress) -> list[Json]:
        index, delta = self._delta(progress)
        return [{"index": index, "finish_reason": delta.finish} | self._choice(index, delta)] if delta else []

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.written,
            "total_tokens": usage.prompt + usage.written,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def opening(self) -> Iterator[str]:
        yield from ()

    def step(self, progress: Progress) -> Iterator[str]:
        if choices := self._choices(progress):
            yield event(self._with(choices))

    def closing(self) -> Iterator[str]:
        if self.job.body.stream_options.include_usage:
            yield event(self._with([]) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> Iterator[str]:
        yield event(refusal.body())
        yield "data: [DONE]\n\n"

    def whole(self, endings: list[Progress]) -> Json:
        choices = [choice for ending in endings for choice in self._choices(ending)]
        return self._with(sorted(choices, key=lambda choice: choice["index"])) | {"usage": self._usage()}


class ChatReply(_ChoicesReply):
    prefix = "chatcmpl"

    def __init__(self, job: Job, name: str, logprobs: LogprobWriter) -> None:
        super().__init__(job, name, logprobs)
        self.kind = "chat.completion.chunk" if job.body.stream else "chat.completion"

    def opening(self) -> Iterator[str]:
        """Each answer begins with its role alone. OpenAI's client would count anything more twice."""
        opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return (event(self._with([{"index": index} | opening])) for index in range(len(self.requests)))

    def _choice(self, index: int, delta: Delta) -> Json:
        streams = self.job.body.stream
        message: Json = {} if streams else {"role": "assistant", "reasoning_content": None}
        message["content"] = None if delta.calls and not delta.text else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        for place, call in enumerate(delta.calls):
            written = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            message.setdefault("tool_calls", []).append({"index": place} | written if streams else written)
        logprobs = None
        if self.job.top_log_probs is not None:
            logprobs = {"content": self._logprobs.for_chat(delta.tokens), "refusal": None}
        return {"delta" if streams else "message": message, "logprobs": logprobs}


class CompletionReply(_ChoicesReply):
    prefix, kind = "cmpl", "text_completion"
    lists_end_token = True  # lm-eval drops the last token of what it scores, whichever that is

    def __init__(self, job: Job, name: str, logprobs: LogprobWriter) -> None:
        super().__init__(job, name, logprobs)
        self._begun: set[int] = set()

    def _choice(self, index: int, delta: Delta) -> Json:
        job = self.job
        echo = job.echoes[index // job.form.n] if job.echoes else ""
        is_first, logprobs = index not in self._begun, None
        self._begun.add(index)
        if job.top_log_probs is not None:
            logprobs = self._logprobs.for_completion(delta.tokens, len(echo))
            if job.echoes and is_first:
                scoring = self.requests[index - index % job.form.n]
                echoed = self._logprobs.for_prompt(scoring.prompt[0], scoring.prompt_log_probs, echo)
                logprobs = {key: echoed[key] + logprobs[key] for key in logprobs}
        return {"text": echo + delta.text if is_first else delta.text, "logprobs": logprobs}
