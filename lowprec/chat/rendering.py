"""One chat template, applied in the same way for training and for generation."""

import datetime
import functools
from dataclasses import dataclass, replace
from typing import Any

from lowprec.chat.control_tokens import ControlTokens, control_tokens
from lowprec.chat.coverage import left_out
from lowprec.chat.messages import Conversation, Message
from lowprec.chat.patches import ChatTemplate
from lowprec.chat.rewrites import REWRITES
from lowprec.chat.turns import Span, TurnFinder

CLOCK = "strftime_now"  # the function that gives a template the date
_DATE_DIRECTIVES = "aAbBdeFHIjmMpSwxXyYzZ"


@dataclass
class Rendered:
    """A conversation as training text, and what checking that text found. Its messages' texts are escaped."""

    text: str
    spans: list[Span]  # of the trained answers, in order
    left_out: set[str]  # the kinds of piece that the text lacks
    all_closed: bool  # whether every answer is trained with a token that ends it
    prompt: str | None  # what generation would be given for the last answer


def _fixed_clock(day: datetime.date) -> str:
    """Jinja that hides transformers' clock behind one for which it is always `day`."""
    values = {letter: day.strftime(f"%{letter}") for letter in _DATE_DIRECTIVES} | {"-d": day.day, "-m": day.month}
    filters = "".join(f" | replace('%{directive}', '{value}')" for directive, value in values.items())
    return f"{{% macro {CLOCK}(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"


@dataclass(frozen=True, eq=False)
class Renderer:
    """Turns conversations into text. A template is the model's own program, so any method may raise anything."""

    tokenizer: Any
    template: ChatTemplate
    rewrites: frozenset[str] = frozenset()
    day: datetime.date | None = None  # today, if None

    @functools.cached_property
    def _control(self) -> ControlTokens:
        return control_tokens(self.tokenizer)

    @functools.cached_property
    def _jinja(self) -> str:
        clock = _fixed_clock(self.day) if self.day and CLOCK in self.template.own else ""
        return clock + replace(self.template, arguments=self._control.escape(self.template.arguments)).text

    def render(self, messages: list[Message], generation_prompt: bool, tools: list[dict] | None = None) -> str:
        """The template's text for messages that are given to it as they are."""
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=self._jinja,
            add_generation_prompt=generation_prompt,
            tokenize=False,
        )

    @functools.cached_property
    def _finder(self) -> TurnFinder:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        return TurnFinder(self.render, added, self.tokenizer.eos_token)

    @property
    def end_tokens(self) -> list[str]:
        """Those with which the template ends an answer or a call."""
        return self._finder.stops

    def _rewritten(self, conversation: Conversation) -> Conversation:
        conversation = self._control.escape_conversation(conversation)
        for name, rewrite in REWRITES.items():
            if name in self.rewrites:
                conversation = rewrite.apply(conversation)
        return conversation

    def prompt(self, conversation: Conversation) -> str:
        """The text that asks for the next answer."""
        conversation = self._rewritten(conversation)
        return self.render(conversation.messages, True, conversation.tools)

    def transcript(self, conversation: Conversation) -> Rendered:
        """The text to train on, with the answers' places in it."""
        conversation = self._rewritten(conversation)
        render = functools.partial(self.render, tools=conversation.tools)
        text = render(conversation.messages, False)
        spans, prompt = self._finder.spans(conversation.messages, text, render)
        last = max(spans)
        if not self._finder.end_token and self.tokenizer.eos_token and spans[last][1] == len(text):
            text += self.tokenizer.eos_token  # or the model would never learn to stop
            spans[last] = (spans[last][0], len(text))
        all_closed = all(self._finder.is_closed(text[start:end]) for start, end in spans.values())
        return Rendered(text, list(spans.values()), left_out(conversation, text, spans), all_closed, prompt)
