"""The keys that say how answers are generated, wherever they are: `generate`, scoring, `load` and `serve`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from lowprec.chat.stop_tokens import stop_tokens
from lowprec.chat.templates import check_template_args, check_text
from lowprec.config.schema import keys as schema_keys
from lowprec.config.schema import setting
from lowprec.config.values import check_type
from lowprec.data.labels import MAX_LABELS
from lowprec.decoding.answers import AnswerForm
from lowprec.decoding.constraints import Grammar
from lowprec.decoding.sampling import Sampling
from lowprec.errors import ConfigError
from lowprec.models.source import Source
from lowprec.notices import notice_once
from lowprec.paths import user_path
from lowprec.readers.json_files import parse_json
from lowprec.readers.text import read_lines
from lowprec.shell import quoted
from lowprec.training_info.answer_defaults import CONSTRAINTS, USUAL_NEW_TOKENS, answer_defaults
from lowprec.training_info.info import TrainingInfo

MAX_ANSWERS = 128  # to one prompt
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
_ENDINGS = ("stop", "min_new_tokens")
_ANY = ["any"]  # as `choices`, it lifts a constraint


def _without(keys: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in names}


def _texts(key: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text for text in texts):
        raise ConfigError(f"{key} must be a list of texts, none of them empty, not {value!r:.60}.")
    return [check_text(text, key) for text in texts]


@dataclass(kw_only=True)
class Generation:
    """docs/generate.md describes each key. One that is None is left to `for_model`, and then to `Sampling`."""

    max_new_tokens: int | None = setting(None, "The longest answer", common=True)
    min_new_tokens: int | None = setting(None, "The shortest answer")
    temperature: float | None = setting(None, "0 takes the likeliest token; higher is more varied", common=True)
    top_k: int | None = setting(None, "Sample among so many likeliest tokens")
    top_p: float | None = setting(None, "Sample among the likeliest tokens with this much probability")
    min_p: float | None = setting(None, "Drop tokens below this share of the likeliest one's probability")
    repetition_penalty: float | None = setting(None, "Above 1, discourages tokens of the prompt and the answer")
    presence_penalty: float | None = setting(None, "Discourages tokens that the answer has")
    frequency_penalty: float | None = setting(None, "Discourages them by how often it has them")
    stop: Sequence[str] | None = setting(None, "Texts before which the answer ends", verbatim=True)
    n: int = setting(1, "Answers to each prompt")
    choices: list[str] | None = setting(
        None, "The allowed answers; labels for the training data's; any for no limit", verbatim=True
    )
    json_schema: dict[str, Any] | str | None = setting(
        None, "A JSON schema that the answer follows: a file, or inline", verbatim=True
    )
    template_args: dict[str, Any] | None = setting(None, "Variables for the chat template")

    @classmethod
    def names(cls) -> list[str]:
        return [key.name for key in fields(Generation)]

    def given(self) -> dict[str, Any]:
        """The keys that are set."""
        keys = {key: getattr(self, key) for key in self.names()}
        return {key: value for key, value in keys.items() if value != getattr(Generation, key)}

    def plain_keys(self) -> dict[str, Any]:
        """Those that change an answer, as values that name no file."""
        keys = self.given() | ({} if self.json_schema is None else {"json_schema": self.schema()})
        return {
            key: value
            for key, value in keys.items()
            if key == "max_new_tokens" or value != getattr(Sampling, key, None)
        }

    def for_model(
        self, source: Source, as_trained: bool = True, chat: bool = True, usual_new_tokens: int = USUAL_NEW_TOKENS
    ) -> "Generation":
        """These keys and, for those that are not set, the model's own. A raw completion has none of the latter."""
        self.sampling(0)
        own = self.given()
        defaults: dict[str, Any] = {"max_new_tokens": usual_new_tokens}
        if chat:
            info = source.training_info if as_trained else TrainingInfo()
            defaults = answer_defaults(
                source.tokenizer, source.generation_config, info, self.template_args, usual_new_tokens
            )
        defaults["max_new_tokens"] = max(defaults["max_new_tokens"], self.min_new_tokens or 0)
        if own.keys() & CONSTRAINTS or self.min_new_tokens:
            defaults = _without(defaults, CONSTRAINTS)
        held = next((key for key in CONSTRAINTS if defaults.get(key) not in (None, _ANY)), None)
        if self._constraints() or held:
            defaults = _without(defaults, _ENDINGS)
        if held:
            notice_once(f"Answers are held to the {held} of the model's training. choices=any would lift that.")
            if own.pop("stop", None):
                notice_once(f"stop is not used, since the {held} say what the whole answer is.")
        if arguments := (defaults.get("template_args") or {}) | (self.template_args or {}):
            own["template_args"] = arguments
        return Generation(**{key: value for key, value in defaults.items() if key in self.names()} | own)

    def _constraints(self) -> list[str]:
        return [key for key in CONSTRAINTS if getattr(self, key) not in (None, _ANY, _ANY[0])]

    def sampling(self, seed: int) -> Sampling:
        # A config has converted its values already. Those of a script or a request are as they were given.
        for key, value in self.given().items():
            if key not in ("stop", *CONSTRAINTS):
                check_type(value, schema_keys(Generation)[key].kind, key)
        if not 1 <= self.n <= MAX_ANSWERS:
            raise ConfigError(f"n must be from 1 to {MAX_ANSWERS}, not {self.n}.")
        check_template_args(self.template_args)
        keys = {key.name: getattr(self, key.name) for key in fields(Sampling) if key.name != "seed"}
        keys["max_new_tokens"] = (
            self.max_new_tokens if self.max_new_tokens is not None else max(USUAL_NEW_TOKENS, self.min_new_tokens or 0)
        )
        return Sampling(seed=seed, **{key: value for key, value in keys.items() if value is not None})

    def form(self, source: Source, labels: Sequence[str] | None = None) -> AnswerForm:
        """`labels` stand for `choices=labels` if the model remembers none."""
        stop = _texts("stop", self.stop)
        if len(stop) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stop):
            raise ConfigError(f"stop takes at most {MAX_STOPS} texts, of up to {MAX_STOP_LENGTH} characters each.")
        constraints = self._constraints()
        if constraints and (others := constraints[1:] + [key for key in _ENDINGS if getattr(self, key)]):
            raise ConfigError(f"{constraints[0]} says what the whole answer is, so {others[0]} cannot be set with it.")
        ends, grammar = stop_tokens(source.tokenizer, source.generation_config), None
        if choices := self.choice_list(source.training_info.labels or labels):
            grammar = Grammar.of_choices(choices, source.tokenizer, ends)
        elif (schema := self.schema()) is not None:
            grammar = Grammar.of_schema(schema, source.tokenizer, ends)
        info = source.training_info
        labeller = info.labeller() if choices and set(choices) == set(info.labels or ()) else None
        return AnswerForm(source.tokenizer, ends, stop, self.n, grammar, labeller=labeller)

    def choice_list(self, labels: Sequence[str] | None) -> list[str] | None:
        """`choices`, or `labels` if it asks for those."""
        if "choices" not in self._constraints():
            return None
        choices = [choice.strip() for choice in _texts("choices", self.choices)]
        if choices == ["labels"] and not labels:
            raise ConfigError(
                "choices=labels finds none: the model remembers no labels, and there is no data whose answers are "
                f"short and repeat. List them, as in {quoted('choices=[yes, no]')}."
            )
        if not 1 <= len(choices) <= MAX_LABELS or not all(choices):
            raise ConfigError(f"choices must be from 1 to {MAX_LABELS:,} texts, none of them blank.")
        return list(labels or ()) if choices == ["labels"] else choices

    def schema(self) -> dict[str, Any] | None:
        """`json_schema`, read from its file if it names one."""
        schema: Any = self.json_schema
        if schema is None:
            return None
        if hasattr(schema, "model_json_schema"):  # a pydantic class
            schema = schema.model_json_schema()
        elif isinstance(schema, str) and schema.lstrip().startswith("{"):
            schema = parse_json(schema, "json_schema")
        elif not isinstance(schema, dict):
            if not (path := user_path(str(schema))).is_file():
                raise ConfigError(f"json_schema={schema!s:.200} is neither a file nor a JSON object. Check the path.")
            schema = parse_json("".join(read_lines(path)), str(path))
        try:
            json.dumps({**schema}, allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            raise ConfigError(f"json_schema must be a JSON object, not {schema!r:.60}.") from None
        return schema
