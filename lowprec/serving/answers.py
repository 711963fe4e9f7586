"""Follow a job's answers as the engine writes them."""

import bisect
import json

from lowprec.chat.tool_calls import as_call
from lowprec.decoding.request import Request
from lowprec.serving.bodies import CompletionBody, Json
from lowprec.serving.deltas import Delta, Finish, ToolCall, Usage
from lowprec.serving.jobs import Job
from lowprec.serving.logprobs import LogprobWriter, Scored
from lowprec.serving.worker import Progress


class Answers:
    def __init__(self, job: Job, logprobs: LogprobWriter) -> None:
        self.job, self.requests = job, job.requests()
        self._each = {
            request: _Answer(job, self.requests, index, logprobs) for index, request in enumerate(self.requests)
        }

    def deltas(self, steps: list[Progress]) -> list[Delta]:
        """For those steps that brought something to tell."""
        return [delta for progress in steps if (delta := self._each[progress.request].delta(progress))]

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many answers it has."""
        firsts, texts = self.requests[:: self.job.form.n], [request.text for request in self.requests]
        return Usage(
            prompt=sum(len(request.prompt) for request in firsts),
            written=sum(len(request.tokens) for request in self.requests) if self.job.writes else 0,
            cached=sum(request.cached for request in firsts),
            reasoning=sum(bisect.bisect(text.ends, 0) for text in texts if text and text.reasoning),
        )


class _Answer:
    """Told only of the end, it gives the whole answer."""

    def __init__(self, job: Job, requests: list[Request], index: int, logprobs: LogprobWriter) -> None:
        self._job, self._request, self._index, self._logprobs = job, requests[index], index, logprobs
        row = index // job.form.n
        self._prompt, self._scoring = job.prompts[row], requests[row * job.form.n]
        self._echo = job.echoes[row] if job.echoes else ""
        self._is_completion = isinstance(job.body, CompletionBody)
        self._has_begun = False
        self._characters = self._tokens = 0  # that have been told

    def delta(self, progress: Progress) -> Delta | None:
        text = "" if self._job.must_call else progress.text
        delta = self._ending() if progress.is_finished else Delta(text)
        delta.reasoning, delta.index = progress.reasoning, self._index
        if not (delta.text or delta.reasoning or delta.finish):
            return None
        self._characters += len(delta.text)
        if self._job.top_log_probs is not None:
            delta.logprobs = self._listed(self._new_tokens(progress) if self._job.writes else [])
        if not self._has_begun:
            delta.text, self._has_begun = self._echo + delta.text, True
        return delta

    def _listed(self, tokens: list[Scored]) -> Json | list[Json]:
        if not self._is_completion:
            return self._logprobs.for_chat(tokens)
        listed = self._logprobs.for_completion(tokens, len(self._echo))
        if self._has_begun or not self._job.echoes:
            return listed
        echoed = self._logprobs.for_prompt(self._prompt.ids[0], self._scoring.prompt_log_probs, self._echo)
        return {key: echoed[key] + listed[key] for key in listed}

    def _ending(self) -> Delta:
        job = self._job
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
            # A completion lists its end token, since lm-eval drops the last one of what it scores, whichever that is.
            count = len(request.log_probs) if self._is_completion else len(request.tokens)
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
