"""From a request's body to the answers that the engine is to write. No field is ever taken for a file or an address."""

import dataclasses
import random
import re
import threading
from dataclasses import dataclass
from typing import Any

from lowprec.chat.probing import THINKING_SWITCHES
from lowprec.chat.prompts import Prompt, PromptTooLong, check_length, prompt_ids
from lowprec.decoding.answers import AnswerForm
from lowprec.decoding.constraints import Grammar
from lowprec.decoding.generation import Generation
from lowprec.decoding.request import Request, check_prompt
from lowprec.decoding.sampling import Sampling
from lowprec.models.source import ModelSource
from lowprec.notices import notice_once
from lowprec.serving.bodies import (
    ChatBody,
    CompletionBody,
    Generating,
    Json,
    ResponsesBody,
)
from lowprec.serving.chats import UNCONSTRAINED, Chat, constraint_keys, offered_tools
from lowprec.serving.refusal import Refusal
from lowprec.serving.settings import ServerConfig
from lowprec.training_info.prompter import Prompter

_SEEDS = 2**63
_NO_ARGUMENTS = {"additionalProperties": False}
_USUAL_NEW_TOKENS = 1024
# What Python holds for each, from the engine's record of it to its JSON.
_BYTES_AN_ANSWER, _BYTES_A_PROMPT_TOKEN, _BYTES_A_NEW_TOKEN = 10_000, 48, 200
_BYTES_A_COMPLETION_LOG_PROB, _BYTES_A_CHAT_LOG_PROB = 600, 1300


@dataclass
class Job:
    """What one HTTP request asks for."""

    body: Generating
    form: AnswerForm
    prompts: list[Prompt]
    samplings: list[Sampling]  # for each prompt, whose length limits its answers'
    top_log_probs: int | None  # alternatives to list for each token; None for no log-probabilities at all
    echoes: list[str] | None = None  # the prompts' texts, if each answer is to begin with its own
    writes: bool = True  # False for max_tokens=0, which only gives the prompts' log-probs
    must_call: bool = False  # the answer is then one call, as JSON
    most_calls: int | None = None

    @property
    def size(self) -> int:
        return len(self.prompts) * self.form.n

    @property
    def bytes(self) -> int:
        """About the most memory that its answers and their reply can take, beside the model's cache."""
        read = sum(len(prompt.ids) for prompt in self.prompts)
        written = sum(sampling.max_new_tokens for sampling in self.samplings)
        listed = (
            0 if self.top_log_probs is None else (written + (read if self.echoes else 0)) * (self.top_log_probs + 1)
        )
        per_log_prob = _BYTES_A_COMPLETION_LOG_PROB if isinstance(self.body, CompletionBody) else _BYTES_A_CHAT_LOG_PROB
        each = read * _BYTES_A_PROMPT_TOKEN + written * _BYTES_A_NEW_TOKEN + listed * per_log_prob
        grammar = self.form.grammar.bytes if self.form.grammar else 0
        return self.form.n * each + self.size * _BYTES_AN_ANSWER + grammar

    def requests(self) -> list[Request]:
        """The `n` answers to the first prompt, then those to the second, and so on. The first of each `n` scores it."""
        pairs = zip(self.prompts, self.samplings, strict=True)
        requests = [request for prompt, sampling in pairs for request in self.form.requests(prompt, sampling)]
        group = object()
        for request in requests:
            request.top_log_probs, request.group = self.top_log_probs, group
        for request in requests[:: self.form.n]:
            request.wants_prompt_log_probs = self.echoes is not None and self.top_log_probs is not None
        return requests


class JobReader:
    """Checks and tokenizes requests to one model, on any thread. A fault raises Refusal or ConfigError."""

    def __init__(self, cfg: ServerConfig, source: ModelSource) -> None:
        self._cfg, self._source = cfg, source
        self.context = cfg.context(source.context_length)
        self._seeds = random.Random(cfg.seed)  # for the requests that bring none
        self._templates = threading.Lock()  # a chat template is patched as conversations call for it
        defaults = {key: getattr(cfg, key) for key in Generation.names()}
        defaults["json_schema"] = cfg.schema()  # its file is read now, and once
        self._defaults = Generation(**defaults)
        self._defaults.for_model(source, cfg.as_trained).form(source)  # which checks the keys

    def labels(self, texts: list[str]) -> Job:
        """For a model that was tuned on labels: one answer for each text, none of which is blank."""
        body = Generating(choices=["labels"], temperature=0.0)
        generation = self._generation(body, {"n": 1, "stop": None, "min_new_tokens": 0}, None, chat=True)
        self._check_size(len(texts))
        prompts = [self._prompt(generation, text, "input") for text in texts]
        return self._job(body, generation, generation.form(self._source), prompts, None)

    def _prompt(self, generation: Generation, question: Any, param: str, **keys: Any) -> Prompt:
        tokenizer, info = self._source.tokenizer, self._source.training_info if self._cfg.as_trained else None
        prompter = Prompter(tokenizer, info, self._cfg.system, True, generation.template_args, self.context)
        with self._templates:
            try:
                return self._checked(prompter.of(question, **keys), param)
            except PromptTooLong as error:
                raise _too_long(error, param) from None

    def completion(self, body: CompletionBody) -> Job:
        given: Any = body.prompt
        given = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
        longest = 1 if body.max_tokens == 0 else body.max_tokens
        generation = self._generation(body, constraint_keys(body.response_format), longest, chat=False)
        if body.best_of not in (None, 1, generation.n):
            raise Refusal("best_of is not supported by this server. Leave it out.", param="best_of")
        self._check_size(len(given) * generation.n)  # before the work of tokenizing them

        prompts = [self._checked(Prompt(self._plain_ids(each)), "prompt") for each in given]
        form = dataclasses.replace(generation.form(self._source), keeps_spaces=True)
        job = self._job(body, generation, form, prompts, body.logprobs)
        texts = (each if isinstance(each, str) else self._source.tokenizer.decode(each) for each in given)
        return dataclasses.replace(job, echoes=list(texts) if body.echo else None, writes=body.max_tokens != 0)

    def chat(self, body: ChatBody | ResponsesBody) -> Job:
        chat, param = Chat.of(body), "messages" if isinstance(body, ChatBody) else "input"
        offered, must_call = offered_tools(body.tool_choice, chat.tools)
        functions = {
            function.name: {"parameters": function.parameters or _NO_ARGUMENTS, "strict": function.strict}
            for function, _ in offered
        }
        keys = constraint_keys(chat.response_format)
        if arguments := self._effort_arguments(chat.effort) | body.chat_template_kwargs:
            keys["template_args"] = (self._defaults.template_args or {}) | arguments
        if must_call:
            keys |= UNCONSTRAINED | {"stop": None, "min_new_tokens": 0}
        generation = self._generation(body, keys, chat.longest, chat=True)
        self._check_size(generation.n)

        # One that is singled out is still shown among the others, as the model saw them in training.
        shown = [given for _, given in (chat.tools if must_call else offered)]
        prompt = self._prompt(generation, chat.messages, param, tools=shown, continues=chat.continues)
        prompt = dataclasses.replace(prompt, may_call=prompt.may_call and body.tool_choice != "none")
        prompt, form = self._form(prompt, generation, functions, must_call)
        if chat.continues and form.grammar:
            message = "continue_final_message cannot be set with choices, a schema or a forced call."
            raise Refusal(message, param="continue_final_message")
        job = self._job(body, generation, form, [self._checked(prompt, param)], chat.top_log_probs)
        return dataclasses.replace(job, must_call=must_call, most_calls=None if body.parallel_tool_calls else 1)

    def _form(
        self, prompt: Prompt, generation: Generation, functions: dict[str, Json], must_call: bool
    ) -> tuple[Prompt, AnswerForm]:
        """A schema leaves room for calls of the tools that are offered."""
        schema = generation.schema() if functions and generation.choices in (None, ["any"]) else None
        if must_call or schema is None:
            form = generation.form(self._source)
            return _forcing_a_call(prompt, form, functions) if must_call else (prompt, form)
        form = dataclasses.replace(generation, json_schema=None).form(self._source)
        if form.stop or generation.min_new_tokens or not (calls := form.call_form(prompt)):
            return prompt, generation.form(self._source)  # which refuses the first two
        grammar = Grammar.of_schema_or_calls(schema, functions, calls, form.tokenizer, form.end_tokens)
        return prompt, dataclasses.replace(form, grammar=grammar)

    def _effort_arguments(self, effort: str | None) -> Json:
        """The template's variables that stand for it. Clients send one unasked, so the training's own come first."""
        if effort is None:
            return {}
        template, arguments = str(self._source.tokenizer.chat_template), {}
        for name, (on, off) in (THINKING_SWITCHES | {"reasoning_effort": (effort, effort)}).items():
            if re.search(rf"(?<![.'\"])\b{name}\b", template):
                arguments[name] = off if effort in ("none", "minimal") else on
        if not arguments:
            notice_once("The chat template has no setting for reasoning, so a request's reasoning effort is not used.")
        trained = self._source.training_info.template_args if self._cfg.as_trained else {}
        return {name: value for name, value in arguments.items() if name not in trained}

    def _plain_ids(self, prompt: Any) -> list[int]:
        tokenizer = self._source.tokenizer
        if isinstance(prompt, str):
            try:
                check_length(tokenizer, prompt, self.context)
            except PromptTooLong as error:
                raise _too_long(error, "prompt") from None
            return prompt_ids(tokenizer, prompt, chat=False)
        known = min(len(tokenizer), self._source.embedding_rows)
        if not isinstance(prompt, list) or not all(type(token) is int and 0 <= token < known for token in prompt):
            wanted = f"a text, a list of token ids below {known:,}, or a list of either"
            raise Refusal(f"prompt must be {wanted}, not {prompt!r:.60}.", param="prompt")
        return prompt

    def _generation(self, body: Generating, keys: Json, longest: int | None, chat: bool) -> Generation:
        """The server's keys, then `keys`, then the request's fields. A request's constraint replaces the server's."""
        given = {name: value for name in Generation.names() if (value := getattr(body, name, None)) is not None}
        if given.get("top_k") == -1:  # as vLLM spells "all"
            given["top_k"] = 0
        if given.get("top_p") == 0:  # only the likeliest token is left
            given |= {"top_p": 1.0, "top_k": 1}
        if "choices" in given:
            keys = {"json_schema": None} | keys
        if longest == 0:
            raise Refusal("max_tokens must be at least 1, or -1 for all that the context allows.", param="max_tokens")
        if longest:
            given["max_new_tokens"] = self.context if longest == -1 else longest
        generation = dataclasses.replace(self._defaults, **keys | given)
        is_held = any(
            getattr(generation, key) not in (None, ["any"]) and key not in keys | given
            for key in ("choices", "json_schema")
        )
        if is_held and given.get("stop"):
            remedy = 'Leave it out, or lift that in a chat with response_format={"type": "text"}'
            raise Refusal(f"This server holds answers to a form, so stop cannot be set. {remedy}.", param="stop")
        with self._templates:
            return generation.for_model(self._source, self._cfg.as_trained, chat, _USUAL_NEW_TOKENS)

    def _check_size(self, answers: int) -> None:
        if answers > (most := self._cfg.batch_size + self._cfg.max_queue):
            raise Refusal(f"This asks for {answers:,} answers, and the server holds {most:,}. Split the request.")

    def _checked(self, prompt: Prompt, param: str) -> Prompt:
        try:
            check_prompt(prompt.ids, self.context)
        except PromptTooLong as error:
            raise _too_long(error, param) from None
        self._source.check_tokens([prompt.ids], "The prompt")
        return prompt

    def _job(
        self,
        body: Generating,
        generation: Generation,
        form: AnswerForm,
        prompts: list[Prompt],
        top_log_probs: int | None,
    ) -> Job:
        seed = self._seeds.randrange(_SEEDS) if body.seed is None else body.seed
        sampling, samplings = generation.sampling(seed % _SEEDS), []
        for prompt in prompts:
            most = min(sampling.max_new_tokens, self.context - len(prompt.ids))
            least = min(sampling.min_new_tokens, most)
            samplings.append(dataclasses.replace(sampling, max_new_tokens=most, min_new_tokens=least))
        return Job(body, form, prompts, samplings, top_log_probs)


def _too_long(error: PromptTooLong, param: str) -> Refusal:
    return Refusal(str(error), param=param, code="context_length_exceeded")


def _forcing_a_call(prompt: Prompt, form: AnswerForm, tools: dict[str, Json]) -> tuple[Prompt, AnswerForm]:
    """Hold the answer to one call in JSON. If the model puts a tag before such JSON, the prompt ends with that."""
    own = form.call_form(prompt)
    tag = own.opening.partition("{")[0] if own and "{" in own.opening else ""
    if tag and (reasoning := prompt.reasoning) and reasoning.is_possible:  # the tag must then wait for its end
        reasoning = dataclasses.replace(reasoning, answer_marks=(*reasoning.answer_marks, tag.strip()))
        prompt = dataclasses.replace(prompt, reasoning=reasoning)
    else:
        prompt = dataclasses.replace(prompt, ids=prompt.ids + form.tokenizer.encode(tag, add_special_tokens=False))
    return prompt, dataclasses.replace(form, grammar=Grammar.of_call(tools, form.tokenizer, form.end_tokens))
