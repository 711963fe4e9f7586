"""Template probing: render made-up conversations to find the least patch with which each kind of piece is written."""

import contextlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from lowprec.chat import coverage
from lowprec.chat.messages import Conversation, Message, own_system, spell_reasoning
from lowprec.chat.patches import PATCHES
from lowprec.chat.rendering import Renderer
from lowprec.chat.rewrites import REWRITES

# Variables with which templates turn their own form of reasoning on and off, and the value for each.
THINKING_SWITCHES = {"enable_thinking": (True, False), "thinking": (True, False), "thinking_mode": ("thinking", "chat")}


@dataclass(frozen=True)
class Probe:
    """Something that a conversation may hold, and for which a template may lack a place."""

    arises: Callable[[Conversation], bool]
    conversations: list[Conversation]
    pieces: set[str]  # the kinds that the probes' text must hold
    remedies: list[str]  # in order of preference; each is names from STEPS, REWRITES and THINKING_SWITCHES


def _says(role: str, word: str, **more: object) -> Message:
    return {"role": role, "content": f"probe{word}" if word else "", **more}


def _calls(*words: str, with_ids: bool = True) -> list[Message]:
    """An answer that makes a call for each word, and their results."""
    calls, results = [], []
    for word in words:
        function = {"name": f"probe_{word}", "arguments": {"probekey": f"probevalue{word}"}}
        calls.append({"type": "function", "function": function} | ({"id": f"id_{word}"} if with_ids else {}))
        results.append(_says("tool", f"result{word}") | ({"tool_call_id": f"id_{word}"} if with_ids else {}))
    return [_says("assistant", "", tool_calls=calls), *results]


def _any_message(test: Callable[[Message], object]) -> Callable[[Conversation], bool]:
    return lambda conversation: any(map(test, conversation.messages))


_SYSTEM, _QUESTION, _ANSWER = _says("system", "system"), _says("user", "question"), _says("assistant", "answer")
_SECOND_ROUND = [_says("user", "again"), _says("assistant", "reply")]
_FUNCTION = {
    "name": "probe_tool",
    "description": "probedescription",
    "parameters": {
        "type": "object",
        "properties": {"probeparameter": {"type": "string", "description": "probedetail"}},
        "required": ["probeparameter"],
    },
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_THOUGHT = spell_reasoning("probethought")

# In the order in which they are met, since a remedy may rest on an earlier one: tools can go into the system prompt.
PROBES = {
    "text": Probe(
        lambda conversation: True,
        [Conversation([_QUESTION, _ANSWER, *_SECOND_ROUND])],
        {coverage.MESSAGE},
        ["no_tools", "parts"],
    ),
    "system": Probe(
        lambda conversation: own_system(conversation.messages) is not None,
        [Conversation([_SYSTEM, _QUESTION, _ANSWER]), Conversation([_SYSTEM, _QUESTION, _ANSWER, *_SECOND_ROUND])],
        {coverage.SYSTEM},
        ["system"],
    ),
    "later system": Probe(
        lambda conversation: any(message["role"] == "system" for message in conversation.messages[1:]),
        [Conversation([_SYSTEM, _QUESTION, _ANSWER, _says("system", "later"), *_SECOND_ROUND])],
        {coverage.SYSTEM},
        ["later_system", "system"],
    ),
    "tools": Probe(
        lambda conversation: bool(conversation.tools),
        [Conversation([_QUESTION, _ANSWER], _TOOLS)],
        {coverage.TOOLS},
        ["tools", "tools system"],
    ),
    "bare tools": Probe(
        lambda conversation: any("function" not in tool for tool in conversation.tools),
        [Conversation([_QUESTION, _ANSWER], [_FUNCTION])],
        {coverage.TOOLS},
        ["wrapped_tools"],
    ),
    "calls": Probe(
        _any_message(lambda message: message["role"] == "tool" or "tool_calls" in message),
        [
            Conversation([_QUESTION, _calls("one")[0]]),
            Conversation([_QUESTION, *_calls("one"), _ANSWER, *_SECOND_ROUND]),
            Conversation([_QUESTION, *_calls("one", with_ids=False), *_calls("two", with_ids=False), _ANSWER]),
        ],
        {coverage.CALL, coverage.RESULT, coverage.MESSAGE},
        ["call_ids", "arguments", "arguments call_ids", "results", "calls", "calls results"],
    ),
    "parallel calls": Probe(
        _any_message(lambda message: len(message.get("tool_calls", ())) > 1),
        [Conversation([_QUESTION, *_calls("one", "two"), _ANSWER])],
        {coverage.CALL, coverage.RESULT},
        ["single_calls"],
    ),
    "reasoning": Probe(
        _any_message(lambda message: message.get("reasoning_content")),
        [Conversation([_QUESTION, _ANSWER | _THOUGHT])],
        {coverage.REASONING},
        [*THINKING_SWITCHES, "reasoning", "reasoning thoughts"],
    ),
    "tagged reasoning": Probe(
        _any_message(lambda message: message["role"] == "assistant" and "</think>" in message["content"]),
        [Conversation([_QUESTION, _ANSWER | {"content": "<think>probethought</think>probeanswer"}])],
        {coverage.REASONING},
        [*THINKING_SWITCHES, "thoughts"],
    ),
}


def _serves(renderer: Renderer, probe: Probe) -> bool:
    with contextlib.suppress(Exception):  # a template may reject a probe in any way
        return not any(renderer.transcript(each).left_out & probe.pieces for each in probe.conversations)
    return False


def _with_remedy(renderer: Renderer, names: set[str]) -> Renderer:
    template = renderer.template
    switches = {name: on for name, (on, _) in THINKING_SWITCHES.items() if name in names}
    patches = template.patches | (names & PATCHES.keys())
    template = replace(template, patches=patches, arguments=switches | template.arguments)  # the user's own stay
    return replace(renderer, template=template, rewrites=renderer.rewrites | (names & REWRITES.keys()))


def patch_for(renderer: Renderer, probe: Probe) -> Renderer:
    """`renderer`, with the first remedy that meets `probe`. If none does, the check of each record names the loss."""
    if _serves(renderer, probe):
        return renderer
    remedied = (_with_remedy(renderer, set(remedy.split())) for remedy in probe.remedies)
    return next((candidate for candidate in remedied if _serves(candidate, probe)), renderer)


def has_reasoning(conversation: Conversation) -> bool:
    return any(PROBES[label].arises(conversation) for label in ("reasoning", "tagged reasoning"))


def without_thinking(renderer: Renderer, fixed: Collection[str]) -> Renderer:
    """`renderer` with its template's thinking turned off, unless it has no switch or that is among the `fixed`."""
    for name, (_, off) in THINKING_SWITCHES.items():
        if name not in fixed and re.search(rf"\b{name}\b", renderer.template.own):
            template = replace(renderer.template, arguments=renderer.template.arguments | {name: off})
            candidate = replace(renderer, template=template)
            with contextlib.suppress(Exception):
                before, after = (each.transcript(Conversation([_QUESTION, _ANSWER])) for each in (renderer, candidate))
                if after.prompt and after.prompt != before.prompt and after.text.startswith(after.prompt):
                    return candidate
    return renderer


def with_thinking(renderer: Renderer, fixed: Collection[str]) -> Renderer:
    """The reverse, for a template that was saved with its thinking off, or whose prompt closes it by default."""
    free = {name: both for name, both in THINKING_SWITCHES.items() if name not in fixed}
    off = {name: value for name, (_, value) in free.items()}
    arguments = {name: value for name, value in renderer.template.arguments.items() if (name, value) not in off.items()}
    if arguments != renderer.template.arguments:
        renderer = replace(renderer, template=replace(renderer.template, arguments=arguments))
    with contextlib.suppress(Exception):
        for candidate in (renderer, *(_with_remedy(renderer, {name}) for name in free)):
            if not candidate.prompt(Conversation([_QUESTION])).rstrip().endswith("</think>"):
                return candidate
    return renderer
