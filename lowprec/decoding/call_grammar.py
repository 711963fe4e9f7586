"""Tool calls in a model's own form, as rules for llguidance."""

import json
import re
from collections.abc import Callable, Mapping

from lowprec.chat.tool_arguments import read_json
from lowprec.chat.tool_calls import PROBE_ID, CallForm

# llguidance's lexer never goes back. So where a call begins as a JSON answer does, both need the same lexemes.
_JSON_LEXEMES = {"{": "BEGIN_OBJECT", "}": "END_OBJECT", ":": "COLON", ",": "COMMA"}
_TAG = r"<[^<>\s]+>|\[[A-Z_/]+\]"
_PIECE = re.compile(rf'{_TAG}|"[\w.-]*"|\{{\s*|\s*\}}|\s*[:,]\s*|\s+|[\w.-]+|.', re.DOTALL)


def _loosely(text: str, mark: Callable[[str], str]) -> str:
    """`text` with any spacing, and any id."""
    parts = []
    for piece in _PIECE.findall(text):
        if PROBE_ID in piece:
            parts.append(f"/{piece.replace(PROBE_ID, '[a-zA-Z0-9_]{1,40}')}/")
        elif piece.isspace():
            parts.append("SPACE?")
        else:
            parts.append(_JSON_LEXEMES.get(piece.strip()) or mark(piece))
    return " ".join(parts)


def call_rules(form: CallForm, arguments: Mapping[str, str], mark: Callable[[str], str]) -> str:
    """Rules that define `calls`. `arguments` has the rule for each tool's, and `mark` gives the grammar of a tag.

    Arguments that the model does not write as JSON are left free.
    """
    if form.read_arguments is not read_json:
        tags = sorted({mark(tag) for tag in re.findall(_TAG, form.written)})
        free = " | ".join(["/(.|\\n)+/", *(tag for tag in tags if tag.startswith("<["))])
        names = " | ".join(map(json.dumps, arguments))
        return f"calls: {_loosely(form.opening.lstrip(), mark)} ({names}) ({free})+"

    def call(before: str) -> str:
        return " | ".join(f"{_loosely(before + name + form.middle, mark)} {rule}" for name, rule in arguments.items())

    closing = _loosely(form.closing.rstrip(), mark)
    return f"calls: ({call(form.opening.lstrip())}) ({call(form.between)})* {closing}"
