"""Tokenize text in batches, mark the trained tokens, and fit examples to a length."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np

from lowprec.data.cases import Case
from lowprec.data.chat import leading_ids, with_bos
from lowprec.data.turns import Span

_BATCH_TEXTS, _BATCH_CHARACTERS = 256, 262_144

Labelled = tuple[list[int], np.ndarray, Case | None]  # ids, whether each is trained, and what they ask


@dataclass
class Transcript:
    """A rendered conversation."""

    text: str
    spans: list[Span]  # the trained characters
    case: Case | None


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


class Encoder:
    """Turns texts into examples, and counts in `tally` those that do not fit."""

    def __init__(self, tokenizer: Any, max_length: int | None, window: int, tally: Counter[str]) -> None:
        self.tokenizer, self.max_length, self.window, self.tally = tokenizer, max_length, window, tally
        self.bos = leading_ids(tokenizer)
        self._unplaced: list[int] = []  # the current document's tokens that do not fill a window yet

    def encode(self, items: Iterable[Transcript | Passage], wanted: int | None) -> Iterator[Labelled]:
        """`wanted` keeps it from reading far beyond the examples that will be used."""
        for batch in _batches(items, min(_BATCH_TEXTS, wanted or _BATCH_TEXTS)):
            encoded = self.tokenizer(
                [item.text for item in batch], add_special_tokens=False, return_attention_mask=False, verbose=False
            )
            for index, (item, ids) in enumerate(zip(batch, encoded["input_ids"], strict=True)):
                if isinstance(item, Passage):
                    yield from self._windows(ids, item.last)
                else:
                    yield from self._labelled(item, ids, encoded.encodings[index].offsets if encoded.is_fast else None)

    def encode_pairs(self, items: Iterable[Transcript | Passage]) -> Iterator[Labelled]:
        """From each two items, both examples or neither. `tally` counts pairs, and both have the first's case."""
        stream = iter(items)
        for pair in zip(stream, stream, strict=True):
            single = Encoder(self.tokenizer, self.max_length, self.window, Counter())
            both = list(single.encode(pair, None))
            if len(both) < 2:
                self.tally["cut off"] += 1
            elif both[0][0] == both[1][0]:
                self.tally["alike"] += 1
            else:
                self.tally["truncated"] += single.tally["truncated"] > 0
                yield from ((ids, trained, both[0][2]) for ids, trained, _ in both)

    def _token_range(self, text: str, span: Span, ids: list[int], offsets: list[Span] | None) -> Span:
        """Every token that overlaps `span`, so one that merges the prompt's end with the answer's start is trained."""
        if offsets is not None:
            first = bisect.bisect_right(offsets, span[0], key=lambda token: token[1])
            return first, bisect.bisect_left(offsets, span[1], key=lambda token: token[0])
        before, through = (self.tokenizer.encode(text[:end], add_special_tokens=False, verbose=False) for end in span)
        return len(commonprefix([before, ids])), len(through)

    def _labelled(self, item: Transcript, ids: list[int], offsets: list[Span] | None) -> Iterator[Labelled]:
        whole = with_bos(ids, self.bos)
        added = len(whole) - len(ids)
        trained = np.zeros(len(whole), dtype=bool)
        for span in item.spans:
            first, stop = self._token_range(item.text, span, ids, offsets)
            trained[first + added : stop + added] = True
        trained[:1] = False  # nothing comes before it to predict it from
        if not trained[: self.max_length].any():
            self.tally["cut off"] += 1
            return
        self.tally["truncated"] += self.max_length is not None and len(whole) > self.max_length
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
