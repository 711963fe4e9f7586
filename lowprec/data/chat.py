"""A tokenizer's chat template, applied in one way for training and for generation."""

import functools
import json
from typing import Any

import jinja2

from lowprec.data.messages import Message, read_messages, with_system
from lowprec.data.turns import Span, TurnFinder
from lowprec.errors import ConfigError
from lowprec.notices import notice, notice_once

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# A template is the model's own program: these are the ways in which it rejects a conversation.
_REJECTIONS = (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError)


def leading_ids(tokenizer: Any) -> list[int]:
    """The BOS token, if this tokenizer starts a text with one."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []


def with_bos(ids: list[int], bos: list[int]) -> list[int]:
    return ids if ids[: len(bos)] == bos else bos + ids


def check_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        broken = ascii(text[error.start])
        raise ConfigError(f"{where} holds {broken}, which is half of a character or not UTF-8. Remove it.") from None
    return text


def ensure_template(tokenizer: Any) -> None:
    """Give a base model the plain template. It is saved with the tokenizer, so every runtime then uses it."""
    if tokenizer.chat_template:
        return
    if tokenizer.eos_token is None:
        raise ConfigError("The tokenizer has neither a chat template nor an end token, so it can train on text only.")
    tokenizer.chat_template = ("{{ bos_token }}" if leading_ids(tokenizer) else "") + PLAIN_TEMPLATE
    notice("The model has no chat template, so it gets a plain one: ### User: ... ### Assistant: ...")


def _calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message["tool_calls"]]
    lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": "\n".join(filter(None, lines))
    }


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def _render(self, messages: list[Message], generation_prompt: bool, tools: list[dict] | None = None) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=generation_prompt, tokenize=False
        )

    @functools.cached_property
    def _finder(self) -> TurnFinder:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        return TurnFinder(self._render, added, self.tokenizer.eos_token)

    @functools.cached_property
    def _takes_system(self) -> bool:
        probe = [{"role": "system", "content": "system probe"}, {"role": "user", "content": "a"}]
        try:
            return "system probe" in self._render(probe, True)
        except jinja2.TemplateError:
            return False

    def _fit(self, messages: list[Message], tools: list[dict]) -> list[Message]:
        """Move what the template would reject or silently leave out into text that it writes."""
        source = str(self.tokenizer.chat_template)
        if "tool_calls" not in source and any("tool_calls" in message for message in messages):
            notice_once("The chat template has no tool calls, so they are written as <tool_call>JSON</tool_call>.")
            messages = [_calls_as_text(message) if "tool_calls" in message else message for message in messages]
        if tools and "tools" not in source:
            notice_once("The chat template has no list of tools, so it is added to the system prompt as JSON.")
            own = [message["content"] for message in messages[:1] if message["role"] == "system"]
            listing = f"Tools: {json.dumps(tools, ensure_ascii=False, default=str)}"
            messages = with_system(messages, "\n\n".join([*own, listing]))
        if [message["role"] for message in messages[:2]] == ["system", "user"] and not self._takes_system:
            notice_once("The chat template has no system role, so the system prompt opens the first user message.")
            system, user, *rest = messages
            messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
        return messages

    def prompt(self, messages: list[Message]) -> str:
        try:
            return self._render(self._fit(messages, []), True)
        except _REJECTIONS as error:
            raise ConfigError(f"The model's chat template rejects the prompt: {error}") from None

    def transcript(self, messages: list[Message], tools: list[dict], where: str) -> tuple[str, list[Span]]:
        """The text to train on, and the answers' places in it."""
        render = functools.partial(self._render, tools=tools)
        try:
            messages = self._fit(messages, tools)
            text = render(messages, False)
            spans = self._finder.spans(messages, text, render)
        except _REJECTIONS as error:
            raise ConfigError(f"{where}: the model's chat template cannot take this conversation: {error}") from None
        if not self._finder.end_token and self.tokenizer.eos_token and spans and spans[-1][1] == len(text):
            text += self.tokenizer.eos_token  # or the model would never learn to stop
            spans[-1] = (spans[-1][0], len(text))
        return text, spans


def prompt_ids(tokenizer: Any, prompt: str | list[dict], system: str | None = None, chat: bool = True) -> list[int]:
    """The ids that ask for an answer to a text or a conversation, as training presented them."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else read_messages(prompt, "The prompt")
    messages = with_system(turns, system)
    if chat and tokenizer.chat_template:
        text = ChatFormat(tokenizer).prompt(messages)
    else:
        text = "\n\n".join(message["content"] for message in messages)
    ids = tokenizer(check_text(text, "The prompt"), add_special_tokens=False, verbose=False)["input_ids"]
    return with_bos(list(ids), leading_ids(tokenizer))
