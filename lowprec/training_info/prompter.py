"""From what a user asks to token ids, presented as the model's training data was."""

from dataclasses import replace
from typing import Any

from lowprec.chat.messages import Message, as_list, as_text, is_missing, own_system
from lowprec.chat.prompts import Prompt, encode_prompt, read_prompt
from lowprec.chat.reasoning import reasoning_marks
from lowprec.data.column_templates import empty_fields, fill, framed, input_frame, template_columns
from lowprec.data.texts import PAIR_JOINER
from lowprec.errors import ConfigError
from lowprec.notices import notice_once
from lowprec.readers.columns import KNOWN, PAIRS, as_spelled, column_name
from lowprec.readers.json_files import as_record
from lowprec.readers.text import Record
from lowprec.training_info.info import TrainingInfo


class Prompter:
    """Tokenizes prompts. What the user did not set is taken from `info`, with a notice; `system=""` sets none."""

    def __init__(
        self,
        tokenizer: Any,
        info: TrainingInfo | None = None,
        system: str | None = None,
        chat: bool = True,
        template_args: dict[str, Any] | None = None,
        context: int | None = None,
    ) -> None:
        if not isinstance(system, str | None):
            raise ConfigError(f"system must be text, not {system!r:.40}.")
        self._tokenizer, self._system, self._chat, self._template_args = tokenizer, system, chat, template_args or {}
        self._context = context  # a prompt far beyond it is refused before it is all tokenized
        self._trained = info if info and chat else TrainingInfo()
        self._columns = {role: column_name(column) for role, column in self._trained.column_map.items()}
        self._input_template = self._trained.template.get("input")

    @property
    def expected_columns(self) -> frozenset[str]:
        """The names by which to find the header of a table of prompts."""
        return KNOWN.union(PAIRS, PAIRS.values(), self._columns.values(), template_columns(self._input_template or ""))

    def of(
        self, question: str | list[dict], system: str | None = None, tools: Any = None, continues: bool = False
    ) -> Prompt:
        """A text or a conversation. A system prompt of its own comes before any other.

        With `continues`, the model goes on with the last message.
        """
        if not isinstance(question, str | list):
            raise ConfigError(f"A prompt must be a text or a list of messages, not {question!r:.40}.")
        messages = [self._framed(message) for message in read_prompt(question).messages]
        return self._of_messages(messages, system, tools, continues)

    def of_row(self, row: Record, where: str) -> Prompt:
        """A row of a file: its `messages`, its `prompt`, the columns that the model was trained on, or its `text`.

        A row whose cell is blank gives a prompt with no ids.
        """
        row = as_record(row, where)
        given = {name: value for name, value in row.items() if not is_missing(value)}
        system = given.get(self._columns.get("system", "system")) or given.get("system")
        if not isinstance(system, str | None):
            raise ConfigError(f"{where}: the system prompt is not text. Put it in quotes.")
        try:
            messages = self._conversation(row, given, where)
            if messages and (pair := self._pair_of(row, where)) is not None:
                messages[-1]["content"] += PAIR_JOINER + pair
            prompt = self._of_messages(messages, system, given.get("tools"))
        except ConfigError as error:
            raise ConfigError(str(error) if str(error).startswith(where) else f"{where}: {error}") from None
        return replace(prompt, columns=as_spelled(row))

    def _pair_of(self, row: Record, where: str) -> str | None:
        """A row's second text, if it has a column for one."""
        known = [second for first, second in PAIRS.items() if first in row and not self._input_template]
        column = next((name for name in (self._columns.get("pair"), *known) if name in row), None)
        return None if column is None else as_text(row[column], where, column)

    def _conversation(self, row: Record, given: Record, where: str) -> list[Message]:
        for column in ("messages", self._columns.get("messages")):
            if column and given.get(column):
                messages = read_prompt(as_list(given[column], where, column), where=where).messages
                if messages and messages[-1]["role"] == "assistant":
                    notice_once("A conversation that ends with an answer is asked without it.")
                    messages.pop()
                return [self._framed(message) for message in messages]
        fields = template_columns(self._input_template or "")
        if self._input_template and ("prompt" not in given or "prompt" in fields) and not fields.isdisjoint(row):
            if empty_fields(self._input_template, row) >= fields & row.keys():
                return []
            _used("template")
            return [{"role": "user", "content": fill(self._input_template, row, where)}]
        names = ("prompt", self._columns.get("input"), "text", *PAIRS)
        column = next((name for name in names if name in given), None)
        if column is None and not row.keys().isdisjoint((*names, "messages", self._columns.get("messages"))):
            return []
        if column is None:
            raise ConfigError(f'{where} has no "prompt" or "messages". Write a line such as {{"prompt": "Hello"}}.')
        if column == self._columns.get("input"):
            _used("column_map")
        elif not isinstance(given[column], str):
            raise ConfigError(f"{where}: the prompt is not text. Put it in quotes.")
        return [self._framed({"role": "user", "content": as_text(given[column], where, column)})]

    def _framed(self, message: Message) -> Message:
        """A user's message in the template that the model was trained with, unless it is so already."""
        text, frame = message["content"], input_frame(self._input_template)
        if message["role"] != "user" or not text.strip() or not self._input_template:
            return message
        if frame is None:
            notice_once(f"The model was trained on prompts of this form: {self._input_template!r:.300}")
        if frame is None or framed(text, frame) == text:
            return message
        _used("template")
        return message | {"content": framed(text, frame)}

    def _of_messages(self, messages: list[Message], system: str | None, tools: Any, continues: bool = False) -> Prompt:
        if not any(message["content"].strip() or message.get("tool_calls") for message in messages):
            return Prompt([])  # which `check_prompt` refuses
        if not system and own_system(messages) is None:
            system = self._system
            if system is None and self._trained.system:
                system = self._trained.system
                _used("system prompt")
        if self._trained.template_args.keys() - self._template_args.keys():
            _used("template_args")
        arguments = self._trained.template_args | self._template_args
        conversation = read_prompt(messages, system, tools)
        ids, rendered = encode_prompt(
            self._tokenizer, conversation, self._chat, arguments or None, self._context, continues
        )
        has_called = any("tool_calls" in message for message in messages)
        may_call = self._chat and (bool(conversation.tools) or has_called or self._trained.calls_tools)
        reasoning = None if rendered is None else reasoning_marks(self._tokenizer).after(rendered)
        if reasoning and continues and not reasoning.is_open:
            reasoning = None  # its answer has begun
        return Prompt(ids, conversation.tools, may_call, reasoning=reasoning)


def _used(what: str) -> None:
    notice_once(f"Using the {what} that the model was trained with. as_trained=false would not.")
