"""A tokenizer's chat templates, patched as far as the conversations at hand need."""

import datetime
import functools
import json
import re
from dataclasses import replace
from typing import Any

from lowprec.chat.messages import Conversation, Message
from lowprec.chat.patches import PATCHES, ChatTemplate
from lowprec.chat.prerendered import Prerendered
from lowprec.chat.probing import PROBES, THINKING_SWITCHES, has_reasoning, patch_for, with_thinking, without_thinking
from lowprec.chat.rendering import CLOCK, Rendered, Renderer
from lowprec.chat.rewrites import REWRITES
from lowprec.errors import ConfigError

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_SET_BY_LOWPREC = ("messages", "tools", "add_generation_prompt")
_MOST_CUT_ENDINGS = 4  # a prompt ends in few ways, unless the template writes the data into it


def leading_ids(tokenizer: Any) -> list[int]:
    """The BOS token, if this tokenizer starts a text with one."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []


def with_bos(ids: list[int], bos: list[int]) -> list[int]:
    """`ids`, starting with `bos` once."""
    return ids if ids[: len(bos)] == bos else bos + ids


def check_text(text: str, where: str) -> str:
    """`text`, unless it holds something that no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        broken = ascii(text[error.start])
        raise ConfigError(f"{where} holds {broken}, which is half of a character or not UTF-8. Remove it.") from None
    return text


def check_template_args(arguments: dict[str, Any] | None) -> None:
    """Refuse what cannot be a variable of a chat template."""
    for name, value in (arguments or {}).items():
        if not re.fullmatch(r"[A-Za-z]\w*", str(name), re.ASCII) or name in _SET_BY_LOWPREC:
            raise ConfigError(f"template_args cannot set {name!r}. Name a variable of the template's own.")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ConfigError(f"template_args.{name} must be a JSON value, not {value!r:.40}.") from None


def writes_date(tokenizer: Any) -> bool:
    """Whether a chat template of `tokenizer` can write today's date."""
    return CLOCK in str(tokenizer.chat_template)


def render_as_saved(tokenizer: Any, messages: list[Message], prompt: bool, tools: list[dict] | None = None) -> str:
    """What another runtime makes of a conversation, with no patch beyond those that were saved. It may raise."""
    apply = functools.partial(tokenizer.apply_chat_template, messages, add_generation_prompt=prompt, tokenize=False)
    try:
        return apply(tools=tools)
    except TypeError:  # Hermes 2's loops over the tools even if there are none
        return apply(tools=tools or [])


def _named_templates(tokenizer: Any) -> dict[str, str]:
    """A tokenizer's templates by name. A base model is lent the plain one."""
    if isinstance(tokenizer.chat_template, dict) and tokenizer.chat_template:
        return tokenizer.chat_template
    if tokenizer.chat_template:
        return {"default": tokenizer.chat_template}
    if tokenizer.eos_token is None:
        raise ConfigError("The tokenizer has neither a chat template nor an end token, so it can train on text only.")
    return {"default": ("{{ bos_token }}" if leading_ids(tokenizer) else "") + PLAIN_TEMPLATE}


class ChatFormat:
    """Renders conversations for a tokenizer, which it does not change. `template` is what to save with the model.

    If the model `learns_answers` from them and none has reasoning, the template's thinking is turned off.
    """

    def __init__(
        self,
        tokenizer: Any,
        arguments: dict[str, Any] | None,
        day: datetime.date | None = None,
        learns_answers: bool = False,
    ) -> None:
        self._tokenizer, self._arguments, self._learns_answers = tokenizer, arguments or {}, learns_answers
        self._has_reasoning: bool | None = None  # whether an answer so far has had some; None before the first
        self._initial: dict[str, Renderer] = {}
        for name, text in _named_templates(tokenizer).items():
            template = ChatTemplate.parse(text)
            template = replace(template, arguments=template.arguments | self._arguments)
            self._initial[name] = Renderer(tokenizer, template, day=day)
        self._renderers = dict(self._initial)
        self._met: set[tuple[str, str]] = set()  # templates and the probes that they were patched for
        self.revision = 0  # goes up with each change, after which earlier conversations may render differently

    @property
    def template(self) -> str | dict[str, str]:
        """The patched templates, in the form of `tokenizer.chat_template`."""
        texts = {name: renderer.template.text for name, renderer in self._renderers.items()}
        return texts if isinstance(self._tokenizer.chat_template, dict) else texts["default"]

    def _name_for(self, conversation: Conversation) -> str:
        """The template that transformers and llama.cpp would choose."""
        if conversation.tools and "tool_use" in self._renderers:
            return "tool_use"
        if "default" not in self._renderers:
            raise ConfigError(
                f"The model's chat templates are named {', '.join(self._renderers)}, and none is the default. "
                "Save the one to use as chat_template.jinja in the model's folder."
            )
        return "default"

    def _adopt(self, name: str, renderer: Renderer) -> None:
        if renderer is not self._renderers[name]:
            self.revision += 1
        self._renderers[name] = renderer

    def _probe(self, name: str, conversation: Conversation, may_switch: bool) -> None:
        for label, probe in PROBES.items():
            if (name, label) not in self._met and probe.arises(conversation):
                self._met.add((name, label))
                patched = patch_for(self._renderers[name], probe)
                if may_switch or patched.template.arguments == self._renderers[name].template.arguments:
                    self._adopt(name, patched)

    def _match_thinking(self, conversation: Conversation) -> None:
        """Thinking is off until an answer has reasoning."""
        reasons = bool(self._has_reasoning) or has_reasoning(conversation)
        if reasons == self._has_reasoning:
            return
        self._has_reasoning = reasons
        self._met.clear()
        for name, renderer in self._initial.items():
            if reasons:
                self._adopt(name, with_thinking(renderer, self._arguments))
            else:
                self._adopt(name, without_thinking(patch_for(renderer, PROBES["text"]), self._arguments))

    @functools.cached_property
    def _prerendered(self) -> Prerendered:
        return Prerendered(patch_for(next(iter(self._initial.values())), PROBES["text"]))

    def unwrap(self, conversation: Conversation) -> Conversation:
        """For training data that has been through this template already: the messages that it renders."""
        return self._prerendered.unwrap(conversation) if self._tokenizer.chat_template else conversation

    def prompt(self, conversation: Conversation) -> str:
        """The text that asks for the next answer, for `ControlTokens.encode`."""
        name = self._name_for(conversation)
        self._probe(name, conversation, may_switch=False)  # an earlier answer's reasoning does not ask for more
        try:
            return self._renderers[name].prompt(conversation)
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise ConfigError(f"The model's chat template rejects the prompt: {error}") from None

    def transcript(self, conversation: Conversation, where: str) -> Rendered:
        """The text to train on. If it does not start with the template's prompt, the prompt is cut back to fit."""
        name = self._name_for(conversation)
        if self._learns_answers:
            self._match_thinking(conversation)
        self._probe(name, conversation, may_switch=True)
        renderer = self._renderers[name]
        try:
            rendered = renderer.transcript(conversation)
        except Exception as error:
            raise ConfigError(f"{where}: the model's chat template cannot take this conversation: {error}") from None
        start, prompt, cut = rendered.spans[-1][0], rendered.prompt or "", renderer.template.cut_endings
        if prompt[start:] and prompt[:start] == rendered.text[:start] and len(cut) < _MOST_CUT_ENDINGS:
            template = replace(renderer.template, cut_endings=(*cut, prompt[start:]))
            self._adopt(name, replace(renderer, template=template))
            return self.transcript(conversation, where)
        return rendered

    def notices(self) -> list[str]:
        """What the user should know of the changes so far."""
        found = []
        if not self._tokenizer.chat_template:
            found.append("The model has no chat template, so it gets a plain one: ### User: ... ### Assistant: ...")
        for name, now in self._renderers.items():
            found += [f"The chat template {change}." for change in _changes(self._initial[name], now)]
        sources = "".join(renderer.template.own for renderer in self._renderers.values())
        for name in self._arguments:
            if not re.search(rf"\b{name}\b", sources):
                found.append(f"The chat template has no variable {name}, so template_args.{name} is not used.")
        return list(dict.fromkeys(found))


def _changes(before: Renderer, now: Renderer) -> list[str]:
    changes = [
        patch.notice for name, patch in PATCHES.items() if name in now.template.patches - before.template.patches
    ]
    changes += [REWRITES[name].notice for name in sorted(now.rewrites)]
    for name, value in now.template.arguments.items():
        if name in THINKING_SWITCHES and value != before.template.arguments.get(name):
            setting = f"template_args.{name}={json.dumps(value)}"
            if value == THINKING_SWITCHES[name][0]:
                changes.append(f"writes reasoning only with {setting}, so that is set")
            else:
                changes.append(f"asks for reasoning, which these answers lack, so {setting} is set")
    for ending in now.template.cut_endings[len(before.template.cut_endings) :]:
        changes.append(f"ends its prompt with {ending!r}, which these answers do not follow, so that is cut from it")
    return changes
