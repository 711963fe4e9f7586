"""Replies in the form of OpenAI's Responses API: a list of output items, and the events that build it."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from lowprec.serving.bodies import Generating, Json, ResponseFormat, ResponsesBody, ToolChoice
from lowprec.serving.deltas import Delta, ToolCall, Usage
from lowprec.serving.refusal import Refusal
from lowprec.serving.replies import Reply, event

_Event = tuple[str, Json]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _tool_choice(choice: str | ToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if allowed := choice.allowed_tools:
        return {"type": "allowed_tools", "mode": allowed.mode, "tools": list(map(_tool_choice, allowed.tools))}
    return {"type": "function", "name": choice.name}


def _format(given: ResponseFormat | None) -> Json:
    if given is None:
        return {"type": "text"}
    return {"type": given.type} | (given.json_schema.model_dump(by_alias=True) if given.json_schema else {})


class ResponseReply(Reply):
    """The last item of the output is the one that is being written."""

    def __init__(self, body: Generating, name: str, count: int) -> None:
        super().__init__(body, name, count)
        self._output: list[Json] = []
        self._status = "in_progress"
        self._numbers = itertools.count()

    def _response(self, usage: Usage | None = None, error: Json | None = None) -> Json:
        body = self._body
        assert isinstance(body, ResponsesBody)
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "model": self._name,
            "status": self._status,
            "error": error,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "usage": usage and self._usage(usage),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tools": [tool.model_dump() for tool in body.tools],
            "tool_choice": _tool_choice(body.tool_choice),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": _format(body.text.format)},  # LangChain parses a streamed answer only if this is there
            "store": False,
        }

    def _usage(self, usage: Usage) -> Json:
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.written,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.written,
        }

    def _of_item(self, kind: str, **fields: Any) -> _Event:
        return kind, {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1} | fields

    def _add_item(self, item: Json) -> Iterator[_Event]:
        yield from self._end_item("completed")
        self._output.append(item | {"status": "in_progress"})
        yield "output_item.added", {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _end_item(self, status: str) -> Iterator[_Event]:
        if not self._output:
            return
        item = self._output[-1]
        if item["type"] == "function_call":
            yield self._of_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            [part] = item["content"]
            logprobs = {"logprobs": part["logprobs"]} if item["type"] == "message" else {}
            yield self._of_item(f"{part['type']}.done", content_index=0, text=part["text"], **logprobs)
            yield self._of_item("content_part.done", content_index=0, part=part)
        item["status"] = status
        yield "output_item.done", {"output_index": len(self._output) - 1, "item": item}

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[_Event]:
        """More of a `message` or of `reasoning`."""
        if not self._output or self._output[-1]["type"] != kind:
            if kind == "message":
                yield from self._add_item({"id": _new_id("msg"), "type": kind, "role": "assistant", "content": []})
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            else:
                yield from self._add_item({"id": _new_id("rs"), "type": kind, "summary": [], "content": []})
                part = {"type": "reasoning_text", "text": ""}
            self._output[-1]["content"].append(part)
            yield self._of_item("content_part.added", content_index=0, part=part)
        [part] = self._output[-1]["content"]
        part["text"] += text
        if kind == "message":
            part["logprobs"].extend(logprobs)
            yield self._of_item("output_text.delta", content_index=0, delta=text, logprobs=logprobs)
        else:
            yield self._of_item("reasoning_text.delta", content_index=0, delta=text)

    def _call(self, call: ToolCall) -> Iterator[_Event]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        yield from self._add_item(item)
        self._output[-1]["arguments"] = call.arguments
        yield self._of_item("function_call_arguments.delta", delta=call.arguments)

    def _take(self, delta: Delta) -> Iterator[_Event]:
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning, [])
        has_message = any(item["type"] == "message" for item in self._output)
        if delta.text or (delta.finish and not delta.calls and (delta.logprobs or not has_message)):
            yield from self._write("message", delta.text, delta.logprobs or [])
        for call in delta.calls:
            yield from self._call(call)
        if delta.finish:
            self._status = "incomplete" if delta.finish == "length" else "completed"
            yield from self._end_item(self._status)

    def _event(self, kind: str, fields: Json) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields, f"response.{kind}")

    def opening(self) -> Iterator[str]:
        return (self._event(kind, {"response": self._response()}) for kind in ("created", "in_progress"))

    def step(self, delta: Delta) -> Iterator[str]:
        return itertools.starmap(self._event, self._take(delta))

    def closing(self, usage: Usage) -> Iterator[str]:
        yield self._event(self._status, {"response": self._response(usage)})

    def failure(self, refusal: Refusal) -> Iterator[str]:
        """OpenAI's client raises on an event that has `error`. Others look for the type, or for a failed response."""
        self._status, error = "failed", refusal.body()["error"]
        yield event(error | {"type": "error", "sequence_number": next(self._numbers), "error": error}, "error")
        yield self._event(
            "failed", {"response": self._response(error={"code": "server_error", "message": str(refusal)})}
        )

    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        for _ in self._take(answers[0]):
            pass
        return self._response(usage)
