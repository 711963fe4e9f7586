"""Render conversations with the chat template, and tokenize them and any plain text, for a causal LM."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lowprec.chat import coverage
from lowprec.chat.control_tokens import unescape
from lowprec.chat.messages import Conversation, is_answer
from lowprec.chat.rendering import Rendered
from lowprec.chat.templates import ChatFormat, check_text, writes_date
from lowprec.data.cases import Case
from lowprec.data.column_templates import framed
from lowprec.data.examples import Examples, TokenFile
from lowprec.data.forms.base import Reading
from lowprec.data.forms.items import read_items
from lowprec.data.forms.prompts import TO_COME
from lowprec.data.json_answers import CanonicalJson, may_be_json
from lowprec.data.questions import question_digest, text_digest
from lowprec.data.summary import Summary
from lowprec.data.tokenizing import Passage, TextTokenizer, Transcript
from lowprec.errors import ConfigError
from lowprec.notices import notice, progress_if_slow
from lowprec.readers.columns import as_spelled
from lowprec.readers.files import refuse_records
from lowprec.readers.text import MAX_RECORD, pieces, read_chunks, too_large

DEFAULT_WINDOW = 1024
_REMEDIES = {coverage.EARLIER_REASONING: "; to train on it, also end a record at that answer"}


class _TemplatePatched(Exception):
    """A record made the template change after others were rendered, so all must be rendered again."""


class _Texts:
    """A dataset's records, rendered and ready for the tokenizer. Each walk through them starts a new summary."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.cfg, self.form = reading, reading.cfg, reading.form
        self.has_schema = reading.schema is not None or reading.earlier_schema is not None
        self.respellings: dict[str, str] = {}  # of labels
        self.start()

    def start(self) -> None:
        self.summary = Summary()
        self.revision: int | None = None  # of the template that the conversations so far were rendered with

    @functools.cached_property
    def chat(self) -> ChatFormat:
        """Plain text needs none."""
        learns_answers = self.form.trains_answers and not self.reading.keep_template
        return ChatFormat(self.reading.tokenizer, self.cfg.template_args, self.reading.day, learns_answers)

    @functools.cached_property
    def canonical(self) -> CanonicalJson | None:
        answers = itertools.islice(self._answers(), self.cfg.max_examples)
        return CanonicalJson.for_answers(answers, self.reading.schema, self.reading.earlier_schema)

    def _answers(self) -> Iterator[str]:
        """The last answer of each row, before anything is rendered."""
        for _, item in itertools.islice(read_items(self.reading, Summary()), 0, None, self.form.per_row):
            turns = [turn for turn in item.messages if is_answer(turn)] if isinstance(item, Conversation) else []
            if turns and not turns[-1].get("tool_calls") and turns[-1]["content"] != TO_COME:
                yield turns[-1]["content"]

    def __iter__(self) -> Iterator[Transcript | Passage]:
        items = read_items(self.reading, self.summary)
        if self.form.per_row == 1:
            for where, item in items:
                yield from self._texts_of(item, where)
            return
        for (where, chosen), (_, rejected) in zip(items, items, strict=True):
            # One that is dropped takes the other along, and counts once.
            if (better := list(self._texts_of(chosen, where))) and (
                worse := list(self._texts_of(rejected, where, True))
            ):
                yield from better + worse

    def _texts_of(self, item: Any, where: str, is_rejected: bool = False) -> Iterator[Transcript | Passage]:
        if isinstance(item, Conversation):
            yield from self._conversation(self._unwrapped(item, where), where, is_rejected)
        elif isinstance(item, Path):
            yield from self._text_file(item)
        elif isinstance(item, str):
            yield from self._document([_checked(item, where)])
        elif item.text.strip():
            text = _checked(item.text, where) + (self.reading.tokenizer.eos_token or "")
            yield Transcript(text, [(item.start, len(text))], None)
        else:
            self.summary.tally["empty"] += 1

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

    def _unwrapped(self, item: Conversation, where: str) -> Conversation:
        unwrapped = self.chat.unwrap(item)
        if unwrapped.messages != item.messages:
            self.summary.flaw("the chat template or its end token is in the data already, and is written once", where)
        return unwrapped

    def _in_canonical_json(self, item: Conversation, where: str, is_rejected: bool) -> Conversation:
        answers = [message["content"] for message in item.messages if is_answer(message)]
        if answers[-1] == TO_COME or not (self.has_schema or any(map(may_be_json, answers))):
            return item
        canonical = self.canonical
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
        chat = self.chat
        rendered = chat.transcript(item, where)
        if self.revision not in (None, chat.revision):
            raise _TemplatePatched
        self.revision = chat.revision
        self._count_flaws(rendered, where)
        _checked(unescape(text := rendered.text), where)
        case = Case.of(item, as_spelled(item.record), where)
        spans = [(0, len(text))] if self.cfg.train_on_input else rendered.spans
        if not self.form.trains_answers:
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


def _tokenize(texts: _Texts) -> TokenFile:
    reading, cfg, size = texts.reading, texts.cfg, texts.form.per_row
    window = min(cfg.max_seq_len or DEFAULT_WINDOW, reading.max_length or DEFAULT_WINDOW)
    encoder = TextTokenizer(reading.tokenizer, reading.max_length, window, texts.summary.tally)
    encoded = encoder.encode_pairs(texts) if size == 2 else encoder.encode(texts, cfg.max_examples)
    tokens = TokenFile(reading.keep_cases or not texts.form.trains_answers, cfg.template_args, size)
    most = cfg.max_examples and size * cfg.max_examples
    for ids, trained, case in progress_if_slow(itertools.islice(encoded, most), "Preparing data", most, " examples"):
        question = None
        if case:
            question = question_digest(case, cfg.all_templates.get("input"))
        elif size == 2:  # plain text, whose prompt is what is not trained
            question = text_digest(reading.tokenizer.decode(ids[: trained.argmax()]))
        tokens.append(ids, trained, case, question)
    return tokens


def _tokenize_until_settled(texts: _Texts) -> TokenFile:
    """It ends, since there are only so many patches, and labels are respelled once."""
    while True:
        texts.start()
        with contextlib.suppress(_TemplatePatched):
            tokens = _tokenize(texts)
            if texts.respellings or texts.form.per_row > 1:
                return tokens
            texts.respellings = tokens.answers.respellings(texts.reading.labels)
            if not texts.respellings:
                return tokens


def encode_conversations(reading: Reading) -> tuple[Examples, Summary]:
    """Unless the reading is to `keep_template`, its tokenizer is left with the template that was used."""
    cfg, tokenizer, texts = reading.cfg, reading.tokenizer, _Texts(reading)
    tokens = _tokenize_until_settled(texts)
    if texts.respellings:
        texts.summary.note_respellings(texts.respellings)
    if not reading.form.trains_answers:
        del texts.summary.tally["truncated"]  # only an answer was cut
        if cfg.train_on_input:
            notice("Only the answers that the model writes are trained, so train_on_input is not used.")
    if texts.revision is None:
        if cfg.template_args and len(tokens):
            notice(f"{cfg.source} is plain text, so template_args is not used.")
        return tokens.finish(), texts.summary

    if texts.has_schema and texts.canonical:
        tokens.answers.schema = texts.canonical.schema
    examples = tokens.finish(reading.day if writes_date(tokenizer) else None)
    for line in texts.chat.notices():
        notice(line)
    if not reading.keep_template:
        tokenizer.chat_template = texts.chat.template
    return examples, texts.summary
