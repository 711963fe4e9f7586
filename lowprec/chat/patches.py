"""Patches to a model's chat template, written in Jinja so that they ship inside it.

The model's own text is never edited. Patches before it rewrite `messages` and `tools` into a form that it can write,
so transformers and llama.cpp ask the saved model exactly as it was trained. They keep to the Jinja that both know.
"""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Any

VERSION = 1


@dataclass(frozen=True)
class Patch:
    """One rewrite: what the user is told of it, and its Jinja."""

    notice: str
    jinja: str


def _for_each_message(body: str) -> str:
    """A loop in which `body` may replace `message`."""
    return f"""\
{{%- set lowprec = namespace(messages=[], joining=false) %}}
{{%- for message in messages %}}
{body}
  {{%- set lowprec.messages = lowprec.messages + [message] %}}
{{%- endfor %}}
{{%- set messages = lowprec.messages %}}
"""


def _rewrite_answers(condition: str, body: str) -> str:
    """A loop in which `body` may replace the `content`, `thought` and `calls` of the answers that meet `condition`."""
    return _for_each_message(f"""\
  {{%- set content = message.content or '' %}}
  {{%- set thought = message.reasoning_content or message.thinking or message.reasoning %}}
  {{%- set calls = message.tool_calls %}}
  {{%- if message.role == 'assistant' and {condition} %}}
{body}
    {{%- if calls and thought %}}
      {{%- set message = {{'role': 'assistant', 'content': content, 'tool_calls': calls,
                         'reasoning_content': thought, 'thinking': thought, 'reasoning': thought}} %}}
    {{%- elif thought %}}
      {{%- set message = {{'role': 'assistant', 'content': content,
                         'reasoning_content': thought, 'thinking': thought, 'reasoning': thought}} %}}
    {{%- elif calls %}}
      {{%- set message = {{'role': 'assistant', 'content': content, 'tool_calls': calls}} %}}
    {{%- else %}}
      {{%- set message = {{'role': 'assistant', 'content': content}} %}}
    {{%- endif %}}
  {{%- endif %}}""")


def _into_user_turn(condition: str, text: str, separator: str) -> str:
    """Make each message that meets `condition` the user's `text`, joined to its neighbours so that roles alternate."""
    return _for_each_message(f"""\
  {{%- set moved = {condition} %}}
  {{%- if moved or (message.role == 'user' and lowprec.joining) %}}
    {{%- set text = ({text}) if moved else message.content %}}
    {{%- if lowprec.messages and lowprec.messages[-1].role == 'user' %}}
      {{%- set text = lowprec.messages[-1].content ~ '{separator}' ~ text %}}
      {{%- set lowprec.messages = lowprec.messages[:-1] %}}
    {{%- endif %}}
    {{%- set message = {{'role': 'user', 'content': text}} %}}
  {{%- endif %}}
  {{%- set lowprec.joining = moved %}}""")


_ARGUMENTS = "(call.function.arguments if call.function.arguments is string else call.function.arguments | tojson)"
_ARGUMENTS_AS_TEXT = f"""\
    {{%- set written = namespace(calls=[]) %}}
    {{%- for call in calls %}}
      {{%- set function = {{'name': call.function.name, 'arguments': {_ARGUMENTS}}} %}}
      {{%- set written.calls = written.calls + [{{'id': call.id or '', 'type': 'function', 'function': function}}] %}}
    {{%- endfor %}}
    {{%- set calls = written.calls %}}"""
_CALLS_AS_TEXT = f"""\
    {{%- set written = namespace(text=content) %}}
    {{%- for call in calls %}}
      {{%- set written.text = written.text ~ ('\\n' if written.text else '') ~ '<tool_call>\\n{{"name": "'
          ~ call.function.name ~ '", "arguments": ' ~ {_ARGUMENTS} ~ '}}\\n</tool_call>' %}}
    {{%- endfor %}}
    {{%- set content = written.text %}}
    {{%- set calls = none %}}"""
_REASONING_AS_TEXT = """\
    {%- set content = '<think>\\n' ~ (thought | trim) ~ '\\n</think>\\n\\n' ~ content %}
    {%- set thought = none %}"""
# The template would cut at </think>, so it is handed other tags, which are changed back in what it has written.
_HIDE_THOUGHT = """\
    {%- set parts = content.split('</think>') %}
    {%- set content = '<lowprec_think>\\n' ~ (parts[0] | replace('<think>', '') | trim) ~ '\\n</lowprec_think>\\n\\n'
        ~ (parts[1:] | join('</lowprec_think>') | trim) %}"""
_SHOW_THOUGHT = """\
{#- An empty thought that the template wrote makes way for the real one. #}
{%- set lowprec_text = lowprec_text | replace('<think></think><lowprec_think>', '<think>')
    | replace('</think><lowprec_think>', '<think>') | replace('lowprec_think>', 'think>') %}
"""
_NO_LATER_QUESTION = "not (messages[loop.index:] | selectattr('role', 'equalto', 'user') | list)"
_TOOLS_IN_SYSTEM = """\
{%- if tools %}
  {%- set lowprec_own = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}
  {%- set messages = [{'role': 'system', 'content': lowprec_own ~ 'Tools: ' ~ (tools | tojson)}]
      + (messages[1:] if messages[0].role == 'system' else messages) %}
  {%- set tools = none %}
{%- endif %}
"""
_TEXT_AS_PARTS = """\
  {%- if message.content is string %}
    {%- set message = {'role': message.role, 'content': [{'type': 'text', 'text': message.content}]} %}
  {%- endif %}"""

# In the order in which they run.
PATCHES = {
    "arguments": Patch(
        "takes a call's arguments as JSON text, so it is given them in that form",
        _rewrite_answers("calls", _ARGUMENTS_AS_TEXT),
    ),
    "calls": Patch(
        "has no tool calls, so they are written as <tool_call>JSON</tool_call>",
        _rewrite_answers("calls", _CALLS_AS_TEXT),
    ),
    "reasoning": Patch(
        "has no place for reasoning, so it opens the answer as <think>...</think>",
        _rewrite_answers("thought", _REASONING_AS_TEXT),
    ),
    "thoughts": Patch(
        "cuts what comes before </think>, so it is made to keep that after the last question",
        _rewrite_answers(f"content is string and '</think>' in content and {_NO_LATER_QUESTION}", _HIDE_THOUGHT),
    ),
    "results": Patch(
        "has no tool results, so they are written into the user's turn as <tool_response>...</tool_response>",
        _into_user_turn(
            "message.role == 'tool'", "'<tool_response>\\n' ~ message.content ~ '\\n</tool_response>'", "\\n"
        ),
    ),
    "later_system": Patch(
        "takes a system message only at the start, so a later one is written into the user's turn",
        _into_user_turn("message.role == 'system' and not loop.first", "message.content", "\\n\\n"),
    ),
    "tools": Patch("has no list of tools, so it is added to the system prompt as JSON", _TOOLS_IN_SYSTEM),
    "system": Patch(
        "has no system role that it always writes, so the system prompt opens the first user message",
        _into_user_turn("message.role == 'system'", "message.content", "\\n\\n"),
    ),
    "parts": Patch("takes text only as a list of parts, so it is given that", _for_each_message(_TEXT_AS_PARTS)),
    "no_tools": Patch("fails without a list of tools, so it is given an empty one", "{%- set tools = tools or [] %}\n"),
}

_OWN_STARTS, _OWN_ENDS = "{# The model's own template starts here. #}\n", "{# The model's own template ends here. #}\n"
_HEADER = re.compile(r"\{# Amended by lowprec: (\{.*\}) #\}\n")


def jinja_literal(value: Any) -> str:
    """A JSON value as Jinja spells it."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{jinja_literal(str(key))}: {jinja_literal(item)}" for key, item in value.items()) + " }"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(jinja_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ChatTemplate:
    """A model's own template and our patches to it."""

    own: str
    patches: frozenset[str] = frozenset()  # names in STEPS
    arguments: dict[str, Any] = field(default_factory=dict)  # defaults for the template's variables
    cut_endings: tuple[str, ...] = ()  # what its prompt may end with that the trained answers did not follow

    @classmethod
    def parse(cls, text: str) -> "ChatTemplate":
        """The inverse of `text`. A template that was patched in another way, or edited since, is taken as it is."""
        header = _HEADER.match(text)
        try:
            stored = json.loads(header[1]) if header else {}
            own, ended, _ = text.partition(_OWN_STARTS)[2].partition(_OWN_ENDS)
            patches, arguments, endings = frozenset(stored["steps"]), dict(stored["arguments"]), stored["cut_endings"]
            parsed = cls(own + "\n" if ended else own, patches, arguments, tuple(endings))
            return parsed if parsed.text == text else cls(text)
        except (ValueError, LookupError, TypeError):
            return cls(text)

    @functools.cached_property
    def text(self) -> str:
        """The whole template, which is the model's own if nothing was added."""
        if not (self.patches or self.arguments or self.cut_endings):
            return self.own
        patches = [name for name in PATCHES if name in self.patches]
        record = {"version": VERSION, "steps": patches, "arguments": self.arguments, "cut_endings": self.cut_endings}
        header = json.dumps(record).replace("#", "\\u0023")  # which could end the comment
        before = [f"{{# Amended by lowprec: {header} #}}\n"]
        for name, value in self.arguments.items():
            before.append(
                f"{{%- if {name} is not defined %}}{{% set {name} = {jinja_literal(value)} %}}{{% endif %}}\n"
            )
        before += [PATCHES[name].jinja for name in patches]
        after = [_SHOW_THOUGHT] if "thoughts" in patches else []
        for ending in map(jinja_literal, self.cut_endings):
            after.append(
                f"{{%- if add_generation_prompt and lowprec_text.endswith({ending}) %}}\n"
                f"  {{%- set lowprec_text = lowprec_text[:(lowprec_text | length) - ({ending} | length)] %}}\n"
                "{%- endif %}\n"
            )
        if not after:
            return "".join([*before, _OWN_STARTS, self.own])
        own = self.own.removesuffix("\n")  # Jinja drops the newline that ends a template
        captured = ["{%- set lowprec_text %}\n", _OWN_STARTS, own, _OWN_ENDS, "{% endset %}\n"]
        return "".join([*before, *captured, *after, "{{- lowprec_text }}"])
