"""Turn tokens into text as they come."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Speller:
    """The text of tokens that continue a text. Some tokenizers drop the space that opens one, so a word goes first."""

    def __init__(self, tokenizer: Any, skip_special: bool = True) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._word = tokenizer.encode("a", add_special_tokens=False)
        self._word_length = len(self._decode(self._word))

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._skip_special, clean_up_tokenization_spaces=False)

    def __call__(self, tokens: list[int]) -> str:
        return self._decode(self._word + tokens)[self._word_length :]


def _unfinished_match(text: str, marks: Iterable[str]) -> int:
    """How many of the last characters of `text` could be the start of one of `marks`."""
    sizes = (size for mark in marks for size in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:size]))
    return max(sizes, default=0)


class AnswerText:
    """The text of one answer, in whole characters, up to the first of the `stop` texts.

    Special tokens have no text, except for those in `shown`. `take` holds back all from `call_mark` on, which opens a
    tool call. With `trim`, spaces before the answer are dropped.

    `tokenizers`' DecodeStream cannot do this: it raises when a SentencePiece model writes bytes that are not UTF-8.
    """

    def __init__(
        self,
        speller: Speller,
        stop: Sequence[str] = (),
        shown: Mapping[int, str] | None = None,
        call_mark: str | None = None,
        trim: bool = False,
    ) -> None:
        self._speller, self._stop, self._shown = speller, stop, shown or {}
        self._call_mark, self._trim = call_mark, trim
        self._held: list[int] = []  # the first bytes of a character
        self._ended = False
        self.text = ""
        self.taken = 0  # the characters that `take` has given

    def add(self, token: int) -> bool:
        """Whether a stop text has come with this token."""
        self._held.append(token)
        piece = self._speller(self._held) + self._shown.get(token, "")
        if piece.endswith(_UNFINISHED):
            return False
        self._held.clear()
        return self._extend(piece)

    def end(self) -> None:
        if self._held:  # a length limit cut the last character short
            self._extend(self._speller(self._held).rstrip(_UNFINISHED))
        self._held, self._ended = [], True

    def _extend(self, piece: str) -> bool:
        searched = len(self.text)
        self.text += piece.lstrip(" ") if self._trim and not self.text else piece
        places = (self.text.find(stop, max(0, searched - len(stop))) for stop in self._stop)
        first = min((place for place in places if place >= 0), default=None)
        self.text = self.text[:first]
        return first is not None

    def take(self) -> str:
        """The text since the last call, without what may yet prove to be a stop text or a tool call."""
        ready = self.text[self.taken :]
        if self._call_mark is not None and self._call_mark in ready:
            ready = ready[: ready.index(self._call_mark)]
        elif not self._ended:
            ready = ready[: len(ready) - _unfinished_match(ready, [*self._stop, self._call_mark or ""])]
        if self._call_mark is not None:
            ready = ready.rstrip()  # the space before a call is part of its form
        self.taken += len(ready)
        return ready


def whole_characters(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens` in pieces, holding back a character until its last byte has come."""
    text = AnswerText(Speller(tokenizer))
    for token in tokens:
        text.add(token)
        if piece := text.take():
            yield piece
    text.end()
    if piece := text.take():
        yield piece
