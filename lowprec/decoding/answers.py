"""What is asked of the answers to a prompt, beside their sampling, and what comes back."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from lowprec.chat.prompts import Prompt
from lowprec.chat.tool_calls import Call, CallForm, call_form, function_of
from lowprec.decoding.constraints import Grammar
from lowprec.decoding.label_tracking import LabelIndex, LabelTracker
from lowprec.decoding.request import Request
from lowprec.decoding.sampling import Sampling, random_stream
from lowprec.decoding.text import AnswerText, ReasoningParser, Speller
from lowprec.errors import RunError
from lowprec.json_schema import Schema
from lowprec.labels.classification import Classification, Labeller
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
    classification: Classification | None = None  # of an answer that was held to the model's labels

    @property
    def whole(self) -> str:
        """All that the model wrote."""
        return self.before_text + self.text


def _are_offered(calls: list[Call], prompt: Prompt) -> bool:
    names = [function_of(tool).get("name") for tool in prompt.tools]
    return all(call["function"]["name"] in names for call in calls)


def _check_value(text: str, schema: Schema) -> None:
    """The grammar leaves a call's arguments free unless they are JSON, so the call may prove unreadable."""
    try:
        is_valid = schema.fault(schema.completed(json.loads(text))) is None
    except json.JSONDecodeError:
        is_valid = False
    if not is_valid:
        raise RunError("The model began a tool call, and wrote it wrongly. Ask again, or set tool_choice.")


@dataclass(frozen=True)
class AnswerForm:
    """How many answers a prompt gets, where they end, and what they may be. `Generation.form` makes one."""

    tokenizer: Any
    end_tokens: list[int]
    stop: Sequence[str] = ()
    n: int = 1
    grammar: Grammar | None = None
    keeps_spaces: bool = False  # around a constrained answer, as text that continues a prompt must
    labeller: Labeller | None = None  # if the grammar is that of the model's labels
    # By request, which lets go of its mask as it ends.
    _trackers: WeakKeyDictionary[Request, LabelTracker] = field(default_factory=WeakKeyDictionary, compare=False)

    @functools.cached_property
    def _label_index(self) -> LabelIndex | None:
        return LabelIndex(self.labeller, self.tokenizer, self.end_tokens) if self.labeller else None

    @functools.cached_property
    def _speller(self) -> Speller:
        return Speller(self.tokenizer)

    @functools.cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def call_form(self, prompt: Prompt) -> CallForm | None:
        """How the answer to `prompt` would write tool calls, if it is to be searched for any."""
        if not prompt.may_call:
            return None
        if self.grammar:
            return self.grammar.calls
        if (form := call_form(self.tokenizer, self.end_tokens)) is None:
            notice_once("lowprec cannot read this chat template's tool calls, so they are left in the answer's text.")
        return form

    def requests(self, prompt: Prompt, sampling: Sampling) -> list[Request]:
        """One for each answer, for an `Engine`."""
        calls = self.call_form(prompt)
        looked_for = [*self.stop, calls.written] if calls else self.stop
        specials = self._special_tokens.items() if looked_for else ()
        shown = {index: token for index, token in specials if any(token in text for text in looked_for)}
        held_from, held_ending = calls.mark if calls else None, ""
        if (schema := self.grammar and self.grammar.schema) and schema.implies_values:  # keys may go before a brace
            if schema.implies_inner_values:
                held_from = "" if calls else "}"
            else:
                held_ending = "}"
        trim = self.grammar is not None and not self.keeps_spaces
        requests = []
        for index in range(self.n):
            parser = ReasoningParser(prompt.reasoning, self._special_tokens) if prompt.reasoning else None
            text = AnswerText(self._speller, self.stop, shown, held_from, trim, parser, held_ending)
            mask = self.grammar.mask(prompt.reasoning, text) if self.grammar else None
            requests.append(Request(list(prompt.ids), sampling, random_stream(sampling.seed, index), mask, text))
            if mask and self._label_index:
                requests[-1].mask = self._trackers[requests[-1]] = LabelTracker(mask, text, self._label_index)
        return requests

    def answer(self, prompt: Prompt, request: Request) -> Answer:
        """The result of one of `requests` that has finished."""
        if request.failure:
            raise request.failure
        assert request.text
        text, form, is_cut = request.text.text, self.call_form(prompt), request.finish == "length"
        if self.grammar and not self.keeps_spaces:
            text = text.rstrip()
        content, calls = form.parse(text, prompt.tools) if form else (text, [])
        if (schema := self.grammar and self.grammar.schema) and not is_cut:
            if form and calls and not content.strip() and _are_offered(calls, prompt):
                content = ""
            else:
                calls = []
                if form:
                    _check_value(text, schema)
                content = text = schema.completed_text(text) if schema.implies_values else text
        before = request.text.parser.written if request.text.parser else ""
        tracker = self._trackers.get(request)
        classification = tracker.classification(text, len(prompt.ids)) if tracker else None
        return Answer(text, content, calls, is_cut, request.text.reasoning, before, classification)
