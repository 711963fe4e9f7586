"""The bodies of requests, as OpenAI's API has them. null counts as absent, and an unknown field is refused."""

import codecs
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails, from_json

from lowprec.chat.messages import MAX_MESSAGES
from lowprec.decoding.generation import MAX_STOPS
from lowprec.serving.refusal import Refusal

MAX_TOOLS = 512
MAX_TOP_LOG_PROBS = 20
MAX_INPUTS = 2048  # texts to classify or embed at once, as at OpenAI

Json = dict[str, Any]
Whole = Annotated[int, Field(gt=-(2**64), lt=2**64)]  # JSON's numbers have no bound, and those of torch do
TokenLimit = Annotated[int, Field(ge=-1, lt=2**64)]  # -1 for all that the context has room for
TopLogProbs = Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _Part(BaseModel):
    """An object within a body. Clients add their own keys to these, which say nothing about the answer."""

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Function(_Part):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(_Part):
    type: Literal["function"] = "function"
    function: Function


class ResponsesTool(Function):
    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "function") != "function":
            raise ValueError(f"is a {given['type']!r:.40} tool, and this server takes only functions")
        return given


class AllowedTools(_Part):
    mode: Literal["auto", "required"]
    tools: Annotated[list["ToolChoice"], Field(max_length=MAX_TOOLS)]


class ToolChoice(_Part):
    """One function, or `allowed_tools`. The chat endpoint nests what the Responses API spells out."""

    type: Literal["function", "allowed_tools"] = "function"
    name: str | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("function"), dict):
            return given | {"name": given["function"].get("name")}
        return {"allowed_tools": given} | given if isinstance(given, dict) and "mode" in given else given


class NamedSchema(_Part):
    name: str = "answer"
    schema_: Json = Field(alias="schema")  # never a text, which would name a file


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, given: Any) -> Any:
        is_schema = isinstance(given, dict) and given.get("type") == "json_schema"
        return given | {"json_schema": given.get("json_schema") or given} if is_schema else given


class StreamOptions(_Part):
    include_usage: bool = False


class Body(_Part):
    model_config = ConfigDict(extra="forbid")
    unused: ClassVar[tuple[str, ...]] = ("user",)  # fields that change no answer
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}  # each is refused unless it has one of these values

    model: str | None = None
    ignored: list[str] = Field(default=[], exclude=True)  # those of `unused` that were given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)  # which stops at 200 levels
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON: {error!s:.200}") from None
        if not isinstance(given, dict):
            raise Refusal(f"The body must be a JSON object, not {given!r:.40}.")
        for name, neutral in cls.unsupported.items():
            if given.pop(name, None) not in (None, *neutral):
                raise Refusal(
                    f"{name} is not supported by this server. {_REMEDIES.get(name, 'Leave it out.')}", param=name
                )
        ignored = [name for name in cls.unused if given.pop(name, None) is not None]
        # Checked here, since pydantic would describe every one of a million unknown fields.
        known = cls.model_fields.keys() - {"ignored", "given_tools"}
        for name, value in given.items():
            if name not in known and value is not None:
                raise Refusal(f"{name:.80} is not a field that this server knows. Leave it out.", param=name[:80])
        try:
            return cls.model_validate(given | {"ignored": ignored})
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False)) from None


class Generating(Body):
    """What the three endpoints that generate text share."""

    unused: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "verbosity", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    unsupported = {"logit_bias": ({},), "suffix": ("",), "modalities": (["text"],)}

    temperature: float | None = None
    top_p: float | None = None
    top_k: Whole | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Annotated[list[Any], Field(max_length=MAX_STOPS)] | None = None
    choices: list[Any] | None = None
    seed: Whole | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class CompletionBody(Generating):
    prompt: str | list[Any]
    n: Whole | None = None
    best_of: Whole | None = None
    max_tokens: TokenLimit | None = None
    logprobs: TopLogProbs | None = None
    echo: bool = False
    response_format: ResponseFormat | None = None


class _Conversing(Generating):
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: TopLogProbs | None = None
    chat_template_kwargs: Annotated[Json, Field(max_length=64)] = {}


class ChatBody(_Conversing):
    messages: Annotated[list[Any], Field(max_length=MAX_MESSAGES)]
    tools: Annotated[list[ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    n: Whole | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    given_tools: list[Any] = Field([], validation_alias="tools")  # the template shows them key for key


class TextOptions(_Part):
    format: ResponseFormat | None = None


class ReasoningOptions(_Part):
    effort: Effort | None = None


class ResponsesBody(_Conversing):
    unused = (*Generating.unused, "max_tool_calls")  # which counts only OpenAI's built-in tools
    unsupported = Generating.unsupported | {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }

    input: str | Annotated[list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    max_output_tokens: TokenLimit | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Annotated[list[str], Field(fail_fast=True)] = []


class ClassifyBody(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]

    @field_validator("input", mode="before")
    @classmethod
    def _is_no_ids(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("must be texts, not token ids. In LangChain, set check_embedding_ctx_length=False")
        return given

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input


class EmbeddingsBody(ClassifyBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    input_type: Literal["document", "query"] = "document"


_STATELESS = "It stores nothing, so send the whole conversation as input."
_REMEDIES = {"previous_response_id": _STATELESS, "conversation": _STATELESS}


def _param(location: Iterable[str | int]) -> str:
    """Without the names that pydantic gives the members of a union."""
    steps = [step for step in location if isinstance(step, int) or (step.isidentifier() and step.islower())]
    steps = [step for step in steps if step != "str"]
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")


def _refusal(errors: list[ErrorDetails]) -> Refusal:
    """For the first field at fault. Of a union's members, the one that came closest speaks."""
    own = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    error = max(own, key=lambda error: (len(error["loc"]), not error["type"].endswith("_type")))
    param = _param(error["loc"])
    if error["type"] == "missing":
        return Refusal(f"{param} is required.", param=param)
    if error["type"] == "value_error":
        return Refusal(f"{param} {error['ctx']['error']}.", param=param)
    if error["type"] == "model_type":
        return Refusal(f"{param} must be an object, not {error['input']!r:.40}.", param=param)
    rule = error["msg"].partition(" should ")[2].partition(" after validation")[0].replace("a valid ", "a ")
    return Refusal(f"{param} must {rule.replace('a integer', 'an integer')}, not {error['input']!r:.40}.", param=param)
