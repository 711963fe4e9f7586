"""A chat request and a Responses request, brought to one form."""

from dataclasses import dataclass
from typing import Any

from lowprec.serving.bodies import ChatBody, Function, Json, ResponseFormat, ResponsesBody, ToolChoice
from lowprec.serving.items import as_messages
from lowprec.serving.refusal import Refusal

UNCONSTRAINED = {"choices": ["any"], "json_schema": None}


@dataclass
class Chat:
    body: ChatBody | ResponsesBody
    messages: list[Any]
    tools: list[tuple[Function, Json]]  # each also as the template is to show it
    response_format: ResponseFormat | None
    longest: int | None
    effort: str | None
    top_log_probs: int | None
    continues: bool = False

    @classmethod
    def of(cls, body: ChatBody | ResponsesBody) -> "Chat":
        return cls._of_chat(body) if isinstance(body, ChatBody) else cls._of_response(body)

    @classmethod
    def _of_chat(cls, body: ChatBody) -> "Chat":
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if body.add_generation_prompt is body.continue_final_message:
            message = "add_generation_prompt must be false with continue_final_message, and true without it."
            raise Refusal(message, param="add_generation_prompt")
        return cls(
            body,
            body.messages,
            tools=[(tool.function, given) for tool, given in zip(body.tools, body.given_tools, strict=True)],
            response_format=body.response_format,
            longest=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            effort=body.reasoning_effort,
            top_log_probs=(body.top_logprobs or 0) if body.logprobs else None,
            continues=body.continue_final_message,
        )

    @classmethod
    def _of_response(cls, body: ResponsesBody) -> "Chat":
        def as_in_a_chat(tool: Function) -> Json:
            function = tool.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
            return {"type": "function", "function": function}

        return cls(
            body,
            as_messages(body.input, body.instructions),
            tools=[(tool, as_in_a_chat(tool)) for tool in body.tools],
            response_format=body.text.format,
            longest=body.max_output_tokens,
            effort=body.reasoning.effort,
            top_log_probs=(body.top_logprobs or 0) if "message.output_text.logprobs" in body.include else None,
        )


def constraint_keys(given: ResponseFormat | None) -> Json:
    """The keys of `Generation` that it stands for."""
    if given is None:
        return {}
    if given.type == "text":
        return dict(UNCONSTRAINED)
    named = given.json_schema if given.type == "json_schema" else None
    return UNCONSTRAINED | {"json_schema": named.schema_ if named else {"type": "object"}}


def offered_tools(
    choice: str | ToolChoice, tools: list[tuple[Function, Json]]
) -> tuple[list[tuple[Function, Json]], bool]:
    """The tools that `tool_choice` leaves the model, and whether it must call one."""
    if isinstance(choice, str):
        names, must_call = [function.name for function, _ in tools if choice != "none"], choice == "required"
    elif allowed := choice.allowed_tools:
        names, must_call = [each.name or "" for each in allowed.tools], allowed.mode == "required"
    else:
        names, must_call = [choice.name or ""], True
    if (must_call and not names) or set(names) - {function.name for function, _ in tools}:
        message = "tool_choice must be auto or none or, with tools, required or the functions of some of them."
        raise Refusal(message, param="tool_choice")
    return [tool for tool in tools if tool[0].name in names], must_call
