"""From a dataset section to examples, with a summary of what became of the records."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lowprec.data import coverage
from lowprec.data.cases import Case
from lowprec.data.chat import ChatFormat, check_text, writes_date
from lowprec.data.columns import as_spelled
from lowprec.data.control_tokens import unescape
from lowprec.data.encode import Encoder, Labelled, Passage, Transcript
from lowprec.data.examples import Examples, TokenFile
from lowprec.data.files import TEXT_SUFFIXES, is_hub_name, missing, read_records, refuse_records, suffix
from lowprec.data.forms import TO_COME, Continuation, Form, reader_for
from lowprec.data.hub import read_hub
from lowprec.data.json_answers import CanonicalJson, may_be_json
from lowprec.data.messages import Conversation, is_answer
from lowprec.data.questions import question_digest, text_digest
from lowprec.data.rendering import Rendered
from lowprec.data.sources import Listing, list_files
from lowprec.data.spec import DatasetConfig
from lowprec.data.summary import Summary
from lowprec.data.template import framed
from lowprec.data.text import MAX_RECORD, Records, pieces, read_chunks, too_large
from lowprec.data.workbooks import WORKBOOK_SUFFIXES
from lowprec.errors import ConfigError
from lowprec.notices import is_main_process, notice

DEFAULT_WINDOW = 1024
_REMEDIES = {coverage.EARLIER_REASONING: "; to train on it, also end a record at that answer"}


class _TemplateAmended(Exception):
    """A record made the template change after others were rendered, so all must be rendered again."""


class _Texts:
    """A dataset's records, rendered and ready for the tokenizer."""

    def __init__(
        self, cfg: DatasetConfig, chat: Callable[[], ChatFormat], files: list[Path] | None, form: Form, end: str
    ) -> None:
        self.cfg, self.chat, self._files, self.form, self._end = cfg, chat, files, form, end
        self.summary = Summary()
        self.respellings: dict[str, str] = {}  # of labels
        self.canonical: Callable[[], CanonicalJson | None] = lambda: None  # for answers that may be JSON
        self.has_schema = False
        self.reader = reader_for(form, cfg, self.summary)
        self.revision: int | None = None  # of the template that the conversations so far were rendered with

    def __iter__(self) -> Iterator[Transcript | Passage]:
        cfg = self.cfg
        self.summary.listing = Listing(self._files) if self._files else list_files(cfg.source, cfg.split)
        files = self.summary.listing.files
        if not files:
            if not is_hub_name(cfg.source):
                raise missing(cfg.source)
            yield from self._records(read_hub(cfg))
        elif cfg.revision or (cfg.name and not any(suffix(path) in WORKBOOK_SUFFIXES for path in files)):
            raise ConfigError(f"name and revision apply to hub datasets, and {cfg.source} is local. Remove them.")
        for path in files:
            self.summary.opened.append(path)
            if suffix(path) in TEXT_SUFFIXES and self.form == "examples":
                yield from self._text_file(path)
            else:
                yield from self._records(read_records(path, self.reader.expected, cfg.name))

    def answers(self) -> Iterator[str]:
        """The last answer of each record, before anything is rendered."""
        files = self._files or list_files(self.cfg.source, self.cfg.split).files
        tables = (
            read_records(path, self.reader.expected, self.cfg.name)
            for path in files
            if suffix(path) not in TEXT_SUFFIXES
        )
        for records in tables if files else [read_hub(self.cfg)]:
            items = self.reader.read(records)
            for _, item in itertools.islice(items, 0, None, 2 if self.form == "pairs" else 1):
                turns = [turn for turn in item.messages if is_answer(turn)] if isinstance(item, Conversation) else []
                if turns and not turns[-1].get("tool_calls") and turns[-1]["content"] != TO_COME:
                    yield turns[-1]["content"]

    def _text_file(self, path: Path) -> Iterator[Passage]:
        cfg = self.cfg
        if cfg.system or cfg.templates or (cfg.column_map or {}).keys() - {"text"}:
            raise ConfigError(
                f"{path} is plain text, so column_map, template and system do not apply. "
                "Remove them or, if it is a table, rename it to .tsv or .csv."
            )
        if not cfg.column_map:
            refuse_records(path)
        self.summary.readings["plain text"] = None
        yield from self._document(read_chunks(path))

    def _records(self, records: Records) -> Iterator[Transcript | Passage]:
        items = enumerate(self.reader.read(records))
        texts = (self._texts_of(item, where, self.form == "pairs" and place % 2 == 1) for place, (where, item) in items)
        if self.form != "pairs":
            yield from itertools.chain.from_iterable(texts)
            return
        for chosen in map(list, texts):  # one that is dropped takes the other along, and counts once
            rejected = next(texts)
            if chosen and (worse := list(rejected)):
                yield from chosen + worse

    def _texts_of(
        self, item: Conversation | Continuation | str, where: str, is_rejected: bool
    ) -> Iterator[Transcript | Passage]:
        if isinstance(item, Conversation):
            yield from self._conversation(self._unwrapped(item, where), where, is_rejected)
        elif isinstance(item, str):
            yield from self._document([_checked(item, where)])
        elif item.text.strip():
            text = _checked(item.text, where) + self._end
            yield Transcript(text, [(item.start, len(text))], None)
        else:
            self.summary.tally["empty"] += 1

    def _unwrapped(self, item: Conversation, where: str) -> Conversation:
        unwrapped = self.chat().unwrap(item)
        if unwrapped.messages != item.messages:
            self.summary.flaw("the chat template or its end token is in the data already, and is written once", where)
        return unwrapped

    def _in_canonical_json(self, item: Conversation, where: str, is_rejected: bool) -> Conversation:
        answers = [message["content"] for message in item.messages if is_answer(message)]
        if answers[-1] == TO_COME or not (self.has_schema or any(map(may_be_json, answers))):
            return item
        canonical = self.canonical()
        respelled = canonical.apply(item, where, must_fit=not is_rejected) if canonical else item
        if respelled.messages != item.messages:
            self.summary.advice["JSON answers are read in one form: on one line, with their keys in one order."] = None
        return respelled

    def _conversation(self, item: Conversation, where: str, is_rejected: bool) -> Iterator[Transcript]:
        questions = [message["content"].strip() for message in item.messages if message["role"] == "user"]
        replies = [message for message in item.messages if message["role"] == "assistant"]
        meant = [message for message in replies if message.get("weight") != 0]
        if (questions and not any(questions)) or not any(map(is_answer, meant)):
            self.summary.tally["untrained" if replies and not meant else "empty"] += 1
            return
        if not all(map(is_answer, meant)):
            self.summary.flaw("an answer is empty, and is not trained", where)
        item = self._in_canonical_json(self._respelled(self._framed(item)), where, is_rejected)
        chat = self.chat()
        rendered = chat.transcript(item, where)
        if self.revision not in (None, chat.revision):
            raise _TemplateAmended
        self.revision = chat.revision
        self._count_flaws(rendered, where)
        _checked(unescape(text := rendered.text), where)
        case = Case.of(item, as_spelled(item.record), where)
        spans = [(0, len(text))] if self.cfg.train_on_input else rendered.spans
        if self.form == "prompts":
            spans = rendered.spans[-1:]  # earlier answers are part of the prompt
            case = dataclasses.replace(case, expected="") if case.expected == TO_COME else case
        yield Transcript(text, spans, case, rendered.prompt if text.startswith(rendered.prompt or "") else None)

    def _framed(self, item: Conversation) -> Conversation:
        if (frame := self.cfg.frame) is None:
            return item
        messages = [
            turn | {"content": framed(turn["content"], frame)} if turn["role"] == "user" else turn
            for turn in item.messages
        ]
        return dataclasses.replace(item, messages=messages)

    def _respelled(self, item: Conversation) -> Conversation:
        last = max(index for index, message in enumerate(item.messages) if is_answer(message))
        answer = item.messages[last]
        if (label := self.respellings.get(answer["content"])) is None:
            return item
        messages = [*item.messages[:last], answer | {"content": label}, *item.messages[last + 1 :]]
        return dataclasses.replace(item, messages=messages)

    def _count_flaws(self, rendered: Rendered, where: str) -> None:
        for kind in sorted(rendered.left_out):
            self.summary.flaw(f"the chat template leaves out {kind}{_REMEDIES.get(kind, '')}", where)
        if not rendered.all_closed:
            self.summary.flaw("the chat template gives an answer no end token", where)
        if rendered.prompt is not None and not rendered.text.startswith(rendered.prompt):
            self.summary.flaw(
                "the chat template writes the earlier turns differently when it asks for an answer", where
            )

    def _document(self, chunks: Iterable[str]) -> Iterator[Passage]:
        parts = pieces(chunks)
        current, begun = next(parts, ""), False
        for following in parts:
            yield Passage(current, last=False)
            current, begun = following, True
        if begun or current.strip():
            yield Passage(current, last=True)
        else:
            self.summary.tally["empty"] += 1


def _checked(text: str, where: str) -> str:
    if len(text) > MAX_RECORD:
        raise too_large(where)
    return check_text(text, where)


def _max_length(cfg: DatasetConfig, context_length: int | None) -> int | None:
    if cfg.max_seq_len and context_length and cfg.max_seq_len > context_length:
        notice(f"max_seq_len={cfg.max_seq_len} is beyond the model's context, so {context_length} is used.")
        return context_length
    return cfg.max_seq_len or context_length


def _with_progress(examples: Iterator[Labelled], total: int | None) -> Iterator[Labelled]:
    """A bar appears only once the work proves slow. tqdm's own `delay` leaves a stray bar behind a notice."""
    patience = time.monotonic() + 2
    for done, example in enumerate(examples, 1):
        yield example
        if time.monotonic() > patience and is_main_process():
            interval = 0.2 if sys.stderr.isatty() else 10
            yield from tqdm(
                examples,
                "Preparing data",
                total,
                False,
                initial=done,
                unit=" examples",
                mininterval=interval,
            )


def _tokenize(texts: _Texts, tokenizer: Any, max_length: int | None, keep_cases: bool) -> TokenFile:
    cfg = texts.cfg
    window = min(cfg.max_seq_len or DEFAULT_WINDOW, max_length or DEFAULT_WINDOW)
    encoder, size = Encoder(tokenizer, max_length, window, texts.summary.tally), 2 if texts.form == "pairs" else 1
    encoded = encoder.encode_pairs(texts) if size == 2 else encoder.encode(texts, cfg.max_examples)
    tokens, most = TokenFile(keep_cases, cfg.template_args, size), cfg.max_examples and size * cfg.max_examples
    for ids, trained, case in _with_progress(itertools.islice(encoded, most), most):
        question = None
        if case:
            question = question_digest(case, cfg.all_templates.get("input"))
        elif texts.form == "pairs":  # plain text, whose prompt is what is not trained
            question = text_digest(tokenizer.decode(ids[: trained.argmax()]))
        tokens.append(ids, trained, case, question)
    return tokens


def load_examples(
    cfg: DatasetConfig,
    tokenizer: Any,
    context_length: int | None = None,
    *,
    keep_template: bool = False,
    day: datetime.date | None = None,
    keep_cases: bool = False,
    files: list[Path] | None = None,
    form: Form = "examples",
    labels: Collection[str] | None = None,
    schema: dict[str, Any] | None = None,
    earlier_schema: dict[str, Any] | None = None,
) -> Examples:
    """Read, render and tokenize a dataset, and print a summary.

    `tokenizer` is left with the chat template that was used, so that a model is saved with it: its own, amended where
    the data needed that, or else the plain one. For data that is not trained on, `keep_template` leaves it as it was.
    A template that writes the date is given `day`, by default today. Scoring needs `keep_cases`. `files` are read in
    place of those that the section's source names. In the `form` "pairs", each chosen answer is followed by its
    rejected one; in "prompts", a row needs no answer. A label is spelled as in `labels`, which are a model's, or else
    in its commonest way. Each answer must fit `schema` or, if the answers are JSON, the model's `earlier_schema`.
    """
    max_length = _max_length(cfg, context_length)
    day = day or datetime.date.today()
    learns_answers = not keep_template and form != "prompts"
    chat = functools.cache(lambda: ChatFormat(tokenizer, cfg.template_args, day, learns_answers))  # not for plain text

    @functools.cache
    def canonical() -> CanonicalJson | None:
        answers = itertools.islice(_Texts(cfg, chat, files, form, "").answers(), cfg.max_examples)
        return CanonicalJson.for_answers(answers, schema, earlier_schema)

    respellings: dict[str, str] = {}
    while True:  # it ends, since there are only so many amendments, and labels are respelled once
        texts = _Texts(cfg, chat, files, form, tokenizer.eos_token or "")
        texts.respellings, texts.canonical = respellings, canonical
        texts.has_schema = schema is not None or earlier_schema is not None
        with contextlib.suppress(_TemplateAmended):
            tokens = _tokenize(texts, tokenizer, max_length, keep_cases or form == "prompts")
            if respellings or form == "pairs" or not (respellings := tokens.answers.respellings(labels)):
                break
    summary, has_conversations = texts.summary, texts.revision is not None
    if texts.has_schema and has_conversations and (used := canonical()):
        tokens.answers.schema = used.schema
    if respellings:
        summary.note_respellings(respellings)
    if form == "prompts":  # only an answer was cut, which is not trained on
        del summary.tally["truncated"]
        if cfg.train_on_input:
            notice("Only the answers that the model writes are trained, so train_on_input is not used.")
    losses = summary.losses(max_length)
    if not len(tokens):
        raise ConfigError(f"{cfg.source} gives no examples: {'; '.join(losses) or 'it holds no records'}.")
    examples = tokens.finish(day if has_conversations and writes_date(tokenizer) else None)
    if has_conversations:
        for line in chat().notices():
            notice(line)
        if not keep_template:
            tokenizer.chat_template = chat().template
    elif cfg.template_args:
        notice(f"{cfg.source} is plain text, so template_args is not used.")
    total = int(examples.lengths.sum() - (examples.trained.sum() if form == "prompts" else 0))
    trained = "" if form == "prompts" else f", {examples.trained.sum() / total:.0%} trained"
    columns = summary.columns("only a reward function sees") if form == "prompts" else summary.columns()
    headline = (
        f"Data: {cfg.source} ({columns}): {len(examples.firsts()):,} {form}, {total:,} tokens{trained}; "
        f"{'; '.join(losses) or 'none truncated or dropped'}."
    )
    notice("\n  ".join([headline, *summary.details()]))
    return examples
