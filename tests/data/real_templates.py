"""The chat templates that the installed trl ships, each on a small tokenizer that knows its control tokens."""

import importlib.util
import re
from pathlib import Path

from tests.data.chat_styles import call, make_tokenizer, says, tool

_TRL = importlib.util.find_spec("trl")  # found without importing it, which takes seconds
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else Path("trl is not installed")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

_CONTROL = re.compile(
    r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|\[/?[A-Z][A-Z_]+\]|<(?:start|end)_of_\w+>|</?(?:think|assistant|tool_call)>|〈\|\w+\|〉"
)


def tokenizer_for(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = make_tokenizer(template, merges_spaces=True)
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    return tokenizer


TOOLS = [tool("get_weather", "SAID_weather", "city"), tool("get_price", "SAID_price", "ticker")]
_QUESTION, _ANSWER = says("user", "SAID_question"), says("assistant", "LEARN_answer")
_AGAIN = [says("user", "SAID_again"), says("assistant", "LEARN_reply")]
_CALLS = [call("abcdefgh1", "get_weather", city="LEARN_city"), call("abcdefgh2", "get_price", ticker="LEARN_ticker")]
_RESULTS = [says("tool", f"SAID_result{n}", tool_call_id=f"abcdefgh{n}") for n in (1, 2)]

# Each word that starts with LEARN_ must be trained, and each that starts with SAID_ must be there but not trained.
CASES = {
    "two turns": {"messages": [_QUESTION, _ANSWER, *_AGAIN]},
    "system prompt": {"messages": [says("system", "SAID_system"), _QUESTION, _ANSWER]},
    "reasoning_content": {"messages": [_QUESTION, _ANSWER | {"reasoning_content": "LEARN_thought"}]},
    "reasoning": {"messages": [_QUESTION, _ANSWER | {"reasoning": "LEARN_thought"}]},
    "thinking": {"messages": [_QUESTION, _ANSWER | {"thinking": "LEARN_thought"}]},
    "think tags": {"messages": [_QUESTION, says("assistant", "<think>LEARN_thought</think>LEARN_answer")]},
    "earlier reasoning": {"messages": [_QUESTION, _ANSWER | {"reasoning_content": "LEARN_thought"}, *_AGAIN]},
    "call": {"messages": [_QUESTION, says("assistant", "", tool_calls=_CALLS[:1])]},
    "call and result": {
        "messages": [_QUESTION, says("assistant", "", tool_calls=_CALLS[:1]), _RESULTS[0], _ANSWER],
        "tools": TOOLS,
    },
    "parallel calls": {
        "messages": [_QUESTION, says("assistant", "", tool_calls=_CALLS), *_RESULTS, _ANSWER],
        "tools": TOOLS,
    },
    "everything": {
        "messages": [
            says("system", "SAID_system"),
            _QUESTION,
            says("assistant", "LEARN_aside", tool_calls=_CALLS[:1]),
            _RESULTS[0],
            _ANSWER,
            says("system", "SAID_later"),
            _AGAIN[0],
            _AGAIN[1] | {"reasoning_content": "LEARN_thought"},
        ],
        "tools": TOOLS,
    },
}
