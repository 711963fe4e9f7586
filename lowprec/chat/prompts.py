"""From a text or a conversation to the token ids that ask for its answer."""

import functools
import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from lowprec.chat.control_tokens import control_tokens, unescape
from lowprec.chat.messages import Conversation, read_messages, read_tools, with_system
from lowprec.chat.probing import PROBES
from lowprec.chat.reasoning import Reasoning
from lowprec.chat.templates import ChatFormat, check_template_args, check_text, leading_ids, with_bos
from lowprec.errors import ConfigError
from lowprec.notices import notice_once

_PIECE = 8192  # characters that `check_length` tokenizes at once
_TOKENS_A_CUT = 32  # that cutting a text in two could add, at the most
_END_MARK = str(10**19 + secrets.randbelow(10**19))  # digits pass through a template's filters


class PromptTooLong(ConfigError):
    """It leaves no room for an answer."""


@dataclass(frozen=True)
class Prompt:
    """A tokenized question."""

    ids: list[int]
    tools: list[dict] = field(default_factory=list)
    may_call: bool = False  # whether its answer is searched for tool calls
    columns: dict[str, Any] = field(default_factory=dict)  # of the row that it came from, as they were spelled
    reasoning: Reasoning | None = None  # None where no chat template is used


@functools.lru_cache(maxsize=16)
def _cached_format(tokenizer: Any, templates: str, arguments: str, probes_met: tuple[str, ...]) -> ChatFormat:
    """Probing takes several renderings, which a file of prompts should pay for once.

    Only prompts with the same `probes_met` share a format, so none renders differently for what was asked before it.
    """
    return ChatFormat(tokenizer, json.loads(arguments))


def chat_prompt(tokenizer: Any, conversation: Conversation, template_args: dict[str, Any] | None) -> str | None:
    """The text that asks for the next answer; None for a base model that is offered no tools."""
    if not (tokenizer.chat_template or _uses_tools(conversation)):
        return None
    probes_met = tuple(label for label, probe in PROBES.items() if probe.arises(conversation))
    chat_format = _cached_format(tokenizer, str(tokenizer.chat_template), json.dumps(template_args), probes_met)
    text = chat_format.prompt(conversation)
    for line in chat_format.notices():
        notice_once(line)
    return text


def _uses_tools(conversation: Conversation) -> bool:
    return bool(conversation.tools) or any("tool_calls" in message for message in conversation.messages)


def check_length(tokenizer: Any, text: str, context: int | None) -> None:
    """Refuse a text that is far beyond the context, at the cost of tokenizing only what would fit."""
    if context is None or len(text) <= max(4 * context, 2 * _PIECE):
        return
    count = 0
    for start in range(0, len(text), _PIECE):
        piece = check_text(text[start : start + _PIECE], "The prompt")
        count += len(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]) - _TOKENS_A_CUT
        if count > context:
            raise PromptTooLong(
                f"The prompt has {len(text):,} characters, which leaves no room for an answer in the model's context "
                f"of {context:,} tokens. Shorten it."
            )


def _to_continue(tokenizer: Any, conversation: Conversation, template_args: dict[str, Any] | None) -> str | None:
    """The text that ends within the last message."""
    *earlier, last = conversation.messages
    if last["role"] != "assistant" or last.get("tool_calls"):
        raise ConfigError("To be continued, the last message must be the assistant's, with no tool calls.")
    marked = Conversation([*earlier, last | {"content": last["content"] + _END_MARK}], conversation.tools)
    rendered = chat_prompt(tokenizer, marked, template_args)
    if rendered is not None and _END_MARK not in rendered:
        raise ConfigError("The model's chat template leaves out the last message, so it cannot be continued.")
    return rendered and rendered.rpartition(_END_MARK)[0]


def encode_prompt(
    tokenizer: Any,
    conversation: Conversation,
    chat: bool,
    template_args: dict[str, Any] | None,
    context: int | None = None,
    continues: bool = False,
) -> tuple[list[int], str | None]:
    """The ids that ask for the next answer, and the chat template's text if there is one.

    With `continues`, they ask for the rest of the last one. A prompt far beyond `context` is refused early.
    """
    check_template_args(template_args)
    # Rendering takes time too. Answers do not count yet, since a template may leave out their reasoning.
    asked = (message["content"] for message in conversation.messages if message["role"] != "assistant")
    check_length(tokenizer, "".join(asked), context)
    render = _to_continue if continues else chat_prompt
    rendered = render(tokenizer, conversation, template_args) if chat else None
    if rendered is not None:
        check_length(tokenizer, unescape(rendered), context)
        ids = control_tokens(tokenizer).encode(check_text(rendered, "The prompt"))
    else:
        if _uses_tools(conversation) or template_args:
            notice_once("The prompt goes through no chat template, so tools and template_args are not used.")
        text = "\n\n".join(message["content"] for message in conversation.messages)
        check_length(tokenizer, text, context)
        ids = tokenizer(check_text(text, "The prompt"), add_special_tokens=False, verbose=False)["input_ids"]
    return with_bos(list(ids), leading_ids(tokenizer)), rendered


def read_prompt(prompt: Any, system: str | None = None, tools: Any = None, where: str = "The prompt") -> Conversation:
    """A text or a list of messages, with the JSON schemas of any tools."""
    unread: list[str] = []
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = with_system(read_messages(turns, where, unread=unread), system)
    if unread:
        notice_once(f"Not using these keys of the prompt's messages: {', '.join(sorted(set(unread)))!r:.200}.")
    if (schemas := read_tools(tools, where)) is None:
        raise ConfigError(f"The prompt's tools must be a list of JSON schemas, not {tools!r:.60}.")
    return Conversation(messages, schemas)


def prompt_ids(
    tokenizer: Any,
    prompt: str | list[dict],
    system: str | None = None,
    chat: bool = True,
    *,
    tools: list[dict] | None = None,
    template_args: dict[str, Any] | None = None,
) -> list[int]:
    """The ids that ask for an answer to a text or a conversation, as training presents them.

    `tools` are JSON schemas, and `template_args` set the chat template's variables. Without `chat`, or for a base
    model that is offered no tools, the texts are joined as they are.
    """
    return encode_prompt(tokenizer, read_prompt(prompt, system, tools), chat, template_args)[0]
