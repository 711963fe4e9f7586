"""Turn tokens into text as they come."""

from collections.abc import Iterable, Iterator
from typing import Any


def whole_characters(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens` in pieces, holding back a character until its last byte has come.

    `tokenizers`' DecodeStream cannot do this: it raises when a SentencePiece model writes bytes that are not UTF-8.
    """

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    # Decoded after a word, since some tokenizers drop the space that opens a text.
    word = tokenizer.encode("a", add_special_tokens=False)
    skip = len(decode(word))
    held: list[int] = []
    text = ""
    for token in tokens:
        held.append(token)
        text = decode(word + held)[skip:]
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            held.clear()
            if text:
                yield text
    if held and (text := text.rstrip("\N{REPLACEMENT CHARACTER}")):  # a length limit cut the last one short
        yield text
