"""Turn tokens into text as they come."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from lowprec.chat.reasoning import Reasoning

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


class ReasoningParser:
    """Takes the start of what a model writes, a piece at a time, until its answer begins."""

    def __init__(self, marks: Reasoning, special_tokens: Mapping[int, str]) -> None:
        self._marks = marks
        every_mark = " ".join([marks.opening, marks.closing, *marks.answer_marks])
        self.shown = {index: token for index, token in special_tokens.items() if token in every_mark}
        self._is_inside, self._may_open = marks.is_open, not marks.is_open
        self._pending = ""
        self.written = ""  # all before the answer, marks included
        self.reasoning = ""
        self.is_done = False

    def _skip(self, count: int) -> None:
        self.written += self._pending[:count]
        self._pending = self._pending[count:]

    def add(self, piece: str, is_last: bool = False) -> str:
        """The start of the answer, once that has come."""
        self._pending += piece
        while not self.is_done:
            if not (self._read_reasoning(is_last) if self._is_inside else self._read_marks(is_last)):
                return ""
        return self._pending

    def _read_reasoning(self, is_last: bool) -> bool:
        """Whether it has ended."""
        thought, closing, _ = self._pending.partition(self._marks.closing)
        if not (closing or is_last):
            thought = thought[: len(thought) - _unfinished_match(thought, [self._marks.closing])]
        self.reasoning += thought
        self._skip(len(thought) + len(closing))
        self._is_inside = not closing
        return bool(closing)

    def _read_marks(self, is_last: bool) -> bool:
        """Whether enough has come to tell a mark from the answer."""
        text = self._pending.lstrip()
        space = len(self._pending) - len(text)
        marks = [self._marks.opening, *self._marks.answer_marks] if self._may_open else self._marks.answer_marks
        if mark := next((mark for mark in marks if text.startswith(mark)), None):
            self._is_inside = self._may_open and mark == self._marks.opening
            self._may_open = False
            self._skip(space + len(mark))
            return True
        if not is_last and (not text or any(mark.startswith(text) for mark in marks)):
            return False
        # A tool call may begin as the mark of an answer does, and then go on otherwise.
        shared = max((commonprefix([mark, text]) for mark in marks), key=len, default="")
        if any(token in shared for token in self.shown.values()):
            self._skip(space + len(shared.removesuffix("<|").removesuffix("<")))
        elif self.written:
            self._skip(space)
        self.is_done = True
        return True


class AnswerText:
    """The text of one answer, in whole characters, up to the first of the `stop` texts.

    Special tokens have no text, except for those in `shown`. `take` holds back all from `held_from` on, such as the
    mark that opens a tool call. With `trim`, spaces before the answer are dropped. `parser` sets reasoning apart.
    `held_ending` is held back only while nothing follows it.
    `tokenizers`' DecodeStream cannot do this: it raises when a SentencePiece model writes bytes that are not UTF-8.
    """

    def __init__(
        self,
        speller: Speller,
        stop: Sequence[str] = (),
        shown: Mapping[int, str] | None = None,
        held_from: str | None = None,
        trim: bool = False,
        parser: ReasoningParser | None = None,
        held_ending: str = "",
    ) -> None:
        self._speller, self._stop, self._shown = speller, stop, shown or {}
        self._held_from, self._trim, self.parser = held_from, trim, parser
        self._held_ending = held_ending
        self._held: list[int] = []  # the first bytes of a character
        self._ended = False
        self.text = ""
        self.ends: list[int] = []  # the length of `text` after each token. A stop text may since have cut it.
        self.met_stop = False
        self.taken = 0  # the characters that `take` has given
        self._reasoning_taken = 0

    def add(self, token: int) -> bool:
        """Whether a stop text has come with this token."""
        self._held.append(token)
        marks = self.parser.shown if self.parser and not self.parser.is_done else {}
        piece = self._speller(self._held) + (self._shown.get(token) or marks.get(token, ""))
        if not piece.endswith(_UNFINISHED):
            self._held.clear()
            self.met_stop = self._extend(piece)
        self.ends.append(len(self.text))
        return self.met_stop

    def end(self) -> None:
        # A length limit may have cut the last character short.
        self._extend(self._speller(self._held).rstrip(_UNFINISHED) if self._held else "", is_last=True)
        self._held, self._ended = [], True

    def _extend(self, piece: str, is_last: bool = False) -> bool:
        if self.parser and not self.parser.is_done:
            piece = self.parser.add(piece, is_last)
            for index, token in self.parser.shown.items():
                if index not in self._shown:
                    piece = piece.replace(token, "")
        searched = len(self.text)
        self.text += piece.lstrip() if self._trim and not self.text else piece
        places = (self.text.find(stop, max(0, searched - len(stop))) for stop in self._stop)
        first = min((place for place in places if place >= 0), default=None)
        self.text = self.text[:first]
        return first is not None

    @property
    def reasoning(self) -> str:
        return self.parser.reasoning.strip() if self.parser else ""

    def take_reasoning(self) -> str:
        """The reasoning since the last call."""
        ready = self.reasoning[self._reasoning_taken :]
        self._reasoning_taken += len(ready)
        return ready

    def take(self) -> str:
        """The text since the last call, without what may yet prove to be a stop text or a tool call."""
        ready = self.text[self.taken :]
        if self._held_from is not None and self._held_from in ready:
            ready = ready[: ready.index(self._held_from)]
        elif not self._ended:
            ready = ready[: len(ready) - _unfinished_match(ready, [*self._stop, self._held_from or ""])]
        if self._held_ending:
            ready = ready.rstrip().removesuffix(self._held_ending)
        if self._held_from is not None or self._trim:
            ready = ready.rstrip()  # the space before a call, or after a choice, is part of its form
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
