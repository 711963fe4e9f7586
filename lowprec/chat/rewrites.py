"""Message rewrites: other ways to record the same tool use, for templates that take only one of them.

These are not patches to the template: a model trained on them writes its calls in the template's own form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lowprec.chat.messages import Conversation, Message


@dataclass(frozen=True)
class Rewrite:
    """What the user is told, and the change."""

    notice: str
    apply: Callable[[Conversation], Conversation]


def _wrap_tools(conversation: Conversation) -> Conversation:
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in conversation.tools]
    return replace(conversation, tools=tools)


def _take_answered(calls: list[dict], result: Message) -> dict | None:
    """Remove from `calls` the one that `result` answers: by its id, or else the first."""
    named = [index for index, call in enumerate(calls) if call.get("id", "") == result.get("tool_call_id")]
    return calls.pop(named[0] if named else 0) if calls else None


def _number_calls(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    unanswered: list[dict] = []
    count = 0
    for message in conversation.messages:
        if calls := message.get("tool_calls"):
            ids = [f"call{count + index:05}" for index in range(len(calls))]  # Mistral wants nine letters or digits
            count += len(calls)
            unanswered = [call | {"new_id": new} for call, new in zip(calls, ids, strict=True)]
            message = message | {"tool_calls": [call | {"id": new} for call, new in zip(calls, ids, strict=True)]}
        elif message["role"] == "tool" and (call := _take_answered(unanswered, message)):
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["new_id"]}
        messages.append(message)
    return replace(conversation, messages=messages)


def _one_call_a_turn(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    waiting: list[dict] = []  # the calls of the latest answer that have no turn yet
    turn: Message = {}

    def give_turn(call: dict) -> None:
        nonlocal turn
        messages.append(turn | {"tool_calls": [call]})
        turn = {key: value for key, value in turn.items() if key in ("role", "weight")} | {"content": ""}

    for message in conversation.messages:
        if message["role"] == "tool" and (call := _take_answered(waiting, message)):
            give_turn(call)
        while waiting and message["role"] != "tool":
            give_turn(waiting.pop(0))
        if message.get("tool_calls"):
            turn, waiting = message, list(message["tool_calls"])
        else:
            messages.append(message)
    for call in waiting:
        give_turn(call)
    return replace(conversation, messages=messages)


# In the order in which they apply.
REWRITES = {
    "wrapped_tools": Rewrite('takes a tool only as {"type": "function", ...}, so each is wrapped', _wrap_tools),
    "call_ids": Rewrite("needs an id of its own form on each tool call, so they are numbered", _number_calls),
    "single_calls": Rewrite(
        "takes one tool call a turn, so parallel calls become turns of their own, each before its result",
        _one_call_a_turn,
    ),
}
