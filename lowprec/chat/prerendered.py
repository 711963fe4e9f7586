"""Training data that has been through the model's chat template already, read back as the messages that it renders."""

import contextlib
import re
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from lowprec.chat.control_tokens import control_tokens
from lowprec.chat.messages import Conversation, Message
from lowprec.chat.probing import THINKING_SWITCHES
from lowprec.chat.rendering import CLOCK, Renderer

_SLOT = "probeslot"
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")


class Prerendered:
    """Knows the text that one template writes around messages."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._control = control_tokens(renderer.tokenizer).spellings
        self._ends = [renderer.tokenizer.eos_token] if renderer.tokenizer.eos_token else []
        self._prompt: re.Pattern | None = None
        self._turn: re.Pattern | None = None
        self._answer_header = ""
        with contextlib.suppress(Exception):  # a template may reject a probe in any way
            self._ends += renderer.end_tokens
            self._learn()

    def _around(self, roles: str, asks: bool = True, **arguments: Any) -> list[str]:
        template = replace(self._renderer.template, arguments=self._renderer.template.arguments | arguments)
        messages = [{"role": role, "content": _SLOT} for role in roles.split()]
        return replace(self._renderer, template=template).render(messages, asks).split(_SLOT)

    def _pattern(self, text: str) -> str:
        """`text`, with or without BOS, and on any day."""
        text = text.removeprefix(self._renderer.tokenizer.bos_token or "")
        parts = _DATE.split(text) if CLOCK in self._renderer.template.own else [text]
        return f"(?:{_DATE.pattern})".join(map(re.escape, parts))

    def _learn(self) -> None:
        opening, to_answer, to_user, asking = self._around("user assistant user")
        closing = commonprefix([to_user, self._around("user assistant", asks=False)[-1]])
        closing = closing if any(end in closing for end in self._ends) else to_user
        self._answer_header = to_answer.removeprefix(closing).strip()
        # People who write the template by hand leave out its default system prompt.
        openings = [self._pattern(text) for text in (opening, to_user.removeprefix(closing))]
        openings = [pattern for pattern in openings if pattern]
        with contextlib.suppress(Exception):
            to_system, after_system, _ = self._around("system user")
            openings.append(f"{self._pattern(to_system)}(?P<system>.*?){re.escape(after_system)}")
        endings = {asking, to_answer, self._around("user", asks=False)[-1]}
        endings |= {
            self._around("user", True, **{name: value})[-1]
            for name, both in THINKING_SWITCHES.items()
            for value in both
        }
        ending = "|".join(re.escape(text.rstrip()) for text in sorted(endings, key=len, reverse=True) if text.strip())
        bos = re.escape(self._renderer.tokenizer.bos_token or "")
        start = "|".join(openings)
        self._prompt = re.compile(rf"\s*(?:{bos})?(?:{start})(?P<turns>.*?)(?:{ending})\s*", re.DOTALL)
        self._turn = re.compile(f"(.*?){re.escape(to_answer)}(.*?){re.escape(to_user)}", re.DOTALL)

    def _messages(self, text: str) -> list[Message] | None:
        """Those of which the whole of `text` is the rendering."""
        if not (self._prompt and self._turn and (found := self._prompt.fullmatch(text))):
            return None
        system = found.groupdict().get("system")
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        turns, place = found["turns"], 0
        while turn := self._turn.match(turns, place):
            messages += [{"role": "user", "content": turn[1]}, {"role": "assistant", "content": turn[2], "weight": 0}]
            place = turn.end()
        messages.append({"role": "user", "content": turns[place:]})
        is_whole = not any(token in message["content"] for message in messages for token in self._control)
        return messages if is_whole else None

    def _bare_answer(self, message: Message) -> Message:
        text = message["content"]
        header = self._answer_header
        if any(token in header for token in self._control) and text.lstrip().startswith(header):
            text = text.lstrip().removeprefix(header).lstrip()
        rest = text
        while token := next((each for each in (*self._ends, *self._control) if rest.rstrip().endswith(each)), None):
            rest = rest.rstrip().removesuffix(token)
            if token in self._ends:  # the padding that follows it goes too
                text = rest
        return message | {"content": text}

    def unwrap(self, conversation: Conversation) -> Conversation:
        """Without the template around its one question, or around an answer."""
        messages = [self._bare_answer(each) if each["role"] == "assistant" else each for each in conversation.messages]
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if len(questions) == 1 and (inner := self._messages(messages[questions[0]]["content"])):
            before, after = messages[: questions[0]], messages[questions[0] + 1 :]
            if before and inner[0]["role"] == "system":  # `system` replaces the data's own
                del inner[0]
            messages = before + inner + after
        return replace(conversation, messages=messages)
