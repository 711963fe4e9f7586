"""From a request's body to the answers that the engine is to write. No field is ever taken for a file or an address."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any

from lowprec.chat.prompts import Prompt, prompt_ids
from lowprec.decoding.answers import AnswerForm
from lowprec.decoding.constraints import Grammar
from lowprec.decoding.generation import Generation
from lowprec.decoding.request import Request, check_prompt
from lowprec.decoding.sampling import Sampling
from lowprec.errors import ConfigError
from lowprec.models.source import ModelSource
from lowprec.notices import notice_once
from lowprec.serving.fields import NUMBER, Fields
from lowprec.serving.refusal import Refusal
from lowprec.serving.settings import ServerConfig
from lowprec.training_info.prompter import Prompter

_MOST_TOP_LOG_PROBS = 20
_SEEDS = 2**63
_KINDS: dict[str, tuple[type, ...]] = {  # of the fields that have the name of a key of `Generation`
    **dict.fromkeys(("temperature", "top_p", "min_p"), NUMBER),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), NUMBER),
    **dict.fromkeys(("top_k", "n"), (int,)),
    "stop": (str, list),
    "choices": (list,),
}
# Fields of OpenAI's that say nothing about the answer.
_BOOKKEEPING = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_UNCONSTRAINED = {"choices": ["any"], "json_schema": None}
_USUAL_NEW_TOKENS = 1024


@dataclass
class Job:
    """What one HTTP request asks for."""

    is_chat: bool
    form: AnswerForm
    prompts: list[Prompt]
    samplings: list[Sampling]  # for each prompt, whose length limits its answers'
    streams: bool
    streams_usage: bool
    top_log_probs: int | None  # alternatives to list for each token; None for no log-probabilities at all
    echoes: list[str] | None = None  # the prompts' texts, if each answer is to begin with its own
    writes: bool = True  # False for max_tokens=0, which only gives the prompts' log-probs
    must_call: bool = False  # the answer is then one call, as JSON
    most_calls: int | None = None

    @property
    def size(self) -> int:
        return len(self.prompts) * self.form.n

    def requests(self) -> list[Request]:
        """The `n` answers to the first prompt, then those to the second, and so on."""
        pairs = zip(self.prompts, self.samplings, strict=True)
        requests = [request for prompt, sampling in pairs for request in self.form.requests(prompt, sampling)]
        for request in requests:
            request.top_log_probs = self.top_log_probs
            request.wants_prompt_log_probs = self.echoes is not None and self.top_log_probs is not None
        return requests


class JobReader:
    """Checks and tokenizes requests to one model. A fault raises Refusal or ConfigError. Not for several threads."""

    def __init__(self, cfg: ServerConfig, source: ModelSource, name: str, seed: int) -> None:
        self._cfg, self._source, self._name = cfg, source, name
        self.context = cfg.context(source.context_length)
        self._seeds = random.Random(seed)  # for the requests that bring none
        defaults = {key: getattr(cfg, key) for key in Generation.names()}
        defaults["json_schema"] = cfg.schema()  # its file is read now, and once
        self._defaults = Generation(**defaults)
        self._defaults.for_model(source, cfg.as_trained).form(source)  # which checks the keys

    def chat(self, body: bytes) -> Job:
        fields = Fields.parse(body)
        messages, tools = fields.need("messages", list), fields.take("tools", list, default=[])
        parameters = _parameters_by_name(tools)
        choice = fields.take("tool_choice", str, dict, default="auto")
        forced = _forced_tools(choice, parameters)
        keys = _response_format(fields)
        if arguments := fields.take("chat_template_kwargs", dict):
            keys["template_args"] = (self._defaults.template_args or {}) | arguments
        if forced:
            keys |= _UNCONSTRAINED | {"stop": None, "min_new_tokens": 0}
        longest = [fields.count(name, 1) for name in ("max_completion_tokens", "max_tokens")]
        generation = self._generation(fields, keys, longest[0] or longest[1], chat=True)
        top_log_probs = fields.count("top_logprobs", 0, _MOST_TOP_LOG_PROBS)
        if fields.take("logprobs", bool):
            top_log_probs = top_log_probs or 0
        elif top_log_probs:
            fields.refuse("top_logprobs", "needs logprobs to be true.")
        else:
            top_log_probs = None
        most_calls = None if fields.take("parallel_tool_calls", bool, default=True) else 1
        fields.only("modalities", ["text"])

        info = self._source.training_info if self._cfg.as_trained else None
        prompter = Prompter(self._source.tokenizer, info, self._cfg.system, True, generation.template_args)
        prompt = prompter.of(messages, tools=None if choice == "none" else tools)
        prompt = dataclasses.replace(prompt, may_call=prompt.may_call and choice != "none")
        form = generation.form(self._source)
        if forced:
            prompt, form = _forcing_a_call(prompt, form, forced)
        job = self._job(fields, True, generation, form, [prompt], top_log_probs)
        return dataclasses.replace(job, must_call=bool(forced), most_calls=most_calls)

    def completion(self, body: bytes) -> Job:
        fields = Fields.parse(body)
        given = fields.need("prompt", str, list)
        given = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
        longest = fields.count("max_tokens", 0)
        generation = self._generation(
            fields, _response_format(fields), None if longest is None else max(longest, 1), chat=False
        )
        top_log_probs, echo = fields.count("logprobs", 0, _MOST_TOP_LOG_PROBS), fields.take("echo", bool)
        fields.only("suffix", "")
        fields.only("best_of", 1, generation.n)
        self._check_size(len(given) * generation.n)  # before the work of tokenizing them

        prompts = [Prompt(self._plain_ids(each)) for each in given]
        job = self._job(fields, False, generation, generation.form(self._source), prompts, top_log_probs)
        texts = (each if isinstance(each, str) else self._source.tokenizer.decode(each) for each in given)
        return dataclasses.replace(job, echoes=list(texts) if echo else None, writes=longest != 0)

    def _plain_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return prompt_ids(self._source.tokenizer, prompt, chat=False)
        known = min(len(self._source.tokenizer), self._source.embedding_rows)
        if not isinstance(prompt, list) or not all(type(token) is int and 0 <= token < known for token in prompt):
            wanted = f"a text, a list of token ids below {known:,}, or a list of either"
            raise Refusal(f"prompt must be {wanted}, not {prompt!r:.60}.", param="prompt")
        return prompt

    def _generation(self, fields: Fields, keys: dict[str, Any], longest: int | None, chat: bool) -> Generation:
        """The server's keys, then `keys`, then the request's fields. A request's constraint replaces the server's."""
        given = {name: value for name, kinds in _KINDS.items() if (value := fields.take(name, *kinds)) is not None}
        if "choices" in given:
            keys = {"json_schema": None} | keys
        given |= {"max_new_tokens": longest} if longest else {}
        generation = dataclasses.replace(self._defaults, **keys | given)
        is_held = any(
            getattr(generation, key) not in (None, ["any"]) and key not in keys | given
            for key in ("choices", "json_schema")
        )
        if is_held and given.get("stop"):
            remedy = 'Leave it out, or lift that in a chat with response_format={"type": "text"}'
            raise Refusal(f"This server holds answers to a form, so stop cannot be set. {remedy}.", param="stop")
        return generation.for_model(self._source, self._cfg.as_trained, chat, _USUAL_NEW_TOKENS)

    def _check_size(self, answers: int) -> None:
        if answers > (most := self._cfg.batch_size + self._cfg.max_queue):
            raise Refusal(f"This asks for {answers:,} answers, and the server holds {most:,}. Split the request.")

    def _job(
        self,
        fields: Fields,
        is_chat: bool,
        generation: Generation,
        form: AnswerForm,
        prompts: list[Prompt],
        top_log_probs: int | None,
    ) -> Job:
        """Read the fields that both endpoints have, and refuse any that is left."""
        if fields.take("model", str, default=self._name) != self._name:
            notice_once(f"A request named another model. Whatever the name, {self._name} answers.")
        seed = fields.take("seed", int, default=self._seeds.randrange(_SEEDS))
        streams = fields.take("stream", bool, default=False)
        streams_usage = fields.section("stream_options").take("include_usage", bool, default=False)
        fields.only("logit_bias", {})
        for name in fields.drop(*_BOOKKEEPING):
            notice_once(f"A request's {name} is not used.")
        fields.finish()

        sampling = generation.sampling(seed % _SEEDS)
        self._check_size(len(prompts) * generation.n)
        samplings = [self._within_context(sampling, prompt, "messages" if is_chat else "prompt") for prompt in prompts]
        return Job(is_chat, form, prompts, samplings, streams, streams_usage, top_log_probs)

    def _within_context(self, sampling: Sampling, prompt: Prompt, param: str) -> Sampling:
        try:
            check_prompt(prompt.ids, self.context)
        except ConfigError as error:
            raise Refusal(str(error), param=param, code="context_length_exceeded" if prompt.ids else None) from None
        self._source.check_tokens([prompt.ids], "The prompt")
        most = min(sampling.max_new_tokens, self.context - len(prompt.ids))
        return dataclasses.replace(sampling, max_new_tokens=most, min_new_tokens=min(sampling.min_new_tokens, most))


def _response_format(fields: Fields) -> dict[str, Any]:
    """The keys of `Generation` that it stands for. A schema is an object here: a text would name a file."""
    given = fields.take("response_format", dict)
    if given is None:
        return {}
    form = Fields(given, "response_format")
    match form.need("type", str):
        case "text":
            return dict(_UNCONSTRAINED)
        case "json_object":
            return _UNCONSTRAINED | {"json_schema": {"type": "object"}}
        case "json_schema":
            return _UNCONSTRAINED | {"json_schema": form.section("json_schema").need("schema", dict)}
    return form.refuse("type", "must be text, json_object or json_schema.")


def _parameters_by_name(tools: list[Any]) -> dict[str, dict[str, Any]]:
    """Each tool's `parameters`, and whether it is `strict`."""
    functions = [Fields(tool, f"tools[{index}]").section("function") for index, tool in enumerate(tools)]
    takes_none = {"additionalProperties": False}
    return {
        each.need("name", str): {
            "parameters": each.take("parameters", dict) or takes_none,
            "strict": each.take("strict", bool),
        }
        for each in functions
    }


def _forced_tools(choice: str | dict[str, Any], parameters: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Those of which `tool_choice` demands one."""
    if choice in ("auto", "none"):
        return {}
    if choice == "required" and parameters:
        return parameters
    name = Fields(choice, "tool_choice").section("function").need("name", str) if isinstance(choice, dict) else None
    if name not in parameters:
        message = "tool_choice must be auto or none or, with tools, required or the function of one of them."
        raise Refusal(message, param="tool_choice")
    return {name: parameters[name]}


def _forcing_a_call(prompt: Prompt, form: AnswerForm, tools: dict[str, dict[str, Any]]) -> tuple[Prompt, AnswerForm]:
    """Hold the answer to one call in JSON. If the model puts a tag before such JSON, the prompt ends with that."""
    own = form.call_form(prompt)
    tag = own.opening.partition("{")[0] if own and "{" in own.opening else ""
    if tag and (reasoning := prompt.reasoning) and reasoning.is_possible:  # the tag must then wait for its end
        reasoning = dataclasses.replace(reasoning, answer_marks=(*reasoning.answer_marks, tag.strip()))
        prompt = dataclasses.replace(prompt, reasoning=reasoning)
    elif prompt.ids:
        prompt = dataclasses.replace(prompt, ids=prompt.ids + form.tokenizer.encode(tag, add_special_tokens=False))
    return prompt, dataclasses.replace(form, grammar=Grammar.of_call(tools, form.tokenizer, form.end_tokens))
