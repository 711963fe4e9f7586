"""A chat template in Ollama's syntax: the text between the marks, in conversations that are rendered with marks."""

import contextlib
import json
import re
from typing import Any

from lowprec.chat.templates import render_as_saved

PLAIN_SYSTEM = "{{ if .System }}{{ .System }}\n\n{{ end }}"

_TEXT, _SYSTEM, _NAME = "TEXTMARK", "SYSTEMMARK", "NAMEMARK"
_TOOL, _TOOL_LIST, _ARGUMENTS = "TOOLMARK", "LISTMARK", "ARGUMENTSMARK"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_SCHEMA = {"type": "function", "function": {"name": "probe", "description": "A probe", "parameters": _PARAMETERS}}
_CALL = {"id": "probecall", "type": "function", "function": {"name": _NAME, "arguments": {"key": "value"}}}
_MESSAGES: dict[str, dict[str, Any]] = {
    "system": {"role": "system", "content": _SYSTEM},
    "user": {"role": "user", "content": _TEXT},
    "assistant": {"role": "assistant", "content": _TEXT},
    "tool": {"role": "tool", "content": _TEXT, "tool_call_id": "probecall"},
    "call": {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    "two calls": {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]},
    "text and call": {"role": "assistant", "content": _TEXT, "tool_calls": [_CALL]},
}
# Ollama writes JSON without spaces, and the model was trained with one after each comma and colon outside a string.
_SPACED_JSON = (
    '{{ define "spaced" }}{{ $json := json . }}{{ $quoted := false }}{{ $escaped := false }}'
    "{{ range $at := len $json }}{{ $byte := slice (slice $json $at) 0 1 }}{{ $byte }}"
    '{{ if $escaped }}{{ $escaped = false }}{{ else if eq $byte "\\\\" }}{{ $escaped = true }}'
    '{{ else if eq $byte "\\x22" }}{{ $quoted = not $quoted }}'
    '{{ else if and (not $quoted) (eq $byte "," ":") }} {{ end }}{{ end }}{{ end }}'
)

Gaps = dict[tuple[str, str], str]  # the text between one kind of piece and the next


class _Irregular(Exception):
    """The template rejects a conversation, or does not write it as marks with fixed text between them."""


def _literal(text: str) -> str:
    """`text` as a Go template prints it, with nothing left that could open an action or end the quotes around it."""
    if not re.search(r'[{}"]', text) and text.replace("\n", "").isprintable():
        return text
    return f"{{{{ {_quoted(text)} }}}}"


def _quoted(text: str) -> str:
    plain = (char if char.isprintable() and char not in '{}"\\' else f"\\U{ord(char):08x}" for char in text)
    return '"' + "".join(plain) + '"'


def _mark_json(text: str) -> str:
    """`text` with a mark in place of the probes' tools and arguments, however their JSON is laid out."""
    values = {_TOOL_LIST: [_SCHEMA, _SCHEMA], _TOOL: _SCHEMA, _ARGUMENTS: {"key": "value"}}
    for mark, value in values.items():
        tokens = re.findall(r'"[^"]*"|\S', json.dumps(value))
        text = re.sub(r"\s*".join(map(re.escape, tokens)), mark, text)
    return text


class _Prober:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        adds_bos = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if adds_bos else ""  # Ollama adds it too

    def text(self, *kinds: str, tools: bool = False) -> str:
        messages = [_MESSAGES[kind] for kind in kinds]
        try:
            text = render_as_saved(self._tokenizer, messages, True, [_SCHEMA, _SCHEMA] if tools else None)
        except Exception as error:  # a template may raise anything
            raise _Irregular from error
        return _mark_json(text.removeprefix(self._bos))

    def of_question(self, text: str) -> str:
        return render_as_saved(self._tokenizer, [{"role": "user", "content": text}], True)

    def around(self, *kinds: str, count: int, tools: bool = False) -> list[str]:
        """The `count` stretches of text around the messages' texts and the calls' names and arguments."""
        parts = re.split(f"{_TEXT}|{_NAME}|{_ARGUMENTS}", self.text(*kinds, tools=tools))
        if len(parts) != count:
            raise _Irregular
        return parts


def _opening_in_go(text: str) -> str:
    """What comes before the first question, with the system prompt and the tools in their places."""
    before, *rest = text.split(_TOOL)
    if len(rest) == 2:
        each = f'{{{{ if $index }}}}{_literal(rest[0])}{{{{ end }}}}{{{{ template "spaced" $tool }}}}'
        tools = f"{{{{ range $index, $tool := .Tools }}}}{each}{{{{ end }}}}"
        return _opening_in_go(before) + tools + _opening_in_go(rest[1])
    if rest:
        raise _Irregular
    actions = {_SYSTEM: "{{ .System }}", _TOOL_LIST: '{{ template "spaced" .Tools }}'}
    return "".join(actions.get(part) or _literal(part) for part in re.split(f"({_SYSTEM}|{_TOOL_LIST})", text))


def _opening(prober: _Prober, turns: list[str], tools: bool) -> str:
    """Go for the start of a conversation. `turns` is what must follow it, whatever the start holds."""
    plain, *rest = prober.around("user", "assistant", "user", count=4, tools=tools)
    if rest != turns or prober.around("user", count=2, tools=tools) != [plain, turns[-1]]:
        raise _Irregular
    if tools and _TOOL not in plain and _TOOL_LIST not in plain:
        raise _Irregular
    try:
        has_system_role = _SYSTEM in prober.text("system", "user", tools=tools)
    except _Irregular:
        has_system_role = False
    if not has_system_role:  # as in Gemma 2
        return _opening_in_go(plain) + PLAIN_SYSTEM
    with_system, *rest = prober.around("system", "user", "assistant", "user", count=4, tools=tools)
    if rest != turns or _SYSTEM not in with_system:  # Mistral's moves the system prompt to the last question
        raise _Irregular
    return f"{{{{ if .System }}}}{_opening_in_go(with_system)}{{{{ else }}}}{_opening_in_go(plain)}{{{{ end }}}}"


def _calls(prober: _Prober, to_answer: str) -> tuple[str, Gaps]:
    """Go for an answer's calls, and the gaps around calls and results."""

    def around(*kinds: str, count: int) -> list[str]:
        return prober.around("user", *kinds, "assistant", "user", count=count, tools=True)[1:]

    to_call, to_arguments, to_result, to_reply, *_ = around("call", "tool", count=7)
    if not to_call.startswith(to_answer) or "probecall" in to_call + to_arguments + to_result + to_reply:
        raise _Irregular  # Ollama's templates have no ids
    opening = to_call.removeprefix(to_answer)
    gaps = {("call", "tool"): to_result, ("tool", "assistant"): to_reply, ("tool", "tool"): "\n"}
    # A template may take one call a turn, and no text beside it. Ollama's history can hold both all the same.
    after_text = between_calls = "\n" + opening
    with contextlib.suppress(_Irregular):
        after_text = around("text and call", "tool", count=8)[1]
    with contextlib.suppress(_Irregular):
        _, _, between_calls, _, _, gaps["tool", "tool"], *_ = around("two calls", "tool", "tool", count=10)
    with contextlib.suppress(_Irregular):
        gaps["call", "user"] = around("call", "user", count=7)[2]
    with contextlib.suppress(_Irregular):
        gaps["tool", "user"] = around("call", "tool", "user", count=8)[3]
    # Ollama parses calls by the plain text that comes first under `if .ToolCalls`, and finds none behind an action.
    tag = re.split('[{"]', opening)[0].strip()
    return (
        f"{{{{ if .ToolCalls }}}}{{{{ if false }}}}{_literal(tag)}{{{{ end }}}}"
        "{{ $said := .Content }}{{ range $index, $call := .ToolCalls }}"
        f"{{{{ if not (or $index $said) }}}}{_literal(opening)}{{{{ else if $index }}}}{_literal(between_calls)}"
        f"{{{{ else }}}}{_literal(after_text)}{{{{ end }}}}"
        f'{{{{ $call.Function.Name }}}}{_literal(to_arguments)}{{{{ template "spaced" $call.Function.Arguments }}}}'
        '{{ end }}{{ $last = "call" }}{{ end }}'
    ), gaps


def _choose(cases: dict[str, str]) -> str:
    """Go that writes the text of the first condition that holds."""
    branches = "{{ else if ".join(f"{condition} }}}}{_literal(text)}" for condition, text in cases.items())
    return f"{{{{ if {branches}{{{{ end }}}}"


def _content(prober: _Prober, frame: tuple[str, str] | None) -> str:
    """Go for a message's text. A user's goes into the input template's `frame`, unless it is so already."""
    if frame is None:
        return "{{ .Content }}"
    before, after = frame
    if before + _TEXT + after not in prober.of_question(before + _TEXT + after):  # the chat template trims
        before, after = before.lstrip(), after.rstrip()
    start, end = len(before.encode()), len(after.encode())
    # Ollama's templates cannot subtract, but what is left after so many bytes is that much shorter.
    has_both = (
        f"(ge (len .Content) {start + end}) (eq (slice .Content 0 {start}) {_quoted(before)}) "
        f"(eq (slice .Content (len (slice .Content {end}))) {_quoted(after)})"
    )
    framed = f"{{{{ {_quoted(before)} }}}}{{{{ .Content }}}}{{{{ {_quoted(after)} }}}}"
    return f'{{{{ if or (ne .Role "user") (and {has_both}) }}}}{{{{ .Content }}}}{{{{ else }}}}{framed}{{{{ end }}}}'


def _messages(gaps: Gaps, prompts: dict[str, str], content: str, calls: str) -> str:
    between = _choose({f'and (eq $last "{last}") (eq .Role "{role}")': text for (last, role), text in gaps.items()})
    return (
        '{{ $last := "none" }}{{ range .Messages }}{{ if ne .Role "system" }}'
        f"{between}{content}{{{{ $last = .Role }}}}{calls}{{{{ end }}}}{{{{ end }}}}"
        + _choose({f'eq $last "{last}"': text for last, text in prompts.items()})
    )


def writes_tools(tokenizer: Any) -> bool:
    """Whether the chat template shows the model the tools on offer."""
    with contextlib.suppress(_Irregular):
        return _Prober(tokenizer).text("user", tools=True) != _Prober(tokenizer).text("user")
    return False


def go_template(tokenizer: Any, tools: bool, frame: tuple[str, str] | None = None) -> str | None:
    """The chat template for Ollama, with or without tool use; None if its turns are too irregular for that."""
    prober = _Prober(tokenizer)
    try:
        turns = prober.around("user", "assistant", "user", count=4)[1:]
        to_answer, to_user, prompt = turns
        start = _opening(prober, turns, tools=False)
        gaps: Gaps = {("user", "assistant"): to_answer, ("assistant", "user"): to_user}
        if not tools:
            return start + _messages(gaps, {"user": prompt}, _content(prober, frame), calls="")
        start = f"{{{{ if .Tools }}}}{_opening(prober, turns, tools=True)}{{{{ else }}}}{start}{{{{ end }}}}"
        calls, more_gaps = _calls(prober, to_answer)
        prompts = {"user": prompt, "tool": prober.around("user", "call", "tool", count=5, tools=True)[-1]}
        return _SPACED_JSON + start + _messages(gaps | more_gaps, prompts, _content(prober, frame), calls)
    except _Irregular:
        return None
