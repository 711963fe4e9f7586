"""A model's scored answers, and what they add up to."""

import collections
import functools
import itertools
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowprec.data.cases import Case
from lowprec.data.labels import has_contact_details
from lowprec.decoding.answers import Answer
from lowprec.labels.calibration import calibration_error, precision_curve
from lowprec.labels.classification import Classification
from lowprec.readers.columns import as_spelled, column_name
from lowprec.scoring.fields import counts_by_field, field_f1
from lowprec.scoring.label_stats import OVERALL, Outcome, counts_by_label, label_set, overall_score
from lowprec.storage import whole_file

_MOST_FIELDS = 100


def _deviations(candidates: int) -> float:
    """Of a normal distribution, for 95%. Bonferroni's correction makes that hold for the best of several scores."""
    return statistics.NormalDist().inv_cdf(1 - 0.025 / candidates)


def share_interval(share: float, count: int, candidates: int = 1) -> list[float]:
    """Wilson's 95% interval for that share of `count` trials."""
    z = _deviations(candidates)
    shrink = 1 + z**2 / count
    centre = (share + z**2 / (2 * count)) / shrink
    reach = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2) / shrink
    return [centre - reach if share > 0 else 0.0, centre + reach if share < 1 else 1.0]


def interval(values: list[float], candidates: int = 1) -> list[float] | None:
    """A 95% interval of the mean: Wilson's for answers that are right or wrong, else the normal one."""
    count, mean = len(values), statistics.fmean(values)
    if set(values) <= {0, 1}:
        return share_interval(mean, count, candidates)
    if count < 2:
        return None
    reach = _deviations(candidates) * statistics.stdev(values) / math.sqrt(count)
    if min(values) >= 0 and max(values) <= 1:  # shares
        return [max(0.0, mean - reach), min(1.0, mean + reach)]
    return [mean - reach, mean + reach]


def format_score(score: float) -> str:
    """A score for a reader: as a percentage, if it can be a share."""
    return f"{score:.1%}" if 0 <= score <= 1 else f"{score:.4g}"


def format_interval(score: float, ends: list[float] | None) -> str:
    return format_score(score) + (f" (95% interval {format_score(ends[0])} to {format_score(ends[1])})" if ends else "")


def _own_columns(case: Case, line: dict[str, Any]) -> dict[str, Any]:
    """The row's columns. One that has a name of ours is kept as `input_NAME`, unless it says the same."""
    taken = {*line, "trained_on", "cut_short"}
    own = {name: cell for name, cell in as_spelled(case.record).items() if line.get(column_name(name), ...) != cell}
    return {f"input_{name}" if column_name(name) in taken else name: cell for name, cell in own.items()}


class Prediction(NamedTuple):
    case: Case
    answer: Answer
    scores: dict[str, float]
    classification: Classification | None = None  # of a model that gives its labels' probabilities

    @property
    def first_score(self) -> float:
        return next(iter(self.scores.values()))

    def as_line(self) -> dict[str, Any]:
        """The prompt is the question's text if there is only that and a system prompt, else the messages."""
        case, answer = self.case, self.answer
        turns = [message for message in case.messages if message["role"] != "system"]
        line = {"prompt": turns[0]["content"] if len(turns) == 1 else case.messages}
        line |= {"expected": case.expected, "completion": answer.text}
        line |= {"reasoning": answer.reasoning} if answer.reasoning else {}
        if case.expected_calls or answer.tool_calls:
            line |= {"expected_tool_calls": case.expected_calls, "tool_calls": answer.tool_calls}
        if classified := self.classification:
            line |= {"confidence": classified.confidence, "needs_review": classified.needs_review}
            line |= {"truncated": True} if classified.is_truncated else {}
        line |= ({"cut_short": True} if answer.cut_short else {}) | self.scores
        return line | _own_columns(case, line)


class LabelResult(NamedTuple):
    label: str
    answers: int  # of which it was expected
    precision: float
    recall: float
    f1: float
    mistaken_for: str  # the commonest other answer


@dataclass(frozen=True)
class Scores:
    """Each case's scored answers. `labels` are the known ones, if the expected answers are labels.

    `learned` flags the cases whose question the model was trained on. If there are others, every score is of those.
    """

    by_case: list[list[Prediction]]
    labels: frozenset[str] | None = None
    learned: Sequence[bool] = ()
    candidates: int = 1  # the trained models among which these very cases chose this one
    threshold: float | None = None  # the confidence below which an answer needs review
    folds: int = 0  # of the cross-validation that gave the answers
    tfidf: Sequence[frozenset[str]] = ()  # that baseline's labels for each case

    def _is_learned(self, index: int) -> bool:
        return bool(self.learned) and self.learned[index]

    def _cases(self, are_learned: bool) -> list[list[Prediction]]:
        return [several for index, several in enumerate(self.by_case) if self._is_learned(index) == are_learned]

    @property
    def _counted(self) -> list[list[Prediction]]:
        return self._cases(are_learned=False) or self.by_case

    @property
    def cases(self) -> list[Case]:
        return [several[0].case for several in self.by_case]

    @property
    def predictions(self) -> list[Prediction]:
        return [prediction for several in self._counted for prediction in several]

    def summary(self) -> dict[str, Any]:
        """For a report: `scores` and `intervals` by metric, and counts. A case's several answers count as one."""
        predictions = self.predictions
        values = {
            name: [statistics.fmean(each.scores[name] for each in several) for several in self._counted]
            for name in predictions[0].scores
        }
        overall = {name: OVERALL[name](self._outcomes, self.labels) for name in values if name in OVERALL}
        if "field_f1" in values:
            overall["field_f1"] = field_f1(self._answer_texts)
        summary = {
            "scores": {name: overall.get(name, statistics.fmean(scores)) for name, scores in values.items()},
            "intervals": {
                name: None if name in overall else interval(scores, self.candidates) for name, scores in values.items()
            },
            "scored_examples": len(self._counted),
            "cut_short": sum(each.answer.cut_short for each in predictions),
        }
        if self.labels:
            summary |= self._label_summary(self.labels) | self._confidence_summary()
        if by_field := self.by_field():
            summary["by_field"] = by_field
        if self.folds:
            summary["folds"] = self.folds
        if repeats := self._cases(are_learned=True):
            summary |= {"repeated_examples": len(repeats), "repeated_scores": Scores(repeats).summary()["scores"]}
        return summary

    @functools.cached_property
    def _outcomes(self) -> list[Outcome]:
        return [(label_set(each.case.expected), label_set(each.answer.text)) for each in self.predictions]

    @property
    def _answer_texts(self) -> list[tuple[str, str]]:
        return [(each.case.expected, each.answer.content) for each in self.predictions]

    def by_field(self) -> dict[str, dict[str, float]]:
        """For JSON answers. A report is uploaded, so it has none where the keys are data, as a mapping's are."""
        if self.predictions[0].scores.keys().isdisjoint(("json", "field_f1")):
            return {}
        counts = {path: each for path, each in counts_by_field(self._answer_texts).items() if each.expected}
        if len(counts) > _MOST_FIELDS or has_contact_details(counts):
            return {}
        return {
            path: {"precision": each.precision, "recall": each.recall, "f1": each.f1, "count": each.expected}
            for path, each in counts.items()
        }

    def _label_summary(self, labels: frozenset[str]) -> dict[str, Any]:
        known = labels.union(*map(label_set, labels))
        by_label = {
            label: {"precision": each.precision, "recall": each.recall, "f1": each.f1, "count": each.expected}
            for label, each in counts_by_label(self._outcomes, known).items()
        }
        summary: dict[str, Any] = {name: score(self._outcomes, known) for name, score in OVERALL.items()}
        summary["invalid_labels"] = sum(not given <= known for _, given in self._outcomes)
        summary["baselines"] = self._baselines()
        return summary if has_contact_details(by_label) else summary | {"by_label": by_label}  # a report is uploaded

    def _baselines(self) -> dict[str, float]:
        """By the first metric if that is an F1, and otherwise their accuracy."""
        metric = next(iter(self.predictions[0].scores), "")
        rows = [row for row in range(len(self.by_case)) if not self._is_learned(row)] or range(len(self.by_case))
        expected = [label_set(self.by_case[row][0].case.expected) for row in rows]
        commonest = statistics.mode([labels for labels in expected if labels] or expected)
        answers = {"majority": [commonest] * len(expected)}
        if self.tfidf:
            answers["tfidf"] = [self.tfidf[row] for row in rows]
        return {name: overall_score(metric, list(zip(expected, given, strict=True))) for name, given in answers.items()}

    def _confidences(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the answers that have one, and whether each is right."""
        pairs = zip(self.predictions, self._outcomes, strict=True)
        rated = [(each.classification, wanted == given) for each, (wanted, given) in pairs if each.classification]
        return np.array([answer.confidence for answer, _ in rated]), np.array([is_right for _, is_right in rated])

    def _confidence_summary(self) -> dict[str, Any]:
        confidences, are_right = self._confidences()
        if self.threshold is None or not len(confidences):
            return {}
        passed = confidences >= self.threshold
        answers = [each.classification for each in self.predictions if each.classification]
        return {
            "calibration_error": calibration_error(confidences, are_right),
            "threshold": self.threshold,
            "coverage": float(passed.mean()),
            "precision_at_threshold": float(are_right[passed].mean()) if passed.any() else None,
            "needs_review": sum(answer.needs_review for answer in answers),
            "unfamiliar": sum(answer.is_unfamiliar for answer in answers),
            "truncated": sum(answer.is_truncated for answer in answers),
        }

    def label_loss(self) -> float:
        """The mean of -log of each case's probability of its own labels, where the model has those labels."""
        pairs = zip(self.predictions, self._outcomes, strict=True)
        chances = [each.classification.probability_of(wanted) for each, (wanted, _) in pairs if each.classification]
        return statistics.fmean([-math.log(chance) for chance in chances if chance] or [math.nan])

    def describe_confidence(self) -> str:
        """A sentence on the threshold; empty if the answers have no confidence."""
        if not (summary := self._confidence_summary()):
            return ""
        error = f"Calibration error {summary['calibration_error']:.3f}."
        if summary["precision_at_threshold"] is None:
            return f"No answer is sure enough to reach target_precision, so all need review. {error}"
        return (
            f"{summary['coverage']:.1%} of the answers have a confidence of {summary['threshold']:.3f} or more, and "
            f"{summary['precision_at_threshold']:.1%} of those are right. {error}"
        )

    def precision_by_coverage(self) -> list[tuple[float, float]]:
        """For each share of the answers, the surest first, how many of them are right."""
        confidences, are_right = self._confidences()
        if not len(confidences):
            return []
        _, precisions, coverages = precision_curve(confidences, are_right)
        return list(zip(coverages.tolist(), precisions.tolist(), strict=True))[::-1]

    def confusions(self) -> list[tuple[str, str, int]]:
        """An expected label that was missed, one that was given in its place, and how often; the commonest first."""
        counts: collections.Counter[tuple[str, str]] = collections.Counter()
        for wanted, given in self._outcomes if self.labels else ():
            counts.update(itertools.product(sorted(wanted - given), sorted(given - wanted)))
        return [(missed, mistaken, count) for (missed, mistaken), count in counts.most_common()]

    def __str__(self) -> str:
        summary, parts = self.summary(), []
        for name, score in summary["scores"].items():
            parts.append(f"{name} {format_interval(score, summary['intervals'][name])}")
        invalid = f"; {count:,} answer(s) are not labels" if (count := summary.get("invalid_labels")) else ""
        cut = f"; generation.max_new_tokens cut {count:,} short" if (count := summary["cut_short"]) else ""
        text = f"{', '.join(parts)} on {len(self._counted):,} examples"
        if repeats := summary.get("repeated_examples"):
            apart = ", ".join(f"{name} {format_score(score)}" for name, score in summary["repeated_scores"].items())
            if repeats == len(self.by_case):
                text += ", all of which the model was trained on"
            else:
                text += f" that are new ({apart} on {repeats:,} that the model was trained on)"
        if self.labels:
            text += f"; always giving the majority label scores {format_score(summary['baselines']['majority'])}"
        if self.labels and self.tfidf:
            text += f", and TF-IDF {format_score(summary['baselines']['tfidf'])}"
        return f"{text}{invalid}{cut}"

    def by_label(self) -> list[LabelResult]:
        """The weakest first."""
        if not self.labels:
            return []
        mistaken_for = {missed: mistaken for missed, mistaken, _ in reversed(self.confusions())}
        results = [
            LabelResult(label, each.expected, each.precision, each.recall, each.f1, mistaken_for.get(label, ""))
            for label, each in counts_by_label(self._outcomes, self.labels).items()
        ]
        return sorted(results, key=lambda result: (result.f1, result.label))

    @property
    def first_scores(self) -> list[float]:
        """Each case's, by the first metric."""
        return [statistics.fmean(each.first_score for each in several) for several in self.by_case]

    def worse_than(self, before: Sequence[float]) -> list[tuple[Prediction, float]]:
        """The cases that scored higher `before`, each with that score; the largest fall first."""
        falls = zip(self.by_case, before, self.first_scores, strict=True) if len(before) == len(self.by_case) else ()
        worse = sorted(
            ((now - then, several[0], then) for several, then, now in falls if now < then), key=lambda each: each[0]
        )
        return [(prediction, then) for _, prediction, then in worse]

    def wrong(self) -> list[Prediction]:
        """Those that fall short by the first metric, the worst first."""
        predictions = self.predictions
        full_marks = max(1, *(each.first_score for each in predictions))
        return sorted(
            (each for each in predictions if each.first_score < full_marks), key=lambda each: each.first_score
        )

    def write_predictions(self, folder: Path, name: str = "predictions.jsonl") -> None:
        """Every answer, in the data's order."""
        with whole_file(folder / name) as file:
            for index, several in enumerate(self.by_case):
                mark = {"trained_on": True} if self._is_learned(index) else {}
                for prediction in several:
                    line = json.dumps(prediction.as_line() | mark, ensure_ascii=False, default=str)
                    file.write(line.encode(errors="backslashreplace") + b"\n")
