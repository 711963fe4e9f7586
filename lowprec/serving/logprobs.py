"""Tokens' log-probabilities, in the two forms that OpenAI's endpoints have."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from gguf.vocab import bytes_to_unicode

from lowprec.decoding.request import TokenLogProbs
from lowprec.decoding.text import Speller

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # in a byte-level vocabulary


class LogprobWriter:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._speller = tokenizer, Speller(tokenizer, skip_special=False)
        self._known: dict[int, bytes] = {}

    def _bytes(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def _spell(self, token: int) -> bytes:
        """A token that is only part of a character has no text, so its bytes are read from its name."""
        if "\N{REPLACEMENT CHARACTER}" not in (text := self._speller([token])):
            return text.encode()
        name = self._tokenizer.convert_ids_to_tokens(token)
        if one_byte := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(one_byte[1])
        return bytes(_BYTE_OF[each] for each in name) if set(name) <= _BYTE_OF.keys() else text.encode()

    def _text(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    def _entry(self, token: int, log_prob: float) -> dict[str, Any]:
        return {"token": self._text(token), "logprob": max(log_prob, _IMPOSSIBLE), "bytes": list(self._bytes(token))}

    def for_chat(self, scored: Sequence[TokenLogProbs]) -> dict[str, Any]:
        content = [
            self._entry(token, log_prob) | {"top_logprobs": [self._entry(*other) for other in top_log_probs]}
            for token, log_prob, top_log_probs in scored
        ]
        return {"content": content, "refusal": None}

    def _alternatives(self, scored: TokenLogProbs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with the same text, the likelier counts."""
        by_text: dict[str, float] = {}
        for token, log_prob in (*scored.top_log_probs, (scored.token, scored.log_prob)):
            by_text.setdefault(self._text(token), max(log_prob, _IMPOSSIBLE))
        return by_text

    def for_completion(self, first: Sequence[int], scored: Sequence[TokenLogProbs], offset: int) -> dict[str, Any]:
        """`first` has an echoed prompt's first token, which nothing predicts. `offset` is where their text starts."""
        tokens, unscored = [*first, *(each.token for each in scored)], [None] * len(first)
        return {
            "tokens": [self._text(token) for token in tokens],
            "token_logprobs": [*unscored, *(max(each.log_prob, _IMPOSSIBLE) for each in scored)],
            "top_logprobs": [*unscored, *map(self._alternatives, scored)],
            "text_offset": list(itertools.accumulate(map(self.characters, tokens), initial=offset))[:-1],
        }

    def characters(self, token: int) -> int:
        """How many begin in it. In UTF-8, a character's later bytes start with the bits 10."""
        return sum(byte >> 6 != 0b10 for byte in self._bytes(token))
