"""The metrics: each gives a number for one answer to one case, and higher is better."""

import contextlib
import copy
import functools
import inspect
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import regex

from lowprec.data.cases import Case
from lowprec.data.json_answers import may_be_json, split_reasoning
from lowprec.decoding.answers import Answer
from lowprec.errors import ConfigError, RunError
from lowprec.paths import user_path
from lowprec.scoring.fields import field_f1, fields_of
from lowprec.scoring.functions import TrlFunction, has_trl_form, import_file
from lowprec.scoring.label_stats import OVERALL, label_set, micro_f1
from lowprec.scoring.numbers import Number, final_number
from lowprec.scoring.ranking import RANKING_METRICS
from lowprec.storage import file_digest

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}\p{Line_Break=Complex_Context}]"  # the last is Thai and its kin
# A character of a script that puts no space between words, or an emoji, with its marks; a number; a letter with a
# sign, as in A- and C++; or a word.
_WORD = regex.compile(
    rf"(?={_UNSPACED}|\p{{Extended_Pictographic}})\X|(?:(?<!\S)-)?\d+(?:[.,]\d+)+|(?<!\S)-\d+|"
    rf"\b[a-z][-+#]\+?(?![\w+])|(?:(?!{_UNSPACED})\w)+"
)
_LARGEST_SCORE = 3e38  # what is finite in fp32, and can be squared in float64
_TAKEN_NAMES = ("loss", "prompt", "expected", "completion", "cut_short", "tool_calls", "expected_tool_calls")


def said(text: str) -> str:
    """An answer without the reasoning before it, or the space around it."""
    return split_reasoning(text)[1]


def _comparable(value: Any) -> Any:
    """A JSON value, in which true no longer equals 1, and an accent equals itself however it is encoded."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, dict):
        return {_comparable(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return (isinstance(value, bool), value)


def _json_value(text: str) -> Any:
    try:
        return _comparable(json.loads(said(text), parse_float=Decimal))
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _number(text: str) -> Number | None:
    return final_number(said(text))


def _same_number(answer: Answer, case: Case) -> bool:
    given, expected = _number(answer.content), _number(case.expected)
    return given is not None and expected is not None and given.is_right_for(expected)


def _same_json(answer: Answer, case: Case) -> bool:
    given = _json_value(answer.content)
    return given is not None and given == _json_value(case.expected)


def _same_calls(answer: Answer, case: Case) -> bool:
    """In any order, since calls made together are independent."""
    made, expected = (
        [_comparable(call["function"]) for call in calls] for calls in (answer.tool_calls, case.expected_calls)
    )
    return len(made) == len(expected) and all(made.count(call) == expected.count(call) for call in expected)


def _exact_match(answer: Answer, case: Case) -> bool:
    is_same = _comparable(said(answer.content)) == _comparable(said(case.expected))
    # JSON is trained in one spelling, which need not be that of the expected answer.
    return (is_same or (may_be_json(case.expected) and _same_json(answer, case))) and _same_calls(answer, case)


def _word_overlap(answer: Answer, case: Case) -> float:
    """The harmonic mean of precision and recall, over words in any order and letter case."""
    texts = [unicodedata.normalize("NFKC", said(text)).casefold() for text in (answer.content, case.expected)]
    ours, theirs = (Counter(_WORD.findall(text)) for text in texts)
    if not (ours or theirs):
        return float(texts[0] == texts[1])
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _label_overlap(answer: Answer, case: Case) -> float:
    """One answer's own F1. That of a dataset is no mean of these: `Scores` counts it."""
    return micro_f1([(label_set(case.expected), label_set(answer.content))])


def _ranked(score: Callable[[Any], float], answer: Answer, case: Case) -> float:
    return score(answer)


@dataclass(frozen=True)
class Metric:
    """A named way to score answers: `metric(answer, case)`."""

    name: str
    judge: Callable[[Answer, Case], Any]
    reads: Callable[[str], Any] | None = None  # which must find something in each expected answer
    code: str | None = None  # the digest of a user's file
    trl_function: TrlFunction | None = None  # for one that takes all of a step's answers at once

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
        with self._failing_on(case.where):
            score = self.judge(answer, case)
        return self._finite(score, case)

    def of_step(self, answers: Sequence[Answer], cases: Sequence[Case], **more: Any) -> list[float]:
        """The rewards from a function in TRL's form, which adds nothing where it gives None."""
        assert self.trl_function
        with self._failing_on(f"a step with {cases[0].where}"):
            scores = self.trl_function(answers, cases, **more)
        return [0.0 if score is None else self._finite(score, case) for score, case in zip(scores, cases, strict=True)]

    @contextlib.contextmanager
    def _failing_on(self, where: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # a user's function may raise anything, or run code that exits
            raise RunError(f"The metric {self.name} failed on {where}: {error!r:.300}") from error

    def _finite(self, score: Any, case: Case) -> float:
        with self._failing_on(case.where):
            number = float(score) if hasattr(score, "__float__") else math.nan
        if not abs(number) <= _LARGEST_SCORE:
            raise RunError(f"The metric {self.name} gave {score!r:.40} for {case.where}. It must give a finite number.")
        return number


METRICS = {
    metric.name: metric
    for metric in (
        Metric("exact_match", _exact_match),
        Metric("json", _same_json, _json_value),
        Metric("number", _same_number, _number),
        Metric("f1", _word_overlap),
        Metric("tool_call", _same_calls),
        Metric("field_f1", lambda answer, case: field_f1([(case.expected, answer.content)]), fields_of),
        *(Metric(name, functools.partial(_ranked, score)) for name, score in RANKING_METRICS.items()),
        *(Metric(name, _label_overlap) for name in OVERALL),
    )
}


def _from_file(spec: str) -> Metric:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise ConfigError(f"Unknown metric {spec!r}. Use {', '.join(METRICS)}, or FILE.py:FUNCTION.")
    if not (path := user_path(file).absolute()).is_file():
        raise ConfigError(f"{spec} names no file. Check the path.")
    try:
        function = getattr(import_file(path), name, None)
    except Exception as error:
        raise ConfigError(f"Cannot load the metric in {file}: {error!r:.300}") from error
    if not callable(function):
        raise ConfigError(f"{file} has no function {name!r}. Define {name or 'one as f'}(completion, record).")
    if has_trl_form(function):
        batched = TrlFunction(name, function)
        return Metric(name, lambda answer, case: batched([answer], [case])[0], None, file_digest(path), batched)
    try:
        inspect.signature(function).bind("", {})
    except TypeError:
        raise ConfigError(
            f"Define {spec} as {name}(completion, record), or as {name}(prompts, completions, **columns) as in TRL."
        ) from None

    def judge(answer: Answer, case: Case) -> Any:
        return function(answer.whole, copy.deepcopy(case.record))  # which a group's other answers get too

    return Metric(name, judge, code=file_digest(path))


def load_metrics(specs: Sequence[str]) -> list[Metric]:
    """The metric for each built-in name or FILE.py:FUNCTION. Such a file is run."""
    metrics = [METRICS.get(spec.strip().lower()) or _from_file(spec.strip()) for spec in specs]
    names = [metric.name for metric in metrics]
    if clashing := [name for name in names if name in _TAKEN_NAMES or names.count(name) > 1]:
        raise ConfigError(f"A metric cannot be named {clashing[0]}, since another result is. Rename its function.")
    return metrics
