"""Hold an answer to a list of choices or a JSON schema. llguidance says which tokens may come next."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from lowprec.errors import ConfigError, RunError

# Where any space may follow any other, a small model can write them until its tokens run out. These also take the
# place of a schema's own `x-guidance`, which could otherwise let through what the schema forbids.
_JSON_STYLE = {
    "item_separator": ", ?",
    "key_separator": ": ?",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "coerce_one_of": False,
    "lenient": False,
}
# Many tokenizers join a space to the word after it, so an answer may open with one. It is dropped from the text.
_START = 'start: " "? answer\n'


@functools.lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, stops: tuple[int, ...]) -> LLTokenizer:
    if not getattr(tokenizer, "is_fast", False) or not stops:
        raise ConfigError("choices and json_schema need a model that has a tokenizer.json and an end token.")
    try:
        return LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=list(stops))
    except ValueError as error:
        raise ConfigError(f"choices and json_schema cannot be used with this tokenizer: {error!s:.200}") from None


def _cause(matcher: LLMatcher) -> str:
    lines = matcher.get_error().strip().splitlines() or ["no token can follow"]
    return f"{lines[0].split('): ')[-1]:.300}"  # without its place in our own grammar


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


class Grammar:
    """What answers may be, compiled once for a tokenizer. `stops` are the tokens that end one."""

    def __init__(self, lark: str, key: str, tokenizer: Any, stops: Sequence[int]) -> None:
        vocabulary, quiet = _vocabulary(tokenizer, tuple(stops)), LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=quiet)
        if not self._matcher.is_error():
            self._matcher.compute_bitmask()  # which each copy would otherwise work out afresh
        if self._matcher.is_error():
            raise ConfigError(f"{key} cannot be enforced: {_cause(self._matcher)}")

    @classmethod
    def of_choices(cls, choices: Sequence[str], tokenizer: Any, stops: Sequence[int]) -> "Grammar":
        alternatives = " | ".join(json.dumps(choice) for choice in choices)
        return cls(f"{_START}answer: CHOICE\nCHOICE: {alternatives}", "choices", tokenizer, stops)

    @classmethod
    def of_schema(cls, schema: dict[str, Any], tokenizer: Any, stops: Sequence[int]) -> "Grammar":
        """A `$ref` reaches only the schema's own parts: llguidance is given no way to fetch another."""
        return cls(f"{_START}answer: {_json_rule(schema)}", "The JSON schema", tokenizer, stops)

    @classmethod
    def of_call(cls, parameters: Mapping[str, dict[str, Any]], tokenizer: Any, stops: Sequence[int]) -> "Grammar":
        """{"name": ..., "arguments": ...} for one of the tools whose `parameters` are given by name."""
        calls, rules = [], []
        for number, (name, schema) in enumerate(parameters.items()):
            opening = f'{{"name": {json.dumps(name)}, "arguments": '
            calls.append(f'{json.dumps(opening)} arguments_{number} "}}"')
            rules.append(f"arguments_{number}: {_json_rule(schema | {'type': 'object'})}")
        return cls("\n".join([f"{_START}answer: {' | '.join(calls)}", *rules]), "A tool's schema", tokenizer, stops)

    def mask(self) -> "GrammarMask":
        return GrammarMask(self._matcher)


class GrammarMask:
    """One answer's place in a grammar."""

    def __init__(self, start: LLMatcher) -> None:
        self._start = start

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        """Copied only once the answer begins, so that one that waits holds nothing."""
        return self._start.deep_copy()

    def apply(self, logits: Tensor) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        values = logits.numpy()
        # Nearly always few tokens are allowed or few are not, and touching only those is several times faster.
        if np.count_nonzero(allowed) > len(values) // 2:
            values[np.flatnonzero(~allowed)] = -math.inf
        else:
            tokens = np.flatnonzero(allowed)
            kept = values[tokens]
            values.fill(-math.inf)
            values[tokens] = kept

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RunError(f"The answer could not be kept to its choices or schema: {_cause(self._matcher)}")
