"""How a model marks its reasoning, learned by having its chat template write some."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from lowprec.chat.messages import Conversation, spell_reasoning
from lowprec.chat.patches import ChatTemplate
from lowprec.chat.probing import THINKING_SWITCHES
from lowprec.chat.templates import ChatFormat
from lowprec.errors import ConfigError

_QUESTION = {"role": "user", "content": "probequestion"}
_ANSWER = {"role": "assistant", "content": "probeanswer"}
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_KNOWN_MARKS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"))
_MENTIONS_REASONING = re.compile("think|thought|reasoning", re.IGNORECASE)


@dataclass(frozen=True)
class Reasoning:
    """The marks around a model's reasoning, and where one prompt leaves it. Any model's <think> tags are read."""

    opening: str = "<think>"
    closing: str = "</think>"
    answer_marks: tuple[str, ...] = ()  # what may come just before the answer, as gpt-oss names its channel
    is_possible: bool = False  # the template has reasoning, and the prompt has not closed it
    is_open: bool = False  # the prompt ends inside it

    def after(self, prompt: str) -> "Reasoning":
        """For the answer to that rendered prompt."""
        end = prompt.rstrip()
        if self.is_possible and end.endswith((self.closing, *self.answer_marks)):
            return replace(self, is_possible=False)
        return replace(self, is_open=self.is_possible and end.endswith(self.opening))


def _before_answer(chat: ChatFormat, answer: dict[str, Any]) -> tuple[str, str]:
    """The prompt, and what the model is trained to write between that and its answer."""
    rendered = chat.transcript(Conversation([_QUESTION, answer]), "A probe")
    start = rendered.spans[-1][0]
    return rendered.text[:start], rendered.text[start:].partition("probeanswer")[0]


def _learn(tokenizer: Any) -> Reasoning:
    chat = ChatFormat(tokenizer, None)
    prompt, written = _before_answer(chat, _ANSWER | spell_reasoning("probethought"))
    saved = _default(tokenizer.chat_template)
    if "reasoning" in _default(chat.template).patches - saved.patches:  # it writes none, but may open or remove some
        for opening, closing in _KNOWN_MARKS:
            if closing in saved.own or opening in saved.own:
                return Reasoning(opening, closing, is_possible=True)
        return Reasoning()
    before, found, after = (part.strip() for part in written.partition("probethought"))
    if not (found and after):
        return Reasoning()
    if not before and (tags := list(_TAG.finditer(prompt))):  # the prompt opens it
        before = prompt[tags[-1].start() :].strip()
    closing = tag[0] if (tag := _TAG.match(after)) else after
    plain = _before_answer(ChatFormat(tokenizer, None), _ANSWER)[1].strip()
    marks = [after.removeprefix(closing).strip(), "" if plain.startswith(before) else plain]

    return Reasoning(before or "<think>", closing, tuple(dict.fromkeys(filter(None, marks))), is_possible=True)


def _default(templates: str | dict[str, str]) -> ChatTemplate:
    return ChatTemplate.parse(templates.get("default", "") if isinstance(templates, dict) else templates)


@functools.lru_cache(maxsize=8)
def _marks(tokenizer: Any, templates: str) -> Reasoning:
    if _MENTIONS_REASONING.search(templates):
        with contextlib.suppress(ConfigError):  # a template that rejects the probe
            return _learn(tokenizer)
    return Reasoning()


def reasoning_marks(tokenizer: Any) -> Reasoning:
    """Those of the tokenizer's chat template."""
    return _marks(tokenizer, str(tokenizer.chat_template))


def _prompt(tokenizer: Any, arguments: dict[str, Any]) -> str:
    return ChatFormat(tokenizer, arguments).prompt(Conversation([_QUESTION]))


def switches_left_off(tokenizer: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The template's switches for thinking that are off with these `arguments`, each with the value that says so."""
    template = str(tokenizer.chat_template)
    found = {}
    for name, (on, off) in THINKING_SWITCHES.items():
        if re.search(rf"\b{name}\b", template):
            with contextlib.suppress(ConfigError):
                usual, turned_on, turned_off = (
                    _prompt(tokenizer, arguments | more) for more in ({}, {name: on}, {name: off})
                )
                if usual == turned_off != turned_on:
                    found[name] = off
    return found


@functools.lru_cache(maxsize=16)
def _thinks(tokenizer: Any, templates: str, arguments: str) -> bool:
    marks = reasoning_marks(tokenizer)
    if not marks.is_possible or switches_left_off(tokenizer, json.loads(arguments)):
        return False
    return marks.after(_prompt(tokenizer, json.loads(arguments))).is_possible


def thinks(tokenizer: Any, arguments: dict[str, Any]) -> bool:
    """Whether the model is asked to reason before it answers, with these variables for its template."""
    return _thinks(tokenizer, str(tokenizer.chat_template), json.dumps(arguments))
