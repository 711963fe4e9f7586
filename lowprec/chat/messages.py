"""OpenAI and ShareGPT conversations, brought to the one form that chat templates take."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from lowprec.errors import ConfigError
from lowprec.readers.json_files import as_record, parse_json, parse_literal
from lowprec.readers.tables import Struct

MAX_MESSAGES = 1000

Message = dict[str, Any]

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TRAINING_FLAGS = ("weight", "loss", "training", "train", "loss_mask")  # false or 0 marks an answer as context only
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass
class Conversation:
    """Messages, the tools on offer, and the keys of the record's messages that were not understood."""

    messages: list[Message]
    tools: list[dict] = field(default_factory=list)
    unread_keys: list[str] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)  # that it was read from
    pair: str | None = None  # the second of two texts, with which the user's message ends


def is_missing(value: Any) -> bool:
    """Whether a cell has no value. pandas writes NaN for one."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_flag(value: Any) -> bool | None:
    """True, false, 1 or 0, as JSON or a table spells them; None for anything else."""
    return _FLAGS.get(str(value).strip().lower())


def as_text(value: Any, where: str, name: str) -> str:
    """A cell as text. A missing value is empty: never "None" or "nan"."""
    if is_missing(value):
        return ""
    if isinstance(value, list | dict | bytes):
        kind = "dict" if isinstance(value, dict) else type(value).__name__
        raise ConfigError(
            f"{where}: {name} is a {kind}, not text. Write all of it as JSON with template.output='{{{name}}}', "
            f"or pick a part, as in template.output='{{{name}{'[0]' if isinstance(value, list) else '.FIELD'}}}'."
        )
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_list(value: Any, where: str, name: str) -> list:
    """A list, which a table's cell holds as text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_literal(value, f"{where}, in {name}")
    if is_missing(value) or value == "":
        return []
    if not isinstance(value, list):
        raise ConfigError(f"{where}: {name} must be a list, not {value!r:.40}.")
    return value


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Remove and return the value of the first of `keys` that has one. What is never taken is named as unread."""
    present = [key for key in keys if not is_missing(fields.get(key))]
    if not present:
        return None
    value = next((fields[key] for key in present if fields[key] != ""), "")
    for key in present:
        if fields[key] in (value, ""):
            del fields[key]
    return value


def _content(value: Any, where: str) -> tuple[str, str]:
    """A message's text, and any reasoning that is among its parts."""
    if not isinstance(value, list | dict):
        return as_text(value, where, "content"), ""
    text = reasoning = ""
    for part in value if isinstance(value, list) else [value]:
        kind = (part.get("type") or "text") if isinstance(part, dict) else "text"
        words = _take(dict(part), ("text", "value", "content", *_REASONING_KEYS)) if isinstance(part, dict) else part
        if not isinstance(words, str) or kind not in ("text", "input_text", "output_text", *_REASONING_KEYS):
            raise ConfigError(f"{where}: a message holds a part that is not text ({part!r:.60}). Remove that part.")
        if kind in _REASONING_KEYS:
            reasoning += words
        else:
            text += words
    return text, reasoning


def _tool_call(call: Any, where: str, unread: list[str]) -> dict[str, Any]:
    call = parse_json(call, f"{where}, in a tool call") if isinstance(call, str) else call
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name") or not isinstance(function["name"], str):
        raise ConfigError(f"{where}: a tool call needs a function with a name, not {call!r:.60}.")
    fields = {**call, **function}
    name, arguments = fields.pop("name"), _take(fields, _ARGUMENT_KEYS) or {}
    if isinstance(arguments, str):  # OpenAI stores JSON text, and templates expect a mapping
        arguments = parse_json(arguments, f"{where}, in the arguments of {name}")
    identity = {"id": fields["id"]} if fields.get("id") else {}
    understood = ("id", "type", "index", "function")
    unread += [f"tool_calls.{key}" for key, value in fields.items() if key not in understood and value is not None]
    return {"type": "function", **identity, "function": {"name": name, "arguments": arguments}}


def _is_trained(fields: dict[str, Any], role: str) -> bool:
    """Remove the flags that say whether to train on a message.

    One that is neither true nor false stays, unread, as does one that asks to train on what is not an answer.
    """
    flags = {key: as_flag(fields.get(key)) for key in _TRAINING_FLAGS}
    for key, flag in flags.items():
        if flag is False or (flag and role == "assistant"):
            del fields[key]
    return False not in flags.values()


def spell_reasoning(reasoning: str) -> Message:
    """`reasoning` under each key that a template may read it by."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)


def _message(raw: Any, where: str, unread: list[str]) -> Message:
    fields = as_record(raw.with_nulls if isinstance(raw, Struct) else raw, where) if isinstance(raw, dict) else {}
    says_something = fields.keys() & {*_CONTENT_KEYS, *_CALL_KEYS}
    speaker = str(_take(fields, ("role", "from")) or "").strip().lower()
    if not speaker or not says_something:
        raise ConfigError(f"{where}: a message needs role and content (or from and value), not {raw!r:.60}.")
    if speaker not in ROLES:
        raise ConfigError(f"{where}: unknown role {speaker!r}. Use {', '.join(_SPEAKERS)}.")
    role, content = ROLES[speaker], _take(fields, _CONTENT_KEYS)
    calls = as_list(fields.pop("tool_calls", None), where, "tool_calls")
    if speaker == "function_call":  # ShareGPT holds one call or a list of them as the message's text
        is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
        calls, content = [*calls, *(as_list(content, where, speaker) if is_list else [content])], None
    elif fields.get("function_call"):
        calls = [*calls, fields.pop("function_call")]
    if role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text, reasoning = _content(content, where)
    message: Message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = [_tool_call(call, where, unread) for call in calls]
    if (given := _take(fields, _REASONING_KEYS)) is not None or reasoning:
        reasoning = "".join(_content(given, where)) + reasoning
        message |= spell_reasoning(reasoning)
    if not _is_trained(fields, role):
        message["weight"] = 0
    message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if not is_missing(fields.get(key))}
    unread += [key for key, value in fields.items() if not is_missing(value) and value not in ("", [], {})]
    return message


def _is_data(result: Any) -> bool:
    """Whether a tool's result is a JSON value, rather than text or a list of text parts."""
    if not isinstance(result, list):
        return isinstance(result, dict)
    return not result or not all(isinstance(part, dict) and part.get("type") == "text" for part in result)


def read_messages(value: Any, where: str, name: str = "messages", unread: list[str] | None = None) -> list[Message]:
    """The messages of a cell. Keys that are not understood are added to `unread`."""
    turns = as_list(value, where, name)
    if len(turns) > MAX_MESSAGES:
        raise ConfigError(f"{where}: the conversation is over {MAX_MESSAGES:,} messages, the limit. Split it.")
    return [_message(turn, where, [] if unread is None else unread) for turn in turns]


def read_tools(value: Any, where: str) -> list[dict] | None:
    """The schemas of a cell that lists tools; None if it holds something else, such as their names alone."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parse_literal(value, f"{where}, in tools")
    if is_missing(value) or value == "":
        return []
    tools = [
        parse_json(tool, f"{where}, in tools") if isinstance(tool, str) and tool.lstrip().startswith("{") else tool
        for tool in (value if isinstance(value, list) else [value])
    ]
    return tools if all(isinstance(tool, dict) for tool in tools) else None


def own_system(messages: list[Message]) -> str | None:
    """The system prompt that opens a conversation, if one does."""
    return messages[0]["content"] if messages and messages[0]["role"] == "system" else None


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """`system`, if there is one, in place of the conversation's own system prompt."""
    if not system:
        return messages
    others = messages if own_system(messages) is None else messages[1:]
    return [{"role": "system", "content": system}, *others]


def is_answer(message: Message) -> bool:
    """Whether a message is trained on. `weight: 0` marks one that is only context."""
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(said) and message.get("weight") != 0
