"""OpenAI and ShareGPT conversations, brought to the one form that chat templates take."""

import json
import math
from typing import Any

from lowprec.data.json_files import as_record, parse_json
from lowprec.errors import ConfigError

MAX_MESSAGES = 1000

Message = dict[str, Any]

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_CARRIED = ("name", "tool_call_id", "reasoning_content", "thinking", "weight")


def as_text(value: Any, where: str, name: str) -> str:
    """A cell as text. A missing value, which pandas writes as NaN, is empty: never "None" or "nan"."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise ConfigError(
            f"{where}: {name} is a {type(value).__name__}, not text. Pick a part of it with a template, "
            f"as in template.output='{{{name}{'[0]' if isinstance(value, list) else '.FIELD'}}}'."
        )
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_list(value: Any, where: str, name: str) -> list:
    """A list, which a table's cell holds as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value, f"{where}, in {name}")
    if value is None or value == "":
        return []
    if not isinstance(value, list):
        raise ConfigError(f"{where}: {name} must be a list, not {value!r:.40}.")
    return value


def _content(value: Any, where: str) -> str:
    if not isinstance(value, list | dict):
        return as_text(value, where, "content")
    texts = []
    for part in value if isinstance(value, list) else [value]:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ConfigError(f"{where}: a message holds a part that is not text ({part!r:.60}). Remove that part.")
        texts.append(text)
    return "".join(texts)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    call = parse_json(call, f"{where}, in a tool call") if isinstance(call, str) else call
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise ConfigError(f"{where}: a tool call needs a function with a name, not {call!r:.60}.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI stores JSON text, and templates expect a mapping
        arguments = parse_json(arguments, f"{where}, in the arguments of {function['name']}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", **identity, "function": {"name": function["name"], "arguments": arguments}}


def _message(raw: Any, where: str) -> Message:
    fields = as_record(raw, where) if isinstance(raw, dict) else {}
    speaker = str(fields.get("role") or fields.get("from") or "").strip().lower()
    if not speaker or not fields.keys() & {"content", "value", "text", "tool_calls", "function_call"}:
        raise ConfigError(f"{where}: a message needs role and content (or from and value), not {raw!r:.60}.")
    if speaker not in _ROLES:
        raise ConfigError(f"{where}: unknown role {speaker!r}. Use {', '.join(_SPEAKERS)}.")
    content = next((fields[key] for key in ("content", "value", "text") if fields.get(key) is not None), None)
    calls = as_list(fields.get("tool_calls"), where, "tool_calls")
    if speaker == "function_call":
        calls, content = [content], None
    elif fields.get("function_call"):
        calls = [*calls, fields["function_call"]]
    if _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": _ROLES[speaker], "content": _content(content, where)}
    if calls:
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    return message | {key: fields[key] for key in _CARRIED if fields.get(key) is not None}


def read_messages(value: Any, where: str, name: str = "messages") -> list[Message]:
    turns = as_list(value, where, name)
    if len(turns) > MAX_MESSAGES:
        raise ConfigError(f"{where}: the conversation is over {MAX_MESSAGES:,} messages, the limit. Split it.")
    return [_message(turn, where) for turn in turns]


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """`system`, if there is one, in place of the conversation's own system prompt."""
    if not system:
        return messages
    own = bool(messages) and messages[0]["role"] == "system"
    return [{"role": "system", "content": system}, *messages[own:]]


def is_answer(message: Message) -> bool:
    """Whether a message is trained on. OpenAI's `weight: 0` marks one that is only context."""
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(said) and message.get("weight") != 0
