"""Keep users' text from becoming control tokens: only the chat template writes those.

Before rendering, `escape` puts a marker after each character of a message with which a control token could begin.
`encode` takes the markers out again, and tokenizes a control token that had one as the ordinary text that spells it.
"""

import functools
import re
import secrets
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lowprec.chat.messages import Conversation, Message

Span = tuple[int, int]

# Digits pass through a template's filters, such as `upper` and `tojson`. They are random, so no user can spell them.
_MARKER = str(10**19 + secrets.randbelow(10**19))
# In an answer, these are how data spells reasoning and calls.
_ANSWER_TAGS = re.compile(r"(</?(?:think|tool_call)>)")


def unescape(text: str) -> str:
    """`text` as it was before `escape`."""
    return text.replace(_MARKER, "")


def unescaped_offset(text: str, offset: int) -> int:
    """Where that place in an escaped `text` is in the unescaped one."""
    return len(unescape(text[:offset]))


class ControlTokens:
    """A tokenizer's special tokens, and the other added tags that its chat template writes."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = dict(tokenizer.added_tokens_decoder)
        self._tokens = {index: token for index, token in self._added.items() if _is_control(token, template)}
        self.spellings = [token.content for token in self._tokens.values()]
        # Marking every "<" also stops a token that a template's own edits would join from two halves.
        openers = {re.escape(text[0]) for text in self.spellings if text[0] in "<["}
        openers |= {f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in self.spellings if text[0] not in "<["}
        self._opener = re.compile("|".join(sorted(openers)) or "(?!)")
        self._any_normalized = any(token.normalized for token in self._tokens.values())

    def escape(self, value: Any) -> Any:
        """A text, or a JSON value with all its texts, made safe to give to a chat template."""
        if isinstance(value, str):
            return self._opener.sub(rf"\g<0>{_MARKER}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def escape_conversation(self, conversation: Conversation) -> Conversation:
        messages = [self._escape_message(message) for message in conversation.messages]
        return Conversation(messages, self.escape(conversation.tools))

    def _escape_message(self, message: Message) -> Message:
        escaped = self.escape(message)
        if message["role"] == "assistant":
            parts = _ANSWER_TAGS.split(message["content"])
            escaped["content"] = "".join(part if _ANSWER_TAGS.fullmatch(part) else self.escape(part) for part in parts)
        return escaped

    def encode(self, text: str) -> list[int]:
        """The ids of a rendering of escaped messages."""
        ids = self._tokenizer(unescape(text), add_special_tokens=False, verbose=False)["input_ids"]
        if not self._may_spell_one(text):
            return list(ids)
        if not self._tokenizer.is_fast:
            return self._encode_without_offsets(text)
        encoding = self._tokenizer.backend_tokenizer.encode(unescape(text), add_special_tokens=False)
        return self.as_text_where_spelled(text, encoding.ids, encoding.offsets)[0]

    def _may_spell_one(self, text: str) -> bool:
        return _MARKER in text or self._any_normalized

    def as_text_where_spelled(self, text: str, ids: list[int], offsets: list[Span]) -> tuple[list[int], list[Span]]:
        """Correct the tokens and offsets that the tokenizer gave for `unescape(text)`."""
        if not self._may_spell_one(text):
            return ids, offsets
        plain = unescape(text)
        markers = enumerate(re.finditer(_MARKER, text))
        marked = {found.start() - 1 - number * len(_MARKER) for number, found in markers}

        def is_spelled(place: int) -> bool:
            token, (start, end) = self._tokens[ids[place]], offsets[place]
            # A normalizer can make one of other characters, such as full-width brackets.
            is_lookalike = token.normalized and token.content not in plain[max(start - 1, 0) : end + 1]
            return is_lookalike or not marked.isdisjoint(range(start, end))

        written = [place for place, token in enumerate(ids) if token in self._tokens and not is_spelled(place)]
        new_ids: list[int] = []
        new_offsets: list[Span] = []
        for before, after in zip([-1, *written], [*written, len(ids)], strict=True):
            run, spans = ids[before + 1 : after], offsets[before + 1 : after]
            if not self._tokens.keys().isdisjoint(run):
                start = offsets[before][1] if before >= 0 else 0
                end = offsets[after][0] if after < len(ids) else len(plain)
                run, spans = self._encode_as_text(plain[start:end], start)
            new_ids += run + ids[after : after + 1]
            new_offsets += spans + offsets[after : after + 1]
        return new_ids, new_offsets

    @functools.cached_property
    def _text_only(self) -> Tokenizer:
        """The same tokenizer with no control tokens. It shares the vocabulary, so it is quick to make."""
        backend = self._tokenizer.backend_tokenizer
        tokenizer = Tokenizer(backend.model)
        tokenizer.normalizer, tokenizer.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        ordinary = [token for index, token in self._added.items() if index not in self._tokens]
        tokenizer.add_tokens([*ordinary, AddedToken(_MARKER, normalized=False)])
        return tokenizer

    def _encode_as_text(self, text: str, start: int) -> tuple[list[int], list[Span]]:
        """`text` begins at `start`. Some tokenizers put a space before the very first word only."""
        lead = _MARKER if start else ""
        backend, encoding = self._tokenizer.backend_tokenizer, self._text_only.encode(lead + text)
        ids: list[int] = []
        offsets: list[Span] = []
        for name, (first, last) in zip(encoding.tokens, encoding.offsets, strict=True):
            if name == _MARKER:
                continue
            index = backend.token_to_id(name)
            if index in self._tokens and index != backend.token_to_id(getattr(backend.model, "unk_token", "") or ""):
                pieces = [piece.id for letter in name for piece in backend.model.tokenize(letter)]  # a vocabulary word
            else:
                pieces = [index]
            ids += pieces
            offsets += [(start + first - len(lead), start + last - len(lead))] * len(pieces)
        return ids, offsets

    def _encode_without_offsets(self, text: str) -> list[int]:
        """For a tokenizer that is written in Python."""
        control = re.compile(f"({_any_of(self.spellings)})")
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        if len(control.findall(text)) == len(control.findall(unescape(text))):
            return encode(unescape(text))
        ids: list[int] = []
        for part in control.split(text):
            ids += encode(unescape(part), split_special_tokens=not control.fullmatch(part))
        return ids


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _is_control(token: AddedToken, template: str) -> bool:
    """DeepSeek's <｜User｜> and Qwen's <tool_response> are not marked as special."""
    text = token.content
    is_tag = len(text) > 2 and not text[0].isalnum() and not text[0].isspace()
    return bool(text.strip()) and (token.special or (is_tag and text in template))


@functools.lru_cache(maxsize=8)
def _control_tokens(tokenizer: Any, template: str, size: int) -> ControlTokens:
    return ControlTokens(tokenizer, template)


def control_tokens(tokenizer: Any) -> ControlTokens:
    """Those of `tokenizer` as it is now."""
    return _control_tokens(tokenizer, str(tokenizer.chat_template), len(tokenizer))
