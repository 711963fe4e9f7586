"""Tokens' log-probabilities, in the two forms that OpenAI's endpoints have."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gguf.vocab import bytes_to_unicode

from lowprec.decoding.request import TokenLogProbs
from lowprec.decoding.text import Speller

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # in a byte-level vocabulary


class Scored(NamedTuple):
    """A token, and the part of the answer's text that it wrote."""

    log_probs: TokenLogProbs
    offset: int
    text: str
    is_cut: bool  # by a stop text


def entry(text: str, log_prob: float, spelled: bytes | None = None) -> dict[str, Any]:
    """A token in a chat's list. `spelled` are its bytes, if they are not whole characters."""
    return {
        "token": text,
        "logprob": max(log_prob, _IMPOSSIBLE),
        "bytes": list(text.encode() if spelled is None else spelled),
    }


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
        return entry(self._text(token), log_prob, self._bytes(token))

    def for_chat(self, tokens: Sequence[Scored]) -> list[dict[str, Any]]:
        entries = []
        for (token, log_prob, top_log_probs), _, text, is_cut in tokens:
            own = entry(text, log_prob) if is_cut and self._is_text(token) else self._entry(token, log_prob)
            entries.append(own | {"top_logprobs": [self._entry(*other) for other in top_log_probs]})
        return entries

    def _is_text(self, token: int) -> bool:
        """Whether it has whole characters only."""
        return self._text(token).encode() == self._bytes(token)

    def _alternatives(self, scored: TokenLogProbs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with the same text, the likelier counts."""
        by_text: dict[str, float] = {}
        for token, log_prob in (*scored.top_log_probs, (scored.token, scored.log_prob)):
            by_text.setdefault(self._text(token), max(log_prob, _IMPOSSIBLE))
        return by_text

    def for_completion(self, tokens: Sequence[Scored], offset: int) -> dict[str, list]:
        """Each token is named by what it added to the text, which starts at `offset`. A special token adds nothing."""
        scores = [each.log_probs for each in tokens]
        return {
            "tokens": [self._name(each.log_probs.token, each.text) for each in tokens],
            "token_logprobs": [max(each.log_prob, _IMPOSSIBLE) for each in scores],
            "top_logprobs": list(map(self._alternatives, scores)),
            "text_offset": [offset + each.offset for each in tokens],
        }

    def _name(self, token: int, text: str) -> str:
        return text if self._is_text(token) else self._text(token)

    def for_prompt(self, first: int, others: Sequence[TokenLogProbs], text: str) -> dict[str, list]:
        """The same for an echoed prompt. Nothing predicts its `first` token."""
        encoded, place, offset, tokens = text.encode(), 0, 0, []
        for each in (TokenLogProbs(first, 0.0, []), *others):
            # A tokenizer may add a space or a start token, which the text lacks.
            spellings = (self._bytes(each.token), self._bytes(each.token).removeprefix(b" "), b"")
            spelled = next(spelling for spelling in spellings if encoded.startswith(spelling, place))
            tokens.append(Scored(each, offset, spelled.decode(errors="ignore"), False))
            place += len(spelled)
            offset += sum(byte >> 6 != 0b10 for byte in spelled)  # in UTF-8, a character's later bytes start with 10
        written = self.for_completion(tokens, 0)
        written["token_logprobs"][0] = written["top_logprobs"][0] = None
        return written
