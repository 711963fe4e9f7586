"""The Responses API's input items, as the messages of a chat."""

from typing import Any

from lowprec.serving.bodies import Json
from lowprec.serving.refusal import Refusal


def _texts(parts: Any) -> str:
    return (
        "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        if isinstance(parts, list)
        else ""
    )


def _result(output: Any) -> Any:
    """A tool's result. A list of parts would otherwise be taken for data."""
    if not isinstance(output, list):
        return output
    if not all(isinstance(part, dict) and part.get("type") == "input_text" for part in output):
        raise Refusal("A function_call_output holds a part that is not text. Remove that part.", param="input")
    return _texts(output)


def as_messages(items: str | list[Json], instructions: str | None) -> list[Json]:
    """One turn of the assistant is several items there: its reasoning, its text, and each call."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def assistant(is_new: bool) -> Json:
        if is_new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                has_spoken = bool(messages and messages[-1]["content"])
                assistant(has_spoken)["content"] = item.get("content") or ""
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                if thought := _texts(item.get("content")) or _texts(item.get("summary")):
                    assistant(is_new=True)["reasoning_content"] = thought
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                assistant(is_new=False).setdefault("tool_calls", []).append(call)
            case "function_call_output":
                result = _result(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
            case "item_reference":
                remedy = "This server stores nothing, so send the item itself. Most clients do with store=false."
                raise Refusal(f"input[{index}] refers to a stored item. {remedy}", param=f"input[{index}]")
            case other:
                kinds = "message, reasoning, function_call and function_call_output"
                raise Refusal(f"input[{index}] is a {other!r:.40}. This server takes {kinds}.", param=f"input[{index}]")
    return messages
