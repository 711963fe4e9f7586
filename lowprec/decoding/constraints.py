"""Hold an answer to a list of choices or a JSON schema. llguidance says which tokens may come next.

Each constraint has two grammars. The lax one takes every way to write a valid answer, so a model that would have been
right without the constraint gives the same answer. The strict one is for a model that would not even begin one.
"""

import contextlib
import functools
import json
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from lowprec.chat.reasoning import Reasoning
from lowprec.chat.tool_calls import CallForm
from lowprec.decoding.call_grammar import call_rules
from lowprec.decoding.json_grammar import compiled, enforceable, in_any_order, in_schema_order
from lowprec.decoding.schema_limits import MAX_BYTES, MAX_CHARACTERS, check_size, try_compiling
from lowprec.decoding.text import AnswerText
from lowprec.errors import ConfigError
from lowprec.json_schema import Schema
from lowprec.notices import notice_once

_BYTES_A_CHARACTER = 100  # of a plain schema's compiled rules. Other schemas are measured.
_BYTES_A_CHOICE_CHARACTER = 40
_LARGE_BYTES = 2**23
_COMPILING_A_LARGE_ONE = threading.Lock()  # a server's threads would otherwise need that memory many times over


@functools.lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, stops: tuple[int, ...]) -> LLTokenizer:
    if not getattr(tokenizer, "is_fast", False) or not stops:
        raise ConfigError("choices and json_schema need a model that has a tokenizer.json and an end token.")
    backend = tokenizer.backend_tokenizer
    definition = backend.to_str()
    # llguidance would bar every added token that looks like a tag from text, such as Gemma's <table>.
    added = tokenizer.added_tokens_decoder.items()
    if words := {index for index, token in added if not token.special and _is_word(backend, token.content)}:
        parts = json.loads(definition)
        parts["added_tokens"] = [token for token in parts["added_tokens"] if token["id"] not in words]
        definition = json.dumps(parts)
    try:
        return LLTokenizer(definition, n_vocab=backend.get_vocab_size(), eos_token=list(stops))
    except ValueError as error:
        raise ConfigError(f"choices and json_schema cannot be used with this tokenizer: {error!s:.200}") from None


def _is_word(backend: Any, text: str) -> bool:
    return re.fullmatch(r"<[!-~]+>", text) is not None and backend.model.token_to_id(text) is not None


def _cause(matcher: LLMatcher) -> str:
    lines = matcher.get_error().strip().splitlines() or ["no token can follow"]
    reason = next((line for line in lines if line.startswith("error: ")), "")  # a regex's comes further down
    return f"{lines[0].split('): ')[-1]} {reason.removeprefix('error: ')}".strip()[:300]


@contextlib.contextmanager
def _refusing(key: str) -> Iterator[None]:
    """Names what is refused. A malformed schema can also trip the code that rewrites it, before llguidance sees it."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{key} cannot be enforced: {error}") from None
    except (TypeError, AttributeError, LookupError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{key} cannot be enforced: it is malformed ({error!s:.200}).") from None


@functools.lru_cache(maxsize=64)
def _try_once(schemas: str) -> int:
    """Clients send the same schemas with every request."""
    return try_compiling(json.loads(schemas))


class _Schemas:
    """Schemas within the limits, by the names of their rules. Each is given with whether it is `lenient`."""

    def __init__(self, key: str, given: Mapping[str, tuple[dict[str, Any], bool]]) -> None:
        self._key, self._bytes = key, 0
        with _refusing(key):
            are_plain = [check_size(schema) for schema, _ in given.values()]
            if len(together := json.dumps(list(given.values()), ensure_ascii=False)) > MAX_CHARACTERS + 100:
                raise ConfigError(f"together they have over {MAX_CHARACTERS:,} characters. Give fewer.")
            if not all(are_plain) or len(together) > MAX_CHARACTERS // 10:
                self._bytes = _try_once(together)
            self.by_rule = {rule: (enforceable(schema), lenient) for rule, (schema, lenient) in given.items()}

    def grammar(self, start: str, tokenizer: Any, stops: Sequence[int], value_rule: str | None = None) -> "Grammar":
        """`start` defines `answer` by the schemas' rules. `value_rule` is the one for an answer that is a value."""
        strict, value = f"{start}\n{self._strict()}", Schema(self.by_rule[value_rule][0]) if value_rule else None
        with _COMPILING_A_LARGE_ONE if self._bytes > _LARGE_BYTES else contextlib.nullcontext():
            grammar = Grammar(strict, lambda: f"{start}\n{self._lax()}", self._key, tokenizer, stops, value)
        grammar.bytes = max(grammar.bytes, self._bytes)
        return grammar

    def _strict(self) -> str:
        with _refusing(self._key):
            return "\n".join(f"{rule}: {in_schema_order(*each)}" for rule, each in self.by_rule.items())

    def _lax(self) -> str:
        with _refusing(self._key):
            return "\n".join(in_any_order(schema, rule, lenient) for rule, (schema, lenient) in self.by_rule.items())


def _arguments(functions: Mapping[str, dict[str, Any]]) -> dict[str, tuple[dict[str, Any], bool]]:
    """As at OpenAI, only a `strict` tool is refused for a keyword that cannot be enforced."""
    return {
        f"arguments_{number}": (function["parameters"] | {"type": "object"}, not function.get("strict"))
        for number, function in enumerate(functions.values())
    }


def _mark(text: str, tokenizer: Any, vocabulary: LLTokenizer) -> str:
    """Grammar for a template's mark, in which special tokens go by their numbers."""
    tags = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    parts = []
    for part in re.split(r"(<[^<>\s]+>|\[[^\[\]\s]+\]|\s+|=)", text):
        if part in tags and vocabulary.is_special_token(tags[part]):
            parts.append(f"<[{tags[part]}]>")
        elif part:
            parts.append(json.dumps(part))
    return " ".join(parts)


class Grammar:
    """What answers may be, for one tokenizer. `strict` and `lax` each define the rule `answer`."""

    def __init__(
        self, strict: str, lax: Callable[[], str], key: str, tokenizer: Any, stops: Sequence[int], schema: Any = None
    ) -> None:
        self._key, self._vocabulary = key, _vocabulary(tokenizer, tuple(stops))
        self._mark = functools.partial(_mark, tokenizer=tokenizer, vocabulary=self._vocabulary)
        self._strict = strict
        self._matchers: dict[str, tuple[LLMatcher, LLMatcher | None]] = {}
        if (matcher := self._compile(strict, 'start: " "? answer')).is_error():
            raise ConfigError(f"{key} cannot be enforced: {_cause(matcher)}")
        self._lax = lax()  # only now is the schema known to be well formed
        self._matchers[""] = matcher, self._compile_lax("")
        self.schema: Schema | None = schema
        self.calls: CallForm | None = None  # how the answer may be tool calls instead
        self.bytes = min(_BYTES_A_CHARACTER * (len(strict) + len(self._lax)), MAX_BYTES)  # about what it holds

    @classmethod
    def of_choices(cls, choices: Sequence[str], tokenizer: Any, stops: Sequence[int]) -> "Grammar":
        if sum(map(len, choices)) > MAX_CHARACTERS:
            raise ConfigError(f"choices have over {MAX_CHARACTERS:,} characters in all. Give fewer, or shorter ones.")
        strict = f"answer: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"
        # A model that ends a choice with a newline must not be pushed on to a longer one.
        ordered = sorted(choices)
        stems = [first for first, second in zip(ordered, ordered[1:], strict=False) if second.startswith(first)]
        lax = strict + (f" | ({' | '.join(map(json.dumps, stems))}) /\\n{{1,2}}/" if stems else "")
        grammar = cls(strict, lambda: lax, "choices", tokenizer, stops)
        grammar.bytes = _BYTES_A_CHOICE_CHARACTER * len(lax)
        return grammar

    @classmethod
    def of_schema(cls, schema: dict[str, Any], tokenizer: Any, stops: Sequence[int]) -> "Grammar":
        """A `$ref` reaches only the schema's own parts: llguidance is given no way to fetch another."""
        return _Schemas("The JSON schema", {"answer": (schema, False)}).grammar("", tokenizer, stops, "answer")

    @classmethod
    def of_call(cls, functions: Mapping[str, dict[str, Any]], tokenizer: Any, stops: Sequence[int]) -> "Grammar":
        """{"name": ..., "arguments": ...} for one of the tools, each given by name as OpenAI's `function`."""
        schemas = _Schemas("A tool's schema", _arguments(functions))
        openings = (json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in functions)
        calls = (f'{opening} {rule} "}}"' for opening, rule in zip(openings, schemas.by_rule, strict=True))
        return schemas.grammar(f"answer: {' | '.join(calls)}", tokenizer, stops)

    @classmethod
    def of_schema_or_calls(
        cls,
        schema: dict[str, Any],
        functions: Mapping[str, dict[str, Any]],
        form: CallForm,
        tokenizer: Any,
        stops: Sequence[int],
    ) -> "Grammar":
        """An answer in the schema, or calls of those tools in the model's own `form`."""
        arguments = _arguments(functions)
        schemas = _Schemas("The JSON schema, or a tool's,", {"value": (schema, False)} | arguments)
        mark = functools.partial(_mark, tokenizer=tokenizer, vocabulary=_vocabulary(tokenizer, tuple(stops)))
        start = "answer: value | calls\n" + call_rules(form, dict(zip(functions, arguments, strict=True)), mark)
        grammar = schemas.grammar(start, tokenizer, stops, "value")
        grammar.calls = form
        return grammar

    def _compile(self, *rules: str) -> LLMatcher:
        return compiled(self._vocabulary, *rules)

    def _compile_lax(self, preamble: str) -> LLMatcher | None:
        matcher = self._compile(self._lax, preamble, f"start: {'preamble ' if preamble else ''}GAP? answer")
        if matcher.is_error():
            notice_once(f"{self._key} is enforced in its own order of keys only: {_cause(matcher)}")
            return None
        return matcher

    def _preamble(self, reasoning: Reasoning | None) -> str:
        """The rule for what may come before the answer: reasoning, which is free, and the template's marks."""
        if reasoning is None or not (reasoning.is_possible or reasoning.answer_marks):
            return ""
        parts, rules = [], []
        if reasoning.is_possible:
            closing = self._mark(reasoning.closing)
            # Text ends at a special token by itself. To end at other text, it must match as little as it can.
            rules.append(f"thought{'' if '<[' in closing else '[lazy]'}: /(.|\\n)*/ {closing}")
            parts.append("thought" if reasoning.is_open else f"(GAP? {self._mark(reasoning.opening)} thought)?")
        if reasoning.answer_marks:
            parts.append(f"(GAP? ({' | '.join(map(self._mark, reasoning.answer_marks))}))?")
        return "\n".join([f"preamble: {' '.join(parts)}", *rules])

    def mask(self, reasoning: Reasoning | None, text: AnswerText) -> "GrammarMask":
        """For the one answer that `text` follows."""
        if (preamble := self._preamble(reasoning)) not in self._matchers:
            strict = self._compile(self._strict, preamble, "start: preamble GAP? answer")
            if strict.is_error():
                raise ConfigError(f"{self._key} cannot be enforced after this model's reasoning: {_cause(strict)}")
            self._matchers[preamble] = strict, self._compile_lax(preamble)
        return GrammarMask(*self._matchers[preamble], text, is_choice=self._key == "choices")


class GrammarMask:
    """One answer's place in a grammar. It follows both until the answer begins, or the model has to be pushed."""

    def __init__(self, strict: LLMatcher, lax: LLMatcher | None, text: AnswerText, is_choice: bool) -> None:
        self._starts = [lax, strict] if lax else [strict]
        self._text, self._is_choice = text, is_choice

    @functools.cached_property
    def _matchers(self) -> list[LLMatcher]:
        """The first decides. They are copied only once the answer starts, so that one that waits holds nothing."""
        return [matcher.deep_copy() for matcher in self._starts]

    def _allowed(self, count: int) -> np.ndarray:
        bits = np.frombuffer(self._matchers[0].compute_bitmask(), dtype=np.uint8)
        self._check()
        return np.unpackbits(bits, count=count, bitorder="little").view(bool)

    def apply(self, logits: Tensor) -> None:
        values = logits.numpy()
        allowed = self._allowed(len(values))
        if len(self._matchers) > 1:
            if self._text.text:
                del self._matchers[1]
            elif not allowed[values.argmax()]:
                del self._matchers[0]
                allowed = self._allowed(len(values))
        # Nearly always few tokens are allowed or few are not, and touching only those is several times faster.
        if np.count_nonzero(allowed) > len(values) // 2:
            values[np.flatnonzero(~allowed)] = -math.inf
        else:
            tokens = np.flatnonzero(allowed)
            kept = values[tokens]
            values.fill(-math.inf)
            values[tokens] = kept

    def advance(self, token: int) -> bool:
        self._matchers[0].consume_token(token)
        self._check()
        if len(self._matchers) > 1 and not self._matchers[1].try_consume_tokens([token]):
            del self._matchers[1]
        return self._matchers[0].is_stopped()

    def forced_tokens(self, to_the_end: bool) -> list[int]:
        """A schema's keys may come in any order and spacing, so it seldom forces a token, and is not asked."""
        if not (self._is_choice and self._text.text and (tokens := self._matchers[0].compute_ff_tokens())):
            return []
        ahead = self._matchers[0].deep_copy()
        return tokens if ahead.consume_tokens(tokens) and (ahead.is_stopped() or not to_the_end) else []

    def _check(self) -> None:
        if self._matchers[0].is_error():
            raise ConfigError(f"The choices or the schema are too complex to enforce: {_cause(self._matchers[0])}")
