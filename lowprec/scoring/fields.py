"""Precision, recall and F1 over the fields of JSON answers."""

import collections
import json
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from lowprec.data.json_answers import split_reasoning
from lowprec.scoring.label_stats import Counts

Fields = collections.Counter[tuple[str, Any]]  # each a key's path with one of its values


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A null or an empty text says that a field has no value, as leaving it out does."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            # An object in a list counts whole, or values that were swapped between two would be right.
            if isinstance(item, dict | list):
                yield path, frozenset(collections.Counter(_leaves(item, "")).items())
            else:
                yield from _leaves(item, path)
    elif isinstance(value, str):
        if value:
            yield path, unicodedata.normalize("NFC", value)
    elif value is not None:
        yield path, (isinstance(value, bool), value)  # or true would equal 1


def fields_of(answer: str) -> Fields | None:
    """None if it is no JSON object or list."""
    try:
        value = json.loads(split_reasoning(answer)[1], parse_float=Decimal)
        return collections.Counter(_leaves(value, "")) if isinstance(value, dict | list) else None
    except (ValueError, ArithmeticError, RecursionError):
        return None


def counts_by_field(answers: Iterable[tuple[str, str]]) -> dict[str, Counts]:
    """From each expected text and the given one. An answer that is not JSON is one wrong field."""
    right, expected, given = collections.Counter[str](), collections.Counter[str](), collections.Counter[str]()
    for wanted_text, given_text in answers:
        wanted, answered = fields_of(wanted_text) or Fields(), fields_of(given_text)
        if answered is None:
            answered = Fields([("(not JSON)", None)])
        for tally, fields in ((right, wanted & answered), (expected, wanted), (given, answered)):
            tally.update(path for path, _ in fields.elements())
    return {path: Counts(right[path], expected[path], given[path]) for path in sorted(expected | given)}


def field_f1(answers: Iterable[tuple[str, str]]) -> float:
    """Every value of every answer counts alike."""
    by_field = counts_by_field(answers).values()
    return Counts(*(sum(counts[place] for counts in by_field) for place in range(3))).f1
