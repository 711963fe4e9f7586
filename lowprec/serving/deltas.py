"""What is new in an answer after each step, before it takes the form of any one endpoint."""

import bisect
import json
import uuid
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lowprec.chat.tool_calls import Call, as_call
from lowprec.decoding.request import Request, TokenLogProbs
from lowprec.serving.jobs import Job
from lowprec.serving.worker import Progress

Finish = Literal["stop", "length", "tool_calls"]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON

    @classmethod
    def of(cls, call: Call) -> "ToolCall":
        identity = uuid.uuid4().hex[:9]  # Mistral's templates take back only nine letters or digits
        return cls(identity, call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False))


class Scored(NamedTuple):
    """A token, and the part of the answer's text that it wrote."""

    log_probs: TokenLogProbs
    offset: int
    text: str
    is_cut: bool  # by a stop text


@dataclass
class Delta:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Scored] = field(default_factory=list)
    finish: Finish | None = None


class Follower:
    """Follows one answer of a job. Told only of the end, it gives the whole answer."""

    def __init__(self, job: Job, index: int, request: Request, lists_end_token: bool = False) -> None:
        self._job, self._request, self._lists_end_token = job, request, lists_end_token
        self._prompt = job.prompts[index // job.form.n]
        self._characters = self._tokens = 0  # that have been told

    def delta(self, progress: Progress) -> Delta | None:
        """None if there is nothing to tell. Raises the answer's failure."""
        text = "" if self._job.must_call else progress.text
        delta = self._ending() if progress.is_finished else Delta(text)
        delta.reasoning = progress.reasoning
        if not (delta.text or delta.reasoning or delta.finish):
            return None
        self._characters += len(delta.text)
        if self._job.top_log_probs is not None and self._job.writes:
            delta.tokens = self._new_tokens(progress)
        return delta

    def _ending(self) -> Delta:
        job = self._job
        if self._request.failure:
            raise self._request.failure
        if not job.writes:
            return Delta(finish="length")
        answer = job.form.answer(self._prompt, self._request)
        if job.must_call and not answer.cut_short:
            return Delta(calls=[ToolCall.of(as_call(**json.loads(answer.text)))], finish="tool_calls")
        calls = [ToolCall.of(call) for call in answer.tool_calls[: job.most_calls]]
        finish: Finish = "length" if answer.cut_short else "tool_calls" if calls else "stop"
        return Delta(answer.content[self._characters :], calls=calls, finish=finish)

    def _new_tokens(self, progress: Progress) -> list[Scored]:
        """Those whose text has been told. One that is held back may yet prove to be part of a stop text."""
        request, written = self._request, self._request.text
        assert written
        # The engine may be ahead, but it only ever cuts text that has not been told.
        text = written.text if progress.is_finished else written.text[: self._characters]
        ends = written.ends[: progress.scored]
        if progress.is_finished and not written.met_stop:
            count = len(request.log_probs) if self._lists_end_token else len(request.tokens)
        else:
            # Up to the one that wrote the text's last character; before the end, only if that wrote no more.
            count = next((place + 1 for place, end in enumerate(ends) if end >= len(text)), len(ends)) if text else 0
            if count and not progress.is_finished and ends[count - 1] > len(text):
                count -= 1
        tokens = []
        for place in range(self._tokens, count):
            start = ends[place - 1] if place else 0
            end = ends[place] if place < len(ends) else start
            is_cut = progress.is_finished and written.met_stop and place == count - 1
            tokens.append(Scored(request.log_probs[place], start, text[start:end], is_cut))
        self._tokens = max(self._tokens, count)
        return tokens


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many answers it has."""

    prompt: int = 0
    written: int = 0
    cached: int = 0
    reasoning: int = 0

    @classmethod
    def of(cls, job: Job, requests: list[Request]) -> "Usage":
        firsts = requests[:: job.form.n]
        written = sum(len(request.tokens) for request in requests) if job.writes else 0
        before_text = (bisect.bisect(each.text.ends, 0) for each in requests if each.text and each.text.reasoning)
        read, cached = sum(len(each.prompt) for each in firsts), sum(each.cached for each in firsts)
        return cls(read, written, cached, sum(before_text))
