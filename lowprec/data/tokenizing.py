"""Tokenize text in batches, mark the trained tokens, and fit examples to a length."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np

from lowprec.chat.control_tokens import control_tokens, unescape, unescaped_offset
from lowprec.chat.templates import leading_ids, with_bos
from lowprec.chat.turns import Span
from lowprec.data.cases import Case

_BATCH_TEXTS, _BATCH_CHARACTERS = 256, 262_144

Labelled = tuple[list[int], np.ndarray, Case | None]  # ids, whether each is trained, and what they ask


@dataclass
class Transcript:
    """A rendered conversation, in which the messages' texts are escaped."""

    text: str
    spans: list[Span]  # the trained characters
    case: Case | None
    prompt: str | None = None  # the start of the text, as generation would be given it for the last answer


@dataclass
class Passage:
    """Part of a document of plain text."""

    text: str
    last: bool


def _batches(items: Iterable[Transcript | Passage], most: int) -> Iterator[list[Transcript | Passage]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item.text)
        if len(batch) >= most or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class TextTokenizer:
    """Turns texts into examples, and counts in `tally` those that do not fit."""

    def __init__(self, tokenizer: Any, max_length: int | None, window: int, tally: Counter[str]) -> None:
        self.tokenizer, self.max_length, self.window, self.tally = tokenizer, max_length, window, tally
        self.bos, self._control = leading_ids(tokenizer), control_tokens(tokenizer)
        self._unplaced: list[int] = []  # the current document's tokens that do not fill a window yet

    def encode(self, items: Iterable[Transcript | Passage], wanted: int | None) -> Iterator[Labelled]:
        """`wanted` keeps it from reading far beyond the examples that will be used."""
        for batch in _batches(items, min(_BATCH_TEXTS, wanted or _BATCH_TEXTS)):
            texts = [unescape(item.text) for item in batch]
            encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
            for index, (item, ids) in enumerate(zip(batch, encoded["input_ids"], strict=True)):
                if isinstance(item, Passage):
                    yield from self._windows(ids, item.last)
                else:
                    yield from self._labelled(item, ids, encoded.encodings[index].offsets if encoded.is_fast else None)

    def encode_pairs(self, items: Iterable[Transcript | Passage]) -> Iterator[Labelled]:
        """From each two items, both examples or neither. `tally` counts pairs, and both have the first's case."""
        stream = iter(items)
        for pair in zip(stream, stream, strict=True):
            single = TextTokenizer(self.tokenizer, self.max_length, self.window, Counter())
            both = list(single.encode(pair, None))
            if len(both) < 2:
                self.tally["cut off"] += 1
            elif both[0][0] == both[1][0]:
                self.tally["alike"] += 1
            else:
                if single.tally["truncated"]:
                    self.tally["truncated"] += 1
                yield from ((ids, trained, both[0][2]) for ids, trained, _ in both)

    def _token_range(self, text: str, span: Span, ids: list[int], offsets: list[Span] | None) -> Span:
        """Every token that overlaps `span`."""
        if offsets is not None:
            start, end = (unescaped_offset(text, place) for place in span)
            first = bisect.bisect_right(offsets, start, key=lambda token: token[1])
            return first, bisect.bisect_left(offsets, end, key=lambda token: token[0])
        before, through = (self._control.encode(text[:end]) for end in span)
        return len(commonprefix([before, ids])), len(through)

    def _split_after_prompt(self, item: Transcript, ids: list[int], trained: list[bool]) -> None:
        """Make `ids` begin with the prompt's own, in place. A token of the whole text can span both sides."""
        prompt = self._control.encode(item.prompt or "")
        if ids[: len(prompt)] == prompt:
            return
        same = len(commonprefix([prompt, ids]))
        names = self.tokenizer.convert_ids_to_tokens
        prompt_end, spanning, stop = "".join(names(prompt[same:])), "", same
        while len(spanning) < len(prompt_end) and stop < len(ids):
            spanning, stop = spanning + names(ids[stop]), stop + 1
        if spanning.startswith(prompt_end):
            pieces = self.tokenizer.backend_tokenizer.model.tokenize(spanning.removeprefix(prompt_end))
            trains_prompt = item.spans[0][0] == 0
            ids[same:stop] = prompt[same:] + [piece.id for piece in pieces]
            trained[same:stop] = [trains_prompt] * (len(prompt) - same) + [True] * len(pieces)

    def _labelled(self, item: Transcript, ids: list[int], offsets: list[Span] | None) -> Iterator[Labelled]:
        if offsets is None:
            ids = self._control.encode(item.text)
        else:
            ids, offsets = self._control.as_text_where_spelled(item.text, ids, offsets)
        flags = [False] * len(ids)
        for span in item.spans:
            first, stop = self._token_range(item.text, span, ids, offsets)
            flags[first:stop] = [True] * len(flags[first:stop])
        if item.prompt and offsets is not None:
            self._split_after_prompt(item, ids, flags)
        whole = with_bos(ids, self.bos)
        trained = np.array([False] * (len(whole) - len(ids)) + flags)
        trained[:1] = False  # nothing comes before it to predict it from
        if not trained[: self.max_length].any():
            self.tally["cut off"] += 1
            return
        if self.max_length is not None and len(whole) > self.max_length:
            self.tally["truncated"] += 1
        yield whole[: self.max_length], trained[: self.max_length], item.case

    def _windows(self, ids: list[int], last: bool) -> Iterator[Labelled]:
        tokens = self._unplaced + ids
        eos = self.tokenizer.eos_token_id
        if last and eos is not None and tokens[-1:] != [eos]:
            tokens.append(eos)
        step = self.window - len(self.bos)
        stop = len(tokens) if last else max(len(tokens) - 1, 0) // step * step
        self._unplaced = tokens[stop:]
        for start in range(0, stop, step):
            window = with_bos(tokens[start : start + step], self.bos)
            if len(window) > 1:
                yield window, np.arange(len(window)) > 0, None
