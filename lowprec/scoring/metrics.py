"""The metrics: each gives a number for one answer to one case, and higher is better."""

import copy
import inspect
import json
import math
import re
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from lowprec.data import Case
from lowprec.decoding import Answer
from lowprec.errors import ConfigError, RunError
from lowprec.paths import user_path
from lowprec.storage import file_digest

# A hyphen after a word or a digit is no minus sign, and a comma is part of a number only between thousands.
_NUMBER = re.compile(r"(?:(?<![\w)])[-−][$€£]?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_LARGEST_SCORE = 3e38  # what is finite in fp32, and can be squared in float64
_TAKEN_NAMES = ("loss", "prompt", "expected", "completion", "cut_short", "tool_calls", "expected_tool_calls")


def said(text: str) -> str:
    """An answer without the reasoning before it, or the space around it."""
    return text.rpartition("</think>")[2].strip()


def _comparable(value: Any) -> Any:
    """A JSON value, in which true no longer equals 1."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return (isinstance(value, bool), value)


def _json_value(text: str) -> Any:
    try:
        return _comparable(json.loads(said(text)))
    except (ValueError, RecursionError):
        return None


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(said(text))
    return Decimal(re.sub("[,$€£]", "", found[-1]).replace("−", "-")) if found else None


def _same_calls(answer: Answer, case: Case) -> bool:
    """In any order, since calls made together are independent."""
    made, expected = (
        [_comparable(call["function"]) for call in calls] for calls in (answer.tool_calls, case.expected_calls)
    )
    return len(made) == len(expected) and all(made.count(call) == expected.count(call) for call in expected)


def _exact_match(answer: Answer, case: Case) -> bool:
    return said(answer.content) == said(case.expected) and _same_calls(answer, case)


def _word_overlap(answer: Answer, case: Case) -> float:
    """The harmonic mean of precision and recall, over words in any order and letter case."""
    ours, theirs = (Counter(re.findall(r"\w+", said(text).casefold())) for text in (answer.content, case.expected))
    return 2 * (ours & theirs).total() / words if (words := ours.total() + theirs.total()) else 1.0


@dataclass(frozen=True)
class Metric:
    """A named way to score answers: `metric(answer, case)`."""

    name: str
    judge: Callable[[Answer, Case], Any]
    reads: Callable[[str], Any] | None = None  # which must find something in each expected answer
    code: str | None = None  # the digest of a user's file

    @property
    def is_built_in(self) -> bool:
        return METRICS.get(self.name) is self

    def check(self, case: Case) -> None:
        """Refuse a case that no answer could get right."""
        if self.is_built_in and not (case.expected or case.expected_calls):
            raise ConfigError(
                f"{case.where} has no answer for {self.name} to compare with. Name its column with "
                "dataset.column_map.output, or give a function of your own as FILE.py:FUNCTION."
            )
        if self.reads and self.reads(case.expected) is None:
            raise ConfigError(
                f"{case.where}: metric={self.name} finds no {self.name} in the expected answer, {case.expected!r:.60}. "
                "Correct it, or choose another metric."
            )

    def __call__(self, answer: Answer, case: Case) -> float:
        try:
            score = self.judge(answer, case)
            number = float(score) if hasattr(score, "__float__") else math.nan
        except (Exception, SystemExit) as error:  # a user's function may raise anything, or run code that exits
            raise RunError(f"The metric {self.name} failed on {case.where}: {error!r:.300}") from error
        if not abs(number) <= _LARGEST_SCORE:
            raise RunError(f"The metric {self.name} gave {score!r:.40} for {case.where}. It must give a finite number.")
        return number


def _comparing(name: str, read: Callable[[str], Any]) -> Metric:
    return Metric(name, lambda answer, case: read(answer.content) == read(case.expected), read)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("exact_match", _exact_match),
        _comparing("json", _json_value),
        _comparing("number", _last_number),
        Metric("f1", _word_overlap),
        Metric("tool_call", _same_calls),
    )
}


def _from_file(spec: str) -> Metric:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise ConfigError(f"Unknown metric {spec!r}. Use {', '.join(METRICS)}, or FILE.py:FUNCTION.")
    if not (path := user_path(file).absolute()).is_file():
        raise ConfigError(f"{spec} names no file. Check the path.")
    if str(path.parent) not in sys.path:  # last, so that a neighbour is importable but shadows no library
        sys.path.append(str(path.parent))
    try:
        function = runpy.run_path(str(path)).get(name)
    except Exception as error:
        raise ConfigError(f"Cannot load the metric in {file}: {error!r:.300}") from error
    if not callable(function):
        raise ConfigError(f"{file} has no function {name!r}. Define {name or 'one as f'}(completion, record).")
    try:
        inspect.signature(function).bind("", {})
    except TypeError:
        raise ConfigError(f"{spec} is called once for each answer. Define it as {name}(completion, record).") from None

    def judge(answer: Answer, case: Case) -> Any:
        return function(answer.text, copy.deepcopy(case.record))  # which a group's other answers get too

    return Metric(name, judge, code=file_digest(path))


def load_metrics(specs: Sequence[str]) -> list[Metric]:
    """The metric for each built-in name or FILE.py:FUNCTION. Such a file is run."""
    metrics = [METRICS.get(spec.strip().lower()) or _from_file(spec.strip()) for spec in specs]
    names = [metric.name for metric in metrics]
    if clashing := [name for name in names if name in _TAKEN_NAMES or names.count(name) > 1]:
        raise ConfigError(f"A metric cannot be named {clashing[0]}, since another result is. Rename its function.")
    return metrics
