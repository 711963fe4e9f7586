"""From a dataset section to examples, with a summary of what became of the records."""

import itertools
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from lowprec.data.chat import ChatFormat, check_text, ensure_template
from lowprec.data.encode import Encoder, Labelled, Passage, Transcript
from lowprec.data.examples import Examples, TokenFile
from lowprec.data.files import TEXT_SUFFIXES, find_files, is_hub_name, missing, read_records, refuse_records, suffix
from lowprec.data.hub import read_hub
from lowprec.data.layouts import Conversation, Layouts
from lowprec.data.messages import is_answer
from lowprec.data.spec import DatasetConfig
from lowprec.data.text import MAX_RECORD, Records, pieces, read_chunks, too_large
from lowprec.errors import ConfigError
from lowprec.notices import is_main_process, notice

DEFAULT_WINDOW = 1024


class _Texts:
    """A dataset's records, rendered and ready for the tokenizer."""

    def __init__(self, cfg: DatasetConfig, tokenizer: Any, tally: Counter[str]) -> None:
        self.cfg, self.tokenizer, self.tally = cfg, tokenizer, tally
        self.layouts = Layouts(cfg)
        self.chat = ChatFormat(tokenizer)

    def __iter__(self) -> Iterator[Transcript | Passage]:
        cfg = self.cfg
        files = find_files(cfg.source, cfg.split)
        if not files:
            if not is_hub_name(cfg.source):
                raise missing(cfg.source)
            yield from self._records(read_hub(cfg))
        elif cfg.name or cfg.revision:
            raise ConfigError(f"name and revision apply to hub datasets, and {cfg.source} is local. Remove them.")
        for path in files:
            if suffix(path) not in TEXT_SUFFIXES:
                yield from self._records(read_records(path, self.layouts.expected))
                continue
            if cfg.system or cfg.templates or (cfg.column_map or {}).keys() - {"text"}:
                raise ConfigError(
                    f"{path} is plain text, so column_map, template and system do not apply. "
                    "Remove them or, if it is a table, rename it to .tsv or .csv."
                )
            if not cfg.column_map:
                refuse_records(path)
            self.layouts.used["plain text"] = None
            yield from self._document(read_chunks(path))

    def _records(self, records: Records) -> Iterator[Transcript | Passage]:
        for where, record in records:
            for item in self.layouts.read(record, where):
                if isinstance(item, Conversation):
                    yield from self._conversation(item, where)
                else:
                    yield from self._document([_checked(item, where)])

    def _conversation(self, item: Conversation, where: str) -> Iterator[Transcript]:
        questions = [message["content"].strip() for message in item.messages if message["role"] == "user"]
        if (questions and not any(questions)) or not any(map(is_answer, item.messages)):
            self.tally["empty"] += 1
            return
        ensure_template(self.tokenizer)
        text, spans = self.chat.transcript(item.messages, item.tools, where)
        yield Transcript(_checked(text, where), [(0, len(text))] if self.cfg.train_on_input else spans)

    def _document(self, chunks: Iterable[str]) -> Iterator[Passage]:
        parts = pieces(chunks)
        current, begun = next(parts, ""), False
        for following in parts:
            yield Passage(current, last=False)
            current, begun = following, True
        if begun or current.strip():
            yield Passage(current, last=True)
        else:
            self.tally["empty"] += 1


def _checked(text: str, where: str) -> str:
    if len(text) > MAX_RECORD:
        raise too_large(where)
    return check_text(text, where)


def _max_length(cfg: DatasetConfig, context_length: int | None) -> int | None:
    if cfg.max_seq_len and context_length and cfg.max_seq_len > context_length:
        notice(f"max_seq_len={cfg.max_seq_len} is beyond the model's context, so {context_length} is used.")
        return context_length
    return cfg.max_seq_len or context_length


def _losses(tally: Counter[str], max_length: int | None) -> list[str]:
    phrases = {
        "truncated": f"truncated to {max_length} tokens",
        "cut off": f"dropped, as no answer starts within {max_length} tokens (raise max_seq_len)",
        "empty": "dropped for an empty input or answer",
    }
    return [f"{tally[kind]:,} {phrase}" for kind, phrase in phrases.items() if tally[kind]]


def _with_progress(examples: Iterator[Labelled], cfg: DatasetConfig) -> Iterator[Labelled]:
    """A bar appears only once the work proves slow. tqdm's own `delay` leaves a stray bar behind a notice."""
    patience = time.monotonic() + 2
    for done, example in enumerate(examples, 1):
        yield example
        if time.monotonic() > patience and is_main_process():
            interval = 0.2 if sys.stderr.isatty() else 10
            yield from tqdm(
                examples,
                "Preparing data",
                cfg.max_examples,
                False,
                initial=done,
                unit=" examples",
                mininterval=interval,
            )


def load_examples(cfg: DatasetConfig, tokenizer: Any, context_length: int | None = None) -> Examples:
    """Read, render and tokenize a dataset, and print a summary.

    If the data holds conversations and `tokenizer` has no chat template, this gives it the plain one.
    """
    tally: Counter[str] = Counter()
    max_length = _max_length(cfg, context_length)
    window = min(cfg.max_seq_len or DEFAULT_WINDOW, max_length or DEFAULT_WINDOW)
    texts = _Texts(cfg, tokenizer, tally)
    encoded = Encoder(tokenizer, max_length, window, tally).encode(texts, cfg.max_examples)
    tokens = TokenFile()
    for ids, trained in _with_progress(itertools.islice(encoded, cfg.max_examples), cfg):
        tokens.append(ids, trained)
    losses = _losses(tally, max_length)
    if not len(tokens):
        raise ConfigError(f"{cfg.source} gives no examples: {'; '.join(losses) or 'it holds no records'}.")
    examples = tokens.finish()
    total = int(examples.lengths.sum())
    unread = f"; not using {', '.join(texts.layouts.ignored):.120}" if texts.layouts.ignored else ""
    notice(
        f"Data: {cfg.source} ({'; '.join(texts.layouts.used)}{unread}): "
        f"{len(examples):,} examples, {total:,} tokens, "
        f"{examples.trained.sum() / total:.0%} trained; {'; '.join(losses) or 'none truncated or dropped'}."
    )
    return examples
