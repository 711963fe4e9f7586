"""What is asked of the answers to a prompt, beside their sampling, and what comes back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lowprec.chat.prompts import Prompt
from lowprec.chat.tool_calls import Call, CallForm, call_form
from lowprec.decoding.constraints import Grammar
from lowprec.decoding.request import Request
from lowprec.decoding.sampling import Sampling, random_stream
from lowprec.decoding.text import AnswerText, ReasoningParser, Speller
from lowprec.errors import RunError
from lowprec.notices import notice_once


@dataclass(frozen=True)
class Answer:
    """What a model made of a prompt."""

    text: str  # what the model wrote after any reasoning
    content: str  # the same without its tool calls
    tool_calls: list[Call] = field(default_factory=list)
    cut_short: bool = False  # by a length limit
    reasoning: str = ""
    before_text: str = ""  # the reasoning with its marks, as it was written

    @property
    def whole(self) -> str:
        """All that the model wrote."""
        return self.before_text + self.text


@dataclass(frozen=True)
class AnswerForm:
    """How many answers a prompt gets, where they end, and what they may be. `Generation.form` makes one."""

    tokenizer: Any
    end_tokens: list[int]
    stop: Sequence[str] = ()
    n: int = 1
    grammar: Grammar | None = None

    @functools.cached_property
    def _speller(self) -> Speller:
        return Speller(self.tokenizer)

    @functools.cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def call_form(self, prompt: Prompt) -> CallForm | None:
        """How the answer to `prompt` would write tool calls, if it is to be searched for any."""
        if not prompt.may_call or self.grammar:
            return None
        if (form := call_form(self.tokenizer, self.end_tokens)) is None:
            notice_once("lowprec cannot read this chat template's tool calls, so they are left in the answer's text.")
        return form

    def requests(self, prompt: Prompt, sampling: Sampling) -> list[Request]:
        """One for each answer, for an `Engine`."""
        calls = self.call_form(prompt)
        looked_for = [*self.stop, calls.written] if calls else self.stop
        specials = self._special_tokens.items() if looked_for else ()
        shown = {index: token for index, token in specials if any(token in text for text in looked_for)}
        held_from = calls.mark if calls else None
        if self.grammar and self.grammar.schema and self.grammar.schema.implies_values:
            held_from = "}"  # keys may have to go before it
        requests = []
        for index in range(self.n):
            parser = ReasoningParser(prompt.reasoning, self._special_tokens) if prompt.reasoning else None
            text = AnswerText(self._speller, self.stop, shown, held_from, self.grammar is not None, parser)
            mask = self.grammar.mask(prompt.reasoning, text) if self.grammar else None
            requests.append(Request(list(prompt.ids), sampling, random_stream(sampling.seed, index), mask, text))
        return requests

    def answer(self, prompt: Prompt, request: Request) -> Answer:
        """The result of one of `requests` that has finished."""
        if request.finish == "failed":
            raise RunError(request.failure)
        assert request.text
        text, form, is_cut = request.text.text, self.call_form(prompt), request.finish == "length"
        if self.grammar:
            text = text.rstrip()
            if self.grammar.schema and self.grammar.schema.implies_values and not is_cut:
                text = self.grammar.schema.completed_text(text)
        content, calls = form.parse(text, prompt.tools) if form else (text, [])
        before = request.text.parser.written if request.text.parser else ""
        return Answer(text, content, calls, is_cut, request.text.reasoning, before)
