"""From the engine's progress to OpenAI's JSON: a chunk for each step of a stream, or one whole reply."""

import json
import time
import uuid
from http import HTTPStatus
from typing import Any

from lowprec.chat.tool_calls import Call, as_call
from lowprec.decoding.request import Request
from lowprec.serving.jobs import Job
from lowprec.serving.logprobs import LogprobWriter
from lowprec.serving.refusal import Refusal
from lowprec.serving.worker import Progress

Json = dict[str, Any]


def _on_the_wire(call: Call) -> Json:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    identity = uuid.uuid4().hex[:9]  # Mistral's templates take back only nine letters or digits
    return {"id": identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


class _Choice:
    """One answer, and how much of it the client has been told."""

    def __init__(self, job: Job, index: int, logprobs: LogprobWriter) -> None:
        self._job, self._index, self._logprobs = job, index, logprobs
        self._prompt = job.prompts[index // job.form.n]
        self._echo = job.echoes[index // job.form.n] if job.echoes else ""
        self._has_begun = False
        self._characters = self._log_probs_sent = self._offset = 0

    def news(self, progress: Progress) -> Json | None:
        """What is new, as an item of `choices`. Told only of the end, it gives the whole answer."""
        job = self._job
        calls: list[Call] = []
        text, finish = progress.text, None
        if progress.is_finished:
            text, calls, finish = self._ending(progress.request)
        elif job.must_call:
            text = ""
        if not (text or progress.reasoning or progress.is_finished):
            return None
        self._characters += len(text)
        choice: Json = {"index": self._index, "logprobs": self._new_logprobs(progress), "finish_reason": finish}
        has_begun, self._has_begun = self._has_begun, True
        if not job.is_chat:
            return choice | {"text": text if has_begun else self._echo + text}
        message: Json = {} if job.streams else {"role": "assistant"}
        message["content"] = None if calls and not text else text
        if progress.reasoning:
            message["reasoning_content"] = progress.reasoning
        if calls and job.streams:
            message["tool_calls"] = [{"index": index} | _on_the_wire(call) for index, call in enumerate(calls)]
        elif calls:
            message["tool_calls"] = [_on_the_wire(call) for call in calls]
        return choice | {"delta" if job.streams else "message": message}

    def _ending(self, request: Request) -> tuple[str, list[Call], str]:
        """The rest of the text, the tool calls, and why the answer ended."""
        job = self._job
        if request.finish == "failed":
            raise Refusal(str(request.failure), HTTPStatus.INTERNAL_SERVER_ERROR)
        if not job.writes:
            return "", [], "length"
        answer = job.form.answer(self._prompt, request)
        if answer.cut_short:
            return answer.content[self._characters :], answer.tool_calls[: job.most_calls], "length"
        if job.must_call:
            return "", [as_call(**json.loads(answer.text))], "tool_calls"
        calls = answer.tool_calls[: job.most_calls]
        return answer.content[self._characters :], calls, "tool_calls" if calls else "stop"

    def _new_logprobs(self, progress: Progress) -> Json | None:
        job, request = self._job, progress.request
        if job.top_log_probs is None:
            return None
        if job.is_chat:  # which lists the content's tokens, and so not the one that ended it
            end = len(request.tokens) if progress.is_finished else progress.scored
        else:
            end = progress.scored if job.writes else 0
        scored, self._log_probs_sent = request.log_probs[self._log_probs_sent : end], end
        if job.is_chat:
            return self._logprobs.for_chat(scored)
        first = []
        if request.wants_prompt_log_probs and not self._has_begun:
            first, scored = request.prompt[:1], request.prompt_log_probs + scored
        written = self._logprobs.for_completion(first, scored, self._offset)
        self._offset += sum(map(self._logprobs.characters, [*first, *(each.token for each in scored)]))
        return written


class Reply:
    """The reply to one job, from a model called `name`."""

    def __init__(self, job: Job, name: str, logprobs: LogprobWriter) -> None:
        self._job, self.requests = job, job.requests()
        self._choices = {request: _Choice(job, index, logprobs) for index, request in enumerate(self.requests)}
        chat_kind = "chat.completion.chunk" if job.streams else "chat.completion"
        self._heading = {
            "id": f"{'chatcmpl' if job.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if job.is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    def opening_chunks(self) -> list[Json]:
        """A chat's answers each begin with their role alone. OpenAI's client would count anything more twice."""
        opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        indices = range(len(self.requests)) if self._job.is_chat else ()
        return [self._heading | {"choices": [{"index": index} | opening]} for index in indices]

    def chunk(self, progress: Progress) -> Json | None:
        """None if that step brought nothing to tell."""
        choice = self._choices[progress.request].news(progress)
        return choice and self._heading | {"choices": [choice]}

    def usage_chunk(self) -> Json:
        """Once all have finished. A prompt counts once, however many answers it has."""
        firsts = self.requests[:: self._job.form.n]
        read = sum(len(request.prompt) for request in firsts)
        written = sum(len(request.tokens) for request in self.requests) if self._job.writes else 0
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        cached = {"prompt_tokens_details": {"cached_tokens": sum(request.cached for request in firsts)}}
        return self._heading | {"choices": [], "usage": usage | cached}

    def whole(self, endings: list[Progress]) -> Json:
        choices = filter(None, (self._choices[ending.request].news(ending) for ending in endings))
        return self.usage_chunk() | {"choices": sorted(choices, key=lambda choice: choice["index"])}
