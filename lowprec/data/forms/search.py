"""Queries with their documents, in the layouts of sentence-transformers' datasets."""

import collections
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lowprec.chat.messages import as_text
from lowprec.chat.templates import check_text
from lowprec.data.cases import Case
from lowprec.data.column_templates import empty_fields, fill, template_columns
from lowprec.data.config import DatasetConfig
from lowprec.data.forms.base import Reading
from lowprec.data.forms.items import read_items
from lowprec.data.forms.labels import listed_labels
from lowprec.data.search_pairs import QueryRow, SearchPairs
from lowprec.data.summary import Summary
from lowprec.data.texts import TextRow
from lowprec.errors import ConfigError
from lowprec.readers.columns import as_spelled, column_name
from lowprec.readers.text import Record, Records

_NAMES = {
    "query": ("query", "anchor", "question"),
    "document": ("document", "positive", "positives", "pos", "passage", "answer"),
}
_SYNONYMS = {"query": "input", "document": "output"}  # roles, as other forms and templates name them
_NEGATIVE = re.compile(r"(hard[_ ])?neg(ative)?s?([_ ]?\d+)?")
_LISTS = ("positives", "pos", "negatives", "neg")
_GRADE = re.compile(r"is[_ ].*|.*(label|score|relevan|correct|match|valid|accept|gold).*")


class Match(NamedTuple):
    query: str
    documents: list[str]
    negatives: list[str]
    record: Record


def _texts(record: Record, column: str, where: str) -> list[str]:
    """A cell's text, or each of its list's."""
    cell = record[column]
    if isinstance(cell, str) and column in _LISTS:
        cell = listed_labels(cell.strip()) or cell
    texts = (as_text(item, where, column).strip() for item in (cell if isinstance(cell, list) else [cell]))
    return [check_text(text, where) for text in texts if text]


class SearchReader:
    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        self._summary, self._templates = summary, cfg.templates
        self._mapped = {role: column_name(column) for role, column in (cfg.column_map or {}).items()}
        self._templated = set().union(*map(template_columns, self._templates.values()))
        self.expected = frozenset().union(*_NAMES.values(), self._mapped.values(), self._templated)
        if unused := self._mapped.keys() - {*_NAMES, *_SYNONYMS.values(), "negative"}:
            raise ConfigError(
                f"column_map.{min(unused)} is not for search. The roles are query, document and negative."
            )
        if cfg.system or cfg.frame or cfg.template_args or cfg.train_on_input:
            raise ConfigError("An embedder has no chat template. Remove system, template_args and train_on_input.")

    def _column(self, role: str, record: Record, where: str) -> str | None:
        """None where a template gives the role."""
        if _SYNONYMS[role] in self._templates:
            return None
        named = self._mapped.get(role) or self._mapped.get(_SYNONYMS[role])
        found = [name for name in ([named] if named else _NAMES[role]) if name in record]
        if len(found) != 1:
            problem = f"the {role} could be any of {', '.join(found)}" if found else f"no column is the {role}"
            raise ConfigError(
                f"{where}: {problem}. The columns are {', '.join(record):.300}. "
                "Name two, as in dataset.column_map.query=NAME dataset.column_map.document=NAME."
            )
        return found[0]

    def _side(self, role: str, column: str | None, record: Record, where: str) -> list[str]:
        if column:
            return _texts(record, column, where)
        template = self._templates[_SYNONYMS[role]]
        text = check_text(fill(template, record, where).strip(), where)
        return [] if empty_fields(template, record) >= template_columns(template) & record.keys() else [text]

    def _match(self, record: Record, where: str) -> Match:
        query, document = (self._column(role, record, where) for role in _NAMES)
        negatives = [name for name in record if _NEGATIVE.fullmatch(name)]
        if named := self._mapped.get("negative"):
            if named not in record:
                raise ConfigError(f"{where}: column_map.negative names {named!r}, which is not a column.")
            negatives = [named]
        unread = [name for name in record if name not in (query, document, *negatives, *self._templated)]
        grades = [name for name in unread if _GRADE.fullmatch(name) or str(record[name]).lower() in ("false", "no")]
        if grades and not self._mapped:
            raise ConfigError(
                f"{where}: {grades[0]} may mark some pairs as wrong, and every pair would be learned as right. Keep "
                f"only the right ones, and then set dataset.column_map.document={document}."
            )
        described = {"query": query or "template", "document": document or "template", "negative": "+".join(negatives)}
        self._summary.readings[", ".join(f"{role}={name}" for role, name in described.items() if name)] = None
        self._summary.unread_columns |= dict.fromkeys(unread)
        if len(queries := self._side("query", query, record, where)) > 1:
            raise ConfigError(f"{where}: {query} is a list. Give each query a row of its own.")
        wrong = [text for column in negatives for text in _texts(record, column, where)]
        return Match("".join(queries), self._side("document", document, record, where), wrong, record)

    def read(self, records: Records) -> Iterator[tuple[str, Match]]:
        for where, record in records:
            match = self._match(record, where)
            if match.query and match.documents:
                yield where, match
            else:
                self._summary.tally["empty"] += 1


class CorpusReader:
    """Documents with no query."""

    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        self._summary, self._template = summary, cfg.templates.get("input") or cfg.templates.get("output")
        self._names = [*map(column_name, (cfg.column_map or {}).values())] or [*_NAMES["document"], "text", "content"]
        self.expected = frozenset(self._names)

    def read(self, records: Records) -> Iterator[tuple[str, str]]:
        for where, record in records:
            column = next((name for name in self._names if name in record), None)
            if self._template:
                texts, read = [fill(self._template, record, where)], template_columns(self._template)
            elif column:
                texts, read = _texts(record, column, where), {column}
            else:
                raise ConfigError(f"{where}: no column is the document. Set corpus.column_map.document=NAME.")
            self._summary.readings[f"document={'template' if self._template else column}"] = None
            self._summary.unread_columns |= dict.fromkeys(name for name in record if name not in read)
            if not texts:
                self._summary.tally["empty"] += 1
            yield from ((where, text) for text in texts)


def _encoded(texts: list[str], kind: str, reading: Reading, summary: Summary) -> list[Any]:
    tokenizer = reading.tokenizer
    if reading.cfg.max_seq_len and not reading.keep_template:
        tokenizer.max_tokens = reading.max_length
    summary.max_length = tokenizer.max_tokens
    encoded = tokenizer.encode(texts, kind)
    summary.tally["truncated"] += sum(each.is_truncated for each in encoded)
    return encoded


def _documents(places: dict[str, str], reading: Reading, summary: Summary) -> list[TextRow]:
    encoded = _encoded(list(places), "document", reading, summary)
    cases = (Case([], [], text, [], {}, where) for text, where in places.items())
    return [TextRow(tokens, None, case) for tokens, case in zip(encoded, cases, strict=True)]


def encode_search(reading: Reading) -> tuple[SearchPairs, Summary]:
    """A row for each query with each of its right documents."""
    summary = Summary()
    matches = list(itertools.islice(read_items(reading, summary), reading.cfg.max_examples))
    places = {text: where for where, match in matches for text in (*match.documents, *match.negatives)}
    numbers, documents = {text: number for number, text in enumerate(places)}, _documents(places, reading, summary)
    queries = _encoded([match.query for _, match in matches], "query", reading, summary)
    rows = []
    for (where, match), query in zip(matches, queries, strict=True):
        negatives = tuple(numbers[text] for text in match.negatives)
        for text in match.documents:
            case = Case([{"role": "user", "content": match.query}], [], text, [], as_spelled(match.record), where)
            rows.append(QueryRow(query, None, case, numbers[text], negatives))
    pairs: Any = SearchPairs.of(rows, documents=tuple(documents))
    relevant = collections.defaultdict(set)
    digest = hashlib.sha256(f"{pairs.fingerprint}{SearchPairs.of(documents).fingerprint}".encode())
    for question, row in zip(pairs.questions.tolist(), rows, strict=True):
        relevant[question].add(row.document)
        digest.update(repr((row.document, row.negatives)).encode())
    return dataclasses.replace(
        pairs,
        relevant={question: frozenset(right) for question, right in relevant.items()},
        fingerprint=digest.hexdigest(),
        # A query may have many right documents, so another one is no correction.
        expected=np.zeros_like(pairs.expected),
        # For the estimate of memory, a row is as long as all its texts.
        lengths=pairs.lengths
        + [sum(len(documents[n].encoded.ids) for n in (row.document, *row.negatives)) for row in rows],
    ), summary


def encode_corpus(reading: Reading) -> tuple[SearchPairs, Summary]:
    summary = Summary()
    found = itertools.islice(read_items(reading, summary), reading.cfg.max_examples)
    documents = _documents({text: where for where, text in found}, reading, summary)
    corpus: Any = SearchPairs.of(documents, documents=tuple(documents))
    return corpus, summary
